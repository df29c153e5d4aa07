"""All that a `Schedule` does to the world, so that a simulation can stand in for the world."""

from typing import Any, NamedTuple, Protocol

from controller.scheduling.faults import Fault
from controller.transport.messages import Envelope


class Address(NamedTuple):
    """Who was sent what. The answer is reported with it."""

    number: int
    rank: int
    life: int


class Effects(Protocol):
    """None of these waits, and none reports to the schedule before it has returned."""

    def plan(self, call: Any) -> None:
        """Work out the call's tasks, and report with `planned` or `fail`."""

    def send(self, call: Any, task: int, address: Address, envelope: Envelope) -> None:
        """Give a task to a rank, and report with `answered`."""

    def accept(self, call: Any, task: int, answer: Any) -> None:
        """This answer is the task's result."""

    def retry(self, call: Any, task: int) -> None:
        """The piece will be run again."""

    def fall_back(self, call: Any, fault: Fault) -> None:
        """Get the piece's result from the fallback, and report with `fell_back` or `fail`."""

    def end(self, call: Any, fault: Fault | None) -> None:
        """The call has all its results, or has failed."""

    def replace(self, rank: int) -> None:
        """End the rank's process, and start an empty one."""

    def dead_ranks(self) -> list[int]:
        """The ranks whose processes are gone. This alone may take a moment."""
