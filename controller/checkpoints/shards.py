"""Tensors in the files of `torch.distributed.checkpoint`, through its own writer and reader.

Its `save` and `load` would plan by collectives, which plain workers lack, and would place uneven
shards by a rule that disagrees with FSDP2's. So the plans are made here.

Importing this module takes about a second, so the others do it only when they have a tensor.
"""

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from controller.checkpoints.entries import Key, name_of
from controller.transport.weights.geometry import PLAIN, Box, Shape, shape_of

METADATA = ".metadata"


class Shard(NamedTuple):
    local: Tensor
    shape: Shape  # of the whole
    box: Box

    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(
            Size(side.start for side in self.box), Size(shape_of(self.box))
        )


def write(folder: Path, rank: int, shards: Mapping[Key, Shard]) -> tuple[set[str], bytes]:
    """Returns the names of the files, and a receipt for `write_metadata`."""
    items = []
    for key, shard in shards.items():
        chunk, properties = shard.chunk(), TensorProperties(shard.local.dtype)
        index = MetadataIndex(name_of(key), chunk.offsets)
        data = TensorWriteData(chunk, properties, Size(shard.shape))
        items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
    keys, writer = {name_of(key): key for key in shards}, _writer(folder)
    # A plan's position among all of them gives its file a name.
    plan = writer.prepare_global_plan([*[dcp.SavePlan([])] * rank, dcp.SavePlan(items)])[rank]
    source = _Source({name: shards[key].local for name, key in keys.items()})
    try:
        results = writer.write_data(plan, source).wait()
    except RuntimeError as error:  # On a full disk, `torch.save` raises "unexpected pos".
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    files = {each.storage_data.relative_path for each in results}
    return files, pickle.dumps((plan, results, keys))


def write_metadata(folder: Path, receipts: Sequence[bytes]) -> None:
    plans, results, keys = zip(*map(pickle.loads, receipts))
    _, metadata = create_default_global_save_plan(list(plans))
    nesting = {name: key for each in keys for name, key in each.items()}
    _writer(folder).finish(dataclasses.replace(metadata, planner_data=nesting), list(results))


def read(folder: Path, shards: Mapping[Key, Shard]) -> None:
    """Fill each local tensor from the saved shards that overlap it."""
    reader, items = dcp.FileSystemReader(folder), []
    reader.set_up_storage_reader(metadata := reader.read_metadata(), False)
    for key, shard in shards.items():
        saved = metadata.state_dict_metadata[name_of(key)]
        assert isinstance(saved, dcp.TensorStorageMetadata)
        items += create_read_items_for_chunk_list(name_of(key), saved, [shard.chunk()])
    targets = _Targets({name_of(key): shard.local.detach() for key, shard in shards.items()})
    reader.read_data(dcp.LoadPlan(items), targets).wait()


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would be a pickled `Path`, which not every version of Python can read."""


def _writer(folder: Path) -> _Writer:
    # To copy ahead, torch starts CUDA wherever there is a GPU, also in a worker that uses none.
    return _Writer(folder, per_thread_copy_ahead=0)


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        if type(local := self._tensors[index.fqn]) in PLAIN:
            return local
        return torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local.detach())


class _Targets(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index.fqn]
