"""A unit's work, as its stream sees it."""

from collections.abc import Sequence
from typing import Protocol

from controller.call.pending import Call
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
        """Those that it may be waiting for."""

    def future(self) -> DataProtoFuture[DataProto]:
        """Of its rows, once it has finished. This, or reading the future, raises its failure."""

    def cancel(self) -> None: ...


class Chain:
    """The future that `produce` returned, and the calls that it made for that one's sake."""

    def __init__(self, future: DataProtoFuture[DataProto], began: Order) -> None:
        self._future, self._began = future, began

    @property
    def parts(self) -> Sequence[Call]:
        return self._future._calls

    def calls(self) -> Sequence[Call]:
        return self.parts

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
