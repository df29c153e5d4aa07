"""`Try`: one try at a unit, as its stream sees it."""

from controller.backends.stacks import Stack
from controller.call.call import Call, cancel, with_inputs
from controller.control.caller import Scope
from controller.control.graph import Blockers, Node, when_done
from controller.control.order import Order
from controller.future import DataProtoFuture
from dataproto import DataProto

Future = DataProtoFuture[DataProto]


class Try(Scope):
    """It ends with the future that it `follow`s, or when it is told to `fail`.

    An `Episode` is a try that runs a coroutine instead.
    """

    def __init__(self, unit: int, start: int, order: Order, load: Future | None = None) -> None:
        super().__init__(order)
        self.unit, self.name = unit, f"unit {unit}"
        self.start = start  # how many batches had been handed out by then
        self.load = load  # what the stream's `sync` had last returned
        self._future: Future | None = None
        self._error: BaseException | None = None
        self._own: list[Call] = []  # those that were made for it

    def follow(self, future: Future) -> None:
        self._future = future
        self._own = [call for call in with_inputs(future._calls) if call.order > self.order]
        for call in (*self._own, *future._calls):
            call.claim()
        when_done(future._calls, self._end)

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.finish(has_failed=True)

    def rows(self) -> Future:
        """Once it has ended. This, or reading the future, raises its failure."""
        for call in () if self.load is None else self.load._calls:
            call.raise_if_failed()
        if self._error is not None:
            raise self._error
        assert self._future is not None
        return self._future

    def cancel(self) -> None:
        if self._future is not None:
            cancel([*self._own, *self._future._calls])

    def adopt(self, node: Node) -> None:
        """Only an episode's calls are adopted as they are made."""

    def calls(self) -> list[Call]:
        """Those that it is waiting for. Any thread may ask for this, and for `stacks`."""
        return [] if self._future is None else [c for c in self._future._calls if not c.is_done]

    def stacks(self) -> list[Stack]:
        return []

    def blockers(self) -> Blockers:
        calls = self.calls()
        names = ", ".join(list(dict.fromkeys(call.name for call in calls))[:3])
        return Blockers(
            f"is in {names}" if calls else "is in its episode, which awaits no call", calls
        )

    def progress(self) -> int:
        return sum(call.progress() for call in self.calls())

    def _end(self) -> None:
        assert self._future is not None
        has_failed = any(call.has_failed for call in self._future._calls)
        if not has_failed:  # Their results may be much larger than what the future keeps of them.
            self._own = []
        self.finish(has_failed)
