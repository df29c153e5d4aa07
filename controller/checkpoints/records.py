"""A rank's own file: its random generators, and each entry as a pickle without its tensors.

The file holds none of this library's classes, so that they are free to change.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from controller.checkpoints.entries import Entry, Key, name_of
from controller.transport.weights.geometry import Box, Shape
from dataproto import DataProtoError, transit

_PROTOCOL = 4  # With 5, NumPy 1.26.1 cannot read the arrays of NumPy 2.


class TensorRecord(NamedTuple):
    shape: Shape  # of the whole
    dtype: torch.dtype
    box: Box  # the elements that the rank held
    device_type: str
    is_distributed: bool  # It was a `DTensor`.
    follows_parameter: bool  # It is sharded whenever its entry's parameter is.


class Record(NamedTuple):
    pickled: bytes
    tensors: dict[Key, TensorRecord]

    @classmethod
    def of(cls, key: Key, entry: Entry, tensors: dict[Key, TensorRecord]) -> "Record":
        pickler = _Pickler(file := io.BytesIO(), _PROTOCOL)
        pickler.paths = {id(tensor): path for path, tensor in entry.tensors.items()}
        try:
            pickler.dump(entry.value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise DataProtoError(
                f"The state of {name_of(key)!r} cannot be pickled: {error}. Make it of tensors, "
                "plain data, and classes that can be imported."
            ) from error
        return cls(file.getvalue(), tensors)

    def value(self, tensor_at: Callable[[Key], Any]) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.tensor_at = tensor_at
        return unpickler.load()


class RankFile(NamedTuple):
    records: Mapping[Key, Record]
    random: dict[str, Any]

    @staticmethod
    def name(rank: int) -> str:
        return f"rank-{rank}.pickle"

    def write(self, folder: Path, rank: int) -> None:
        records = {
            key: (pickled, {path: each._asdict() for path, each in tensors.items()})
            for key, (pickled, tensors) in self.records.items()
        }
        with transit.replacing(folder / self.name(rank)) as scratch:
            scratch.write_bytes(
                pickle.dumps({"records": records, "random": self.random}, _PROTOCOL)
            )

    @classmethod
    def read(cls, folder: Path, rank: int) -> "RankFile":
        content = pickle.loads((folder / cls.name(rank)).read_bytes())
        records = {
            key: Record(pickled, {path: TensorRecord(**each) for path, each in tensors.items()})
            for key, (pickled, tensors) in content["records"].items()
        }
        return cls(records, content["random"])


class _Pickler(pickle.Pickler):
    paths: dict[int, Key]  # of the tensors, by their ids

    def persistent_id(self, value: Any) -> Key | None:
        return self.paths.get(id(value))


class _Unpickler(pickle.Unpickler):
    tensor_at: Callable[[Key], Any]

    def persistent_load(self, path: Key) -> Any:
        return self.tensor_at(path)
