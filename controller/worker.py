"""`Worker`, the base of a class that runs on every rank of a group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from dataproto import DataProtoError
from dataproto.metrics.entries import writer
from dataproto.validation import whole_number

_current: tuple[int, int] | None = None


@contextmanager
def acting_as(rank: int, world_size: int) -> Iterator[None]:
    """Workers built, and metrics recorded, in this block belong to `rank`."""
    before = _current, writer.rank
    become(rank, world_size)
    try:
        yield
    finally:
        _restore(*before)


def become(rank: int, world_size: int) -> None:
    _restore((rank, world_size), rank)


def _restore(current: tuple[int, int] | None, rank: int) -> None:
    global _current
    _current, writer.rank = current, rank


class Worker:
    """Has `rank` and `world_size` from the start of its `__init__`."""

    rank: int
    world_size: int
    _meshes: dict[str, tuple[int, bool]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        worker = super().__new__(cls)
        alone = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        rank, world_size = _current or alone
        vars(worker).update(rank=rank, world_size=world_size, _meshes={})
        return worker

    def __init__(self) -> None:
        """Does nothing, so a subclass may call it or not."""

    def register_mesh(self, name: str, dp_rank: int, is_collect: bool) -> None:
        """Take shard `dp_rank` in `Dispatch.mesh(name)`. One rank of each shard must collect."""
        place = whole_number("dp_rank", dp_rank, 0), bool(is_collect)
        if self._meshes.setdefault(name, place) != place:
            raise DataProtoError(
                f"Rank {self.rank} already has another place in mesh {name!r}. Use a new name."
            )

    def _register_dispatch_collect_info(
        self, mesh_name: str, dp_rank: int, is_collect: bool
    ) -> None:
        """verl's name for `register_mesh`."""
        self.register_mesh(mesh_name, dp_rank, is_collect)
