"""Reads the pickles that verl's `save_to_disk` writes, without verl."""

import io
import os
import pickle
from typing import Any

import torch
from tensordict import TensorDict

from dataproto import columns, wire
from dataproto.errors import DataProtoError
from dataproto.meta import adopt_metrics
from dataproto.metrics.record import Metrics


def is_pickle(start: bytes) -> bool:
    return len(start) > 1 and start[0] == pickle.PROTO[0] and start[1] <= pickle.HIGHEST_PROTOCOL


def load(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        saved = _Unpickler(file).load()
    if not isinstance(saved, _Saved):
        raise DataProtoError(f"it is a pickled {type(saved).__name__}, not a batch saved by verl")
    batch, arrays, meta_info = saved.state
    return _batch(batch), dict(arrays or {}), adopt_metrics(dict(meta_info or {})), Metrics(), None


class _Saved:
    """Stands in for verl's class."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("verl.protocol", "DataProto"):
            return _Saved
        return super().find_class(module, name)


def _batch(saved: Any) -> Any:
    if isinstance(saved, bytes):  # verl's default: what torch.save makes of the TensorDict
        batch = torch.load(io.BytesIO(saved), weights_only=False, map_location="cpu")
        return None if batch is None else columns.moved(batch, torch.device("cpu"))
    if saved is None:
        return None
    size, _, encoded = saved  # with VERL_DATAPROTO_SERIALIZATION_METHOD=numpy
    return TensorDict({name: _tensor(each) for name, each in encoded.items()}, batch_size=size)


def _tensor(saved: tuple[Any, ...]) -> torch.Tensor:
    if len(saved) == 2:
        layout, rows = saved
        return torch.nested.nested_tensor(list(map(_tensor, rows)), layout=getattr(torch, layout))
    dtype, shape, memory = saved
    return wire.tensor_from(wire.private_copy(memory), getattr(torch, dtype), tuple(shape))
