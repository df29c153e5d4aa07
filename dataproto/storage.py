"""The file format: one safetensors file for a batch. `save_to_disk` describes it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dataproto import atomic, plain, verl_files, wire
from dataproto.errors import DataProtoError
from dataproto.metrics.record import Metrics

# batch, non_tensor_batch, meta_info, metrics, and the row mask if any row is filler
Saved = tuple[Any, dict[str, Any], dict[str, Any], Metrics, Tensor | None]

VERSION = 2
_NAMES = ("batch", "non_tensor_batch", "meta_info", "metrics", "row_mask")


def save(path: str | os.PathLike[str], fields: Saved) -> None:
    writer = plain.Writer()
    layout = {name: writer.node(value, name=name) for name, value in zip(_NAMES, fields)}
    tensors = {
        "layout": _as_tensor(bytearray(json.dumps(layout), "ascii")),
        "heap": _as_tensor(writer.heap),
        **writer.named,
    }
    metadata = {"format": "dataproto", "version": str(VERSION), "sha256": _digest(tensors)}
    with atomic.replacing(path) as scratch:
        try:
            scratch.touch()  # An unfit folder then raises Python's usual error.
            mode = scratch.stat().st_mode
            safetensors.torch.save_file(tensors, scratch, metadata)
            scratch.chmod(mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load(path: str | os.PathLike[str], allow_pickle: bool) -> Saved:
    with Path(path).open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{":
            return _load_safetensors(path, allow_pickle)
        if not verl_files.is_pickle(start):
            raise DataProtoError("it is not a saved batch" if start else "it is empty")
        if not allow_pickle:
            raise plain.NeedsPickleError("it is a pickle, as verl's files are")
        return verl_files.load(path)
    except plain.NeedsPickleError as error:
        raise DataProtoError(
            f"Cannot load {path}: {error}, and unpickling can run any code. "
            "If you trust the file, pass allow_pickle=True."
        ) from None
    except DataProtoError as error:
        raise DataProtoError(f"Cannot load {path}: {error}.") from None
    except ImportError as error:
        raise DataProtoError(f"Cannot load {path}: it needs a missing module ({error}).") from error
    except Exception as error:  # Parsers fail on damage in every way there is.
        raise DataProtoError(
            f"Cannot load {path}: it is cut short, damaged or not a saved batch ({error})."
        ) from error


def _load_safetensors(path: str | os.PathLike[str], allow_pickle: bool) -> Saved:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "dataproto":
            raise DataProtoError("it is a safetensors file, but not a saved batch")
        if int(metadata["version"]) > VERSION:
            raise DataProtoError(
                f"it has the newer format version {metadata['version']}, and this release reads "
                f"up to {VERSION}. Upgrade dataproto"
            )
        # Cloned, so that the batch does not change or vanish with the mapped file.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if _digest(tensors) != metadata["sha256"]:
        raise DataProtoError("it is damaged: its checksum does not match")
    layout = json.loads(tensors["layout"].numpy().tobytes())
    reader = plain.Reader(tensors["heap"].numpy(), tensors, allow_pickle)
    batch, arrays, meta_info, metrics, row_mask = (reader.value(layout[name]) for name in _NAMES)
    return batch, dict(arrays), dict(meta_info), Metrics(metrics), row_mask


def _as_tensor(data: bytearray) -> Tensor:
    return wire.tensor_from(data, torch.uint8, (len(data),))


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, wire.dtype_name(tensor.dtype), tensor.shape]).encode())
        digest.update(wire.tensor_bytes(tensor).data)
    return digest.hexdigest()
