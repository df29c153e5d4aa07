"""`Worker`, the base of a class that runs on every rank of a group."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from dataproto import DataProtoError
from dataproto.transit import recording_as, whole_number

_VARIABLES = {"RANK": 0, "WORLD_SIZE": 1, "DATAPROTO_REPLICA": 0}  # with their defaults
_acting_as: ContextVar[tuple[int, int, int]] = ContextVar("acting_as")


@contextmanager
def acting_as(rank: int, world_size: int) -> Iterator[None]:
    """Workers that this thread builds in the block, and metrics that it records, are `rank`'s.

    `rank` counts all the workers of the group, and `world_size` those of one replica.
    """
    token = _acting_as.set((rank % world_size, world_size, rank // world_size))
    try:
        with recording_as(rank):
            yield
    finally:
        _acting_as.reset(token)


class Worker:
    """The base of a class whose instances make a `WorkerGroup`.

    On Ray, these variables are set before the worker's module is imported:

    - `RANK`, `WORLD_SIZE` and `DATAPROTO_REPLICA` equal the attributes below.
    - `LOCAL_RANK` is the index of the worker's GPU among those that it sees. That is 0, unless one
      of Ray's `NOSET` flags leaves the others visible. With no GPU it is the rank within the node.
    - `LOCAL_WORLD_SIZE` and `RAY_LOCAL_WORLD_SIZE` count the group's workers on this node. A
      successor on another node keeps the first value.
    - `MASTER_ADDR` and `MASTER_PORT` are rank 0's address, and a port that is kept for the group.
    - `DATAPROTO_GROUP_ID` is a name that no other group has.

    If the class has any `async def`, even a private one, its constructor and all its methods run on
    one event loop on Ray. Grad mode and autocast belong to the call that set them, across `await`.

    The library takes one signal, `SIGRTMIN+19` (`SIGIO` on macOS), to read the stack of a worker
    that holds the GIL. A worker cannot be passed a group: control stays on the driver.

    Attributes:
        rank: This worker's number in its group, from 0. It is set before `__init__` runs.
        world_size: The number of workers in the group.
        replica: In a group with `replicas`, the number of this worker's. `rank` and `world_size`
            are then those within the replica. In any other group it is 0.
    """

    rank: int
    world_size: int
    replica: int
    _meshes: dict[str, tuple[int, bool]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        worker = super().__new__(cls)
        in_process = (int(os.environ.get(name, default)) for name, default in _VARIABLES.items())
        rank, world_size, replica = _acting_as.get(None) or in_process
        vars(worker).update(rank=rank, world_size=world_size, replica=replica, _meshes={})
        return worker

    def __init__(self) -> None:
        """Does nothing, so a subclass may call it or not."""

    def register_mesh(self, name: str, dp_rank: int, is_collect: bool) -> None:
        """Say which shard this worker takes in calls that are dispatched over the mesh `name`.

        Workers with one `dp_rank` form a replica: they get the same rows, as tensor-parallel ranks
        must. Exactly one of them has `is_collect`, and only its result counts.

        ```python
        self.register_mesh("actor", dp_rank=self.rank // 2, is_collect=self.rank % 2 == 0)
        ```
        """
        place = whole_number("dp_rank", dp_rank, 0), bool(is_collect)
        if self._meshes.setdefault(name, place) != place:
            raise DataProtoError(
                f"Rank {self.rank} already has another place in mesh {name!r}. Use a new name."
            )

    def get_dispatch_collect(self) -> dict[str, dict[str, Any]]:
        """This worker's `dp_rank` and `is_collect` in each mesh, in verl's layout."""
        return {
            "dispatch_dp_rank": {name: place[0] for name, place in self._meshes.items()},
            "collect_dp_rank": {name: place[1] for name, place in self._meshes.items()},
        }

    def set_dispatch_collect(
        self,
        mesh_name: str,
        dispatch_dp_rank: Mapping[str, int],
        collect_dp_rank: Mapping[str, bool],
    ) -> None:
        """Take, in the mesh `mesh_name`, the place of a worker that this one wraps.

        ```python
        self.set_dispatch_collect("actor", **self.engine.get_dispatch_collect())
        ```
        """
        places = set(zip(dispatch_dp_rank.values(), collect_dp_rank.values()))
        if len(places) != 1:
            raise DataProtoError(
                f"Mesh {mesh_name!r} needs one place for this worker, but was given "
                f"{dict(dispatch_dp_rank)}. Pass just the mesh to copy, or use register_mesh."
            )
        self.register_mesh(mesh_name, *places.pop())

    def _register_dispatch_collect_info(
        self, mesh_name: str, dp_rank: int, is_collect: bool
    ) -> None:
        """verl's name for `register_mesh`."""
        self.register_mesh(mesh_name, dp_rank, is_collect)


def methods_of(cls: type) -> dict[str, Any]:
    """Every method of a class, by name."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    unbound = {name: getattr(member, "__func__", member) for name, member in members.items()}
    return {name: member for name, member in unbound.items() if callable(member)}
