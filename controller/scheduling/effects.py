"""All that a `Schedule` does to the world, so that a simulation can stand in for the world."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from controller.scheduling.faults import Fault
from controller.scheduling.records import Piece
from controller.transport.messages import Envelope


class Address(NamedTuple):
    """Who was sent what. The answer is reported with it."""

    number: int
    rank: int
    generation: int


class Recipient(Protocol):
    """A call, as the schedule reports to it."""

    def accept(self, task: int, answer: Any, retries: int) -> None:
        """This answer is the task's result."""

    def end(self, fault: Fault | None) -> None:
        """The call has all its results, or has failed."""


class Effects(Protocol):
    """None of these reports to the schedule before it has returned. Only the last two may wait."""

    def plan(self, call: Any) -> None:
        """Work out the call's tasks, and report with `planned` or `fail`."""

    def send(self, call: Any, message: Any, address: Address, envelope: Envelope) -> None:
        """Give a task to a rank, and report with `answered`."""

    def abort(self, address: Address) -> None:
        """Cancel an async piece that is running. It is answered all the same."""

    def fall_back(self, call: Any, piece: Piece, message: Any, fault: Fault) -> None:
        """Get the piece's result from the fallback, and report with `fell_back` or `fail`."""

    def replace(self, rank: int) -> None:
        """End the rank's process, and start an empty one."""

    def dead_ranks(self) -> list[int]:
        """The ranks whose processes are gone."""

    def stacks(self, ranks: Sequence[int]) -> str:
        """Where these ranks are in their code, for an error."""
