"""Workers that run one after another in the caller's process, behind the same serialization."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from controller.backend import Handle, Placement, Ticket
from controller.host import Answer, Host
from controller.messages import Failure, Role
from controller.packet import Packed, Packet
from controller.process_state import ProcessState
from controller.worker import acting_as

_one_at_a_time = threading.RLock()  # The acting rank is the whole process's.


class _Kept(Packet):
    """A packet whose buffers are its own and read-only, as those in Ray's store are."""


class LocalBackend:
    runs_inline = shares_memory = True

    def __init__(self, placement: Placement) -> None:
        self._hosts = [Host() for _ in range(placement.size)]
        self._states = [ProcessState() for _ in self._hosts]

    @property
    def workers(self) -> list[Any]:
        return [host.workers.get("", host.workers) for host in self._hosts]

    def start(self, roles: Mapping[str, Role], seconds: float) -> list[Ticket]:
        roles = {name: role._replace(args=self.put(role.args)) for name, role in roles.items()}
        return [self._run(rank, host.build, roles) for rank, host in enumerate(self._hosts)]

    def put(self, packed: Packed) -> Handle:
        if isinstance(packed, bytes | _Kept):
            return packed
        return _Kept(bytes(packed.data), [bytes(each) for each in packed.buffers], packed.handles)

    def get(self, handles: Sequence[Handle]) -> list[Packed]:
        return list(handles)

    def send(self, rank: int, number: int, oldest_open: int, message: Sequence[Handle]) -> Ticket:
        return self._run(rank, self._hosts[rank].serve, number, oldest_open, *message)

    def wait(self, tickets: Mapping[int, Ticket], seconds: float) -> dict[int, Packed | Failure]:
        return {rank: ticket.head for rank, ticket in tickets.items()}

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._hosts[rank].workers[role], method)

    def dead_ranks(self) -> list[int]:
        return []

    def stop(self, wait: bool = True) -> None:
        for host in self._hosts:
            host.close()

    def _run(self, rank: int, action: Callable[..., Answer], *args: Any) -> Ticket:
        with _one_at_a_time, acting_as(rank, len(self._hosts)), self._states[rank].entered():
            return Ticket(*map(self.put, action(*args)))
