"""A rank's end of a save: `survey`, then `write`, and on one rank `finish`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from controller.checkpoints import checksums, random_state
from controller.checkpoints.entries import Entries, Entry, Key, Kind, Rank, is_distributed, name_of
from controller.checkpoints.plan import Held, Task, own_key
from controller.checkpoints.records import RankFile, Record, TensorRecord
from controller.transport.weights.geometry import Layouts, whole
from dataproto import DataProtoError


class Written(NamedTuple):
    files: dict[str, str]  # with their checksums
    pickles: dict[Key, str]  # the checksum of each entry's
    receipt: bytes | None  # for `finish`, if the rank has written tensors


def survey(rank: Rank, folder: Path) -> dict[Key, Held]:
    """The facts from which the driver plans. `folder` is new, so seeing it proves it is shared."""
    check_visible(folder)
    entries, layouts, held = Entries(rank), Layouts(), {}
    entries.check_liveness(rank)
    for entry in entries.values():
        for key, tensor in entry.tensors.items():
            local, layout = layouts.of(name_of(key), tensor)
            is_compared = rank.world_size > 1 and (layout.may_repeat or _has_replicas(tensor))
            checksum = checksums.of_tensor(local) if is_compared else None
            is_parameter = entry.kind is Kind.PARAMETER
            held[key] = Held(layout.shape, local.dtype, layout.box, checksum, is_parameter)
    return held


def write(rank: Rank, folder: Path, task: Task, surveyed: set[Key]) -> Written:
    entries, layouts = Entries(rank), Layouts()
    tensors = {key: tensor for each in entries.values() for key, tensor in each.tensors.items()}
    if tensors.keys() != surveyed:
        raise DataProtoError(
            "The state changed while it was being saved. Let other threads' calls end first."
        )
    records = {key: _record(key, entry, layouts) for key, entry in entries.items()}
    RankFile(records, random_state.read()).write(folder, rank.number)
    files, receipt = _write_tensors(rank, folder, task, tensors, layouts)
    pickles = {key: checksums.of_bytes(record.pickled) for key, record in records.items()}
    names = [RankFile.name(rank.number), *files]
    return Written(checksums.of_files(folder, names), pickles, receipt)


def finish(rank: Rank, folder: Path, receipts: Sequence[bytes]) -> dict[str, str]:
    """The rank that is given the receipts writes torch's index of the tensors."""
    if not receipts:
        return {}
    from controller.checkpoints import shards

    shards.write_metadata(folder, receipts)
    return checksums.of_files(folder, [shards.METADATA])


def check_visible(path: Path) -> None:
    if not path.exists():
        raise DataProtoError(
            f"{path} cannot be seen from here. Put the folder on a file system that every node "
            "has at the same path."
        )


def _has_replicas(tensor: Tensor) -> bool:
    return any(each.is_replicate() for each in getattr(tensor, "placements", ()))


def _record(key: Key, entry: Entry, layouts: Layouts) -> Record:
    tensors, parameter = {}, entry.parameter
    for path, tensor in entry.tensors.items():
        local, (shape, box, *_) = layouts.of(name_of(path), tensor)
        # A step count is a plain tensor, however its parameter is sharded.
        follows = parameter is not None and (
            is_distributed(tensor) or (tensor.ndim > 0 and not is_distributed(parameter))
        )
        facts = local.device.type, is_distributed(tensor), follows
        tensors[path] = TensorRecord(shape, local.dtype, box, *facts)
    return Record.of(key, entry, tensors)


def _write_tensors(
    rank: Rank, folder: Path, task: Task, tensors: Mapping[Key, Tensor], layouts: Layouts
) -> tuple[set[str], bytes | None]:
    if not (task.shards or task.own):
        return set(), None
    from controller.checkpoints import shards

    parts = {}
    for key in task.shards:
        local, (shape, box, *_) = layouts.of(name_of(key), tensors[key])
        if not local.numel():  # Then the whole has no elements either.
            local, box = local.new_empty(shape), whole(shape)
        parts[key] = shards.Shard(local, shape, box)
    for key in task.own:
        local, _ = layouts.of(name_of(key), tensors[key])
        parts[own_key(rank.number, key)] = shards.Shard(local, local.shape, whole(local.shape))
    return shards.write(folder, rank.number, parts)
