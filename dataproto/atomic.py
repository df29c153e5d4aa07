"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch path to write a file or a folder to, and move it to `path` on success."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        for written in (*scratch.rglob("*"), scratch):
            _sync(written)
        scratch.replace(target)
        _sync(target.parent)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
