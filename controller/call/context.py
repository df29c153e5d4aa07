"""What a caller brings to its calls, and the waits that nobody but itself could end."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from controller.call.spec import SessionSpec
from controller.scheduling.order import LAST, Order, just_before, next_order
from controller.scheduling.scheduler import Scheduler
from dataproto import DataProtoError


class Owner(Protocol):
    """An episode. It answers for the calls and sessions that are made in it."""

    order: Order
    is_done: bool

    def adopt_call(self, call: Any) -> None: ...
    def adopt_session(self, session: Any) -> None: ...


class Hold(NamedTuple):
    """What later calls of a group may wait for: an open session, or a call being planned."""

    scheduler: Scheduler
    order: Order
    by: Any  # a `SessionSpec` or a `Call`


episode: ContextVar[Owner | None] = ContextVar("episode", default=None)
holds: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())  # the caller's own
open_sessions: dict[SessionSpec, Scheduler] = {}  # of the whole process


def next_place() -> Order:
    """The place of a new call or session. A task that outlives its episode has lost that place."""
    place, owner = next_order(), episode.get()
    is_left_behind = owner is not None and owner.is_done and place[:-2] == owner.order[:-1]
    return just_before(LAST) if is_left_behind else place


def obstacles(calls: Iterable[Any]) -> set[Any]:
    """The unfinished `calls`, and every call and session that they wait for, in any group."""
    found: set[Any] = set()
    unvisited = list(calls)
    while unvisited:
        call = unvisited.pop()
        if call.is_done or call in found:
            continue
        ahead = call.scheduler.ask(call.scheduler.schedule.ahead_of, call) or ()
        for each in {call, *ahead} - found:
            found.add(each)
            unvisited += () if isinstance(each, SessionSpec) else each.inputs()
    return found


def own_obstacle(calls: Collection[Any]) -> Hold | None:
    """A hold of the caller's own that one of the calls waits for."""
    if not (suspects := [hold for hold in holds.get() if _may_hold_up(hold, calls)]):
        return None
    found = obstacles(calls)
    return next((hold for hold in suspects if hold.by in found), None)


def refuse_deadlock(each: Collection[Collection[Any]], count: int = 1) -> None:
    """Raise unless `count` of the collections of calls can end while the caller waits."""
    if not any(_may_hold_up(hold, calls) for hold in holds.get() for calls in each):
        return
    stuck = [(calls, hold) for calls in each if (hold := own_obstacle(calls))]
    if len(each) - len(stuck) < count:
        calls, hold = stuck[0]
        raise deadlock(next(c for c in calls if not c.is_done).spec.method, hold.by)


def deadlock(method: str, held_by: Any) -> DataProtoError:
    if isinstance(held_by, SessionSpec):
        return DataProtoError(
            f"This would wait for ever: {method} comes after the session that was opened at "
            f"{held_by.opened_at}, and must wait until that closes. Wait for it after the `with` "
            "block, or give the ordinary call that waits for the session priority=1."
        )
    return DataProtoError(
        f"This would wait for ever: {method} comes after {held_by.spec.method}, which this thread "
        "is planning. Pass its future as an argument instead."
    )


def _may_hold_up(hold: Hold, calls: Collection[Any]) -> bool:
    """A quick test that asks no scheduler. Only an ordinary call waits for a session."""
    waiters, is_a_session = hold.scheduler.ordinary_calls, isinstance(hold.by, SessionSpec)
    if is_a_session and not waiters:
        return False
    last = max((call.spec.order for call in calls if not call.is_done), default=hold.order)
    if not is_a_session:
        return last > hold.order
    return any(hold.order < each.spec.order <= last for each in waiters.copy())
