"""Checksums of files and of tensors. XXH3 costs less than reading the bytes does."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from controller.transport.weights.geometry import slabs, whole
from dataproto import DataProtoError

_SLAB_BYTES = 16 << 20  # that are copied from a device at a time


class Damaged(DataProtoError):
    """A file is not as it was saved. The message is a clause, which `Checkpoints` completes."""


def of_bytes(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def of_tensor(tensor: torch.Tensor) -> str:
    checksum = xxhash.xxh3_64()
    for slab, _ in slabs(tensor.detach(), whole(tensor.shape), _SLAB_BYTES):
        copy = torch.empty(slab.numel(), dtype=slab.dtype, device="cpu")
        copy.view(slab.shape).copy_(slab)
        checksum.update(copy.view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: _of_file(folder / name) for name in names}


def verify(folder: Path, expected: Mapping[str, str]) -> None:
    for name, checksum in expected.items():
        if not (path := folder / name).is_file():
            raise Damaged(f"{path} is missing")
        if _of_file(path) != checksum:
            raise Damaged(f"{path} has been cut short or changed")


def of_json(content: Any) -> str:
    """It does not depend on how a file spells the content."""
    return of_bytes(json.dumps(content, sort_keys=True).encode())


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
