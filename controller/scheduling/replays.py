"""The calls that have set the workers' state: which a new worker repeats, and which have failed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from controller.control.order import Order
from controller.scheduling import faults
from controller.scheduling.faults import Fault
from controller.scheduling.records import CallState, Rules, Stage


@dataclass(eq=False, slots=True)
class _Logged:
    rules: Rules
    tensors: frozenset[str]  # their names
    was_sent: bool  # If not, it has left the workers as they were for earlier calls.
    state: CallState | None  # None once it has failed for good, which frees its arguments
    fault: Fault | None = None  # why the workers lack the state that it sets


class ReplayLog:
    """The `replay` calls in the order sent, each until later ones have *covered* it.

    Later calls of a method cover an earlier one if they have tensors of all its names. So buckets
    of weights stay side by side, and so does an adapter beside its model.
    """

    def __init__(self) -> None:
        self._calls: dict[Order, _Logged] = {}  # The first is the workers' constructor.
        self._has_faults = False

    def repeatable(self) -> list[CallState]:
        return [e.state for e in self._calls.values() if e.state and e.rules.replay is True]

    def has_unrepeatable(self) -> bool:
        return any(each.rules.replay == "never" for each in self._calls.values())

    def add(self, state: CallState) -> None:
        tensors = state.tasks.tensors or frozenset()
        self._calls[state.order] = _Logged(state.rules, tensors, state.number >= 0, state)

    def remove(self, state: CallState) -> None:
        self._calls.pop(state.order, None)

    def fail(self, state: CallState, fault: Fault, is_final: bool = True) -> None:
        """The workers lack the call's state until a later call covers it.

        Unless the failure `is_final`, the next restart tries the call again.
        """
        self.add(state)
        logged, method = self._calls[state.order], state.rules.method
        words = f"The workers lack the state that {method} sets, until it is called again"
        # This is a copy, since the traceback of an error that is raised keeps its group alive.
        logged.fault, self._has_faults = faults.following(fault, method, words), True
        logged.state = None if is_final else state

    def restart(self, constructor: CallState, fault: Fault) -> None:
        """All workers are new. `fault` is why they lack the state that cannot be repeated."""
        calls, self._calls = list(self._calls.items())[1:], {}
        self.add(constructor)
        self._calls.update(calls)
        for _, each in calls:
            if each.state is not None and each.rules.replay is True:
                each.fault = None
            elif each.state is not None and not each.state.tasks.has_batch:
                self.fail(each.state, fault)

    def lacking_for(self, state: CallState) -> Fault | None:
        """Why the workers lack some state that this call would run on, if they do."""
        for order, each in self._uncovered(counts_running=True) if self._has_faults else ():
            is_affected = each.was_sent or order < state.order
            if each.fault and is_affected and each.rules.key != state.rules.key:
                return each.fault.anew()
        return None

    def prune(self, owed: Collection[int]) -> None:
        """`owed` are the numbers of the other ordinary calls that some worker has yet to finish.

        Each needs the state of its own turn, so nothing after it covers what was sent before it.
        """
        kept = list(self._uncovered(counts_running=False, before=min(owed, default=None)))
        self._calls = dict(reversed(kept))
        self._has_faults = any(each.fault for _, each in kept)

    def _uncovered(
        self, counts_running: bool, before: int | None = None
    ) -> Iterator[tuple[Order, _Logged]]:
        """From the last to the first. Calls that are still running cover others only if asked."""
        covered: dict[object, set[str]] = {}  # the names of tensors, by method
        for order, each in reversed(self._calls.items()):
            later = covered.get(each.rules.key)
            if later is None or not each.tensors <= later:
                yield order, each
            if each.fault is None and each.state is not None:
                is_early = before is None or each.state.number < before
                if counts_running or (is_early and each.state.stage is Stage.ENDED):
                    covered.setdefault(each.rules.key, set()).update(each.tensors)
