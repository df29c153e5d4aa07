"""A unit's work, as its stream sees it."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from controller.backends.stacks import Stack
from controller.call.pending import Call
from controller.call.spec import SessionSpec
from controller.call.submit import cancel_all
from controller.future import DataProtoFuture
from controller.scheduling.order import Order
from controller.waiting import Watchable
from dataproto import DataProto


class Production(Protocol):
    """One try at a unit: a `Chain` or an `Episode`."""

    @property
    def parts(self) -> Sequence[Watchable]:
        """It has finished when these `are_done`."""

    def calls(self) -> Sequence[Call]:
        """Those that it may be waiting for. Any thread may ask for this, and for the next two."""

    def sessions(self) -> Sequence[SessionSpec]:
        """Those that it has opened."""

    def stacks(self) -> list[Stack]:
        """Where its tasks wait."""

    def future(self) -> DataProtoFuture[DataProto]:
        """Of its rows, once it has finished. This, or reading the future, raises its failure."""

    def cancel(self) -> None: ...


@dataclass(eq=False)
class Unit:
    number: int
    production: Production
    start: int  # how many batches had been handed out by then
    serial: int = field(default_factory=itertools.count().__next__)  # of this try
    started_at: float = field(default_factory=time.monotonic)


class Chain:
    """The future that `produce` returned, and the calls that it made for that one's sake."""

    def __init__(self, future: DataProtoFuture[DataProto], began: Order) -> None:
        self._future, self._began = future, began

    @property
    def parts(self) -> Sequence[Call]:
        return self._future._calls

    def calls(self) -> Sequence[Call]:
        return self.parts

    def sessions(self) -> Sequence[SessionSpec]:
        return ()

    def stacks(self) -> list[Stack]:
        return []

    def future(self) -> DataProtoFuture[DataProto]:
        return self._future

    def cancel(self) -> None:
        calls, unvisited = set(self.parts), list(self.parts)
        while unvisited:
            for call in unvisited.pop().inputs():
                if call.spec.order > self._began and call not in calls:
                    calls.add(call)
                    unvisited.append(call)
        cancel_all(calls)


class Failed(Chain):
    """A try that failed before it had a future."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    @property
    def parts(self) -> Sequence[Call]:
        return ()

    def future(self) -> DataProtoFuture[DataProto]:
        raise self._error
