"""`status`: asking groups and streams where they are, without waiting for any that is stuck."""

from __future__ import annotations

import concurrent.futures
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from controller import folding
from controller.diagnosis import driver, text
from controller.diagnosis.data import CallStatus, GroupStatus, Status, StreamStatus, UnitStatus
from controller.diagnosis.survey import Survey, id_of, name_of, outline
from controller.scheduling.scheduler import Scheduler, running
from dataproto import DataProtoError

if TYPE_CHECKING:
    from controller.group import WorkerGroup
    from controller.stream import Stream
    from controller.stream.units import Unit

SURVEY_SECONDS = 3.0  # A scheduler may itself be taking stacks, for a timeout's error.
STACK_SECONDS = 4.0

streams: weakref.WeakKeyDictionary[Stream, None] = weakref.WeakKeyDictionary()


def status(*groups: WorkerGroup[Any] | Stream | type, stacks: bool = False) -> Status:
    """What each rank runs, what each call waits for, and which unit each stream needs next.

    The result prints as a table of one screen, and its `as_dict()` has everything. This answers
    within seconds, from any thread, however stuck the workers are, and disturbs no call.

    ```python
    print(status(learner, stacks=True))
    ```

    Args:
        groups: Groups and streams. With none, all that are open.
        stacks: Add the Python stack of each busy rank and of each episode. Ranks whose stacks are
            equal share an entry, and the odd one comes first.
    """
    given: list[Any] = list(groups)
    asked = [_scheduler_of(each) for each in given if not _is_stream(each)]
    of_streams = [each for each in given if _is_stream(each)] if given else open_streams()
    # A stream's units may be in any group.
    found = survey(dict.fromkeys([*asked, *(running.copy() if of_streams or not given else ())]))
    shown = {each: found[each] for each in asked} if given else found
    if stacks and shown:
        with concurrent.futures.ThreadPoolExecutor(len(shown)) as threads:
            list(threads.map(add_stacks, shown, shown.values()))
    calls = calls_by_id(found.values())
    return Status(
        list(shown.values()),
        [stream_status(each, calls, stacks) for each in of_streams],
        driver.running_code() if stacks else None,
    )


def survey(schedulers: Collection[Scheduler]) -> dict[Scheduler, GroupStatus]:
    answers = {each: _ask(each) for each in schedulers if each.schedule.stopped_because is None}
    concurrent.futures.wait(answers.values(), SURVEY_SECONDS)
    found = {}
    for scheduler in schedulers:
        if (answer := answers.get(scheduler)) is not None and answer.done():
            found[scheduler] = answer.result()
        else:
            group = found[scheduler] = outline(scheduler)
            group.condition = group.condition or "has a scheduler that is too busy to answer"
    return found


def add_stacks(scheduler: Scheduler, group: GroupStatus, ranks: Iterable[int] = ()) -> None:
    """Those of `ranks`, or else of all that may be busy."""
    busy = (each.rank for each in group.ranks if each.running or not group.is_surveyed)
    if not scheduler.has_ended and (asked := list(ranks) or list(busy)):
        group.stacks = folding.fold(scheduler.backend.stacks(asked, STACK_SECONDS))


def open_streams() -> list[Stream]:
    alive = (reference() for reference in streams.keyrefs())  # Another thread may be adding one.
    return [each for each in alive if each is not None and not each._is_closed]


def calls_by_id(groups: Iterable[GroupStatus]) -> dict[int, CallStatus]:
    return {call.id: call for group in groups for call in group.calls}


def stream_status(stream: Stream, calls: Mapping[int, CallStatus], stacks: bool) -> StreamStatus:
    units = [unit_status(unit, calls, stacks) for unit in stream._unfinished()]
    return StreamStatus(stream._made_at, dict(stream.counts), units)


def unit_status(unit: Unit, calls: Mapping[int, CallStatus], stacks: bool) -> UnitStatus:
    production = unit.production
    pending = {id_of(call.spec.order): call for call in production.calls() if not call.is_done}
    places = [
        name_of(call) + (f", which {text.state_of(calls[number])}" if number in calls else "")
        for number, call in pending.items()
    ]
    return UnitStatus(
        unit.number,
        time.monotonic() - unit.started_at,
        f"in {text.some(places, 2, '; ')}" if places else "in its episode, which awaits no call",
        list(pending),
        [id_of(session.order) for session in production.sessions()],
        driver.waiting_code(production.stacks()) if stacks else None,
    )


def _ask(scheduler: Scheduler) -> concurrent.futures.Future[GroupStatus]:
    answer: concurrent.futures.Future[GroupStatus] = concurrent.futures.Future()

    def take() -> None:
        try:
            answer.set_result(Survey(scheduler).group())
        except Exception as error:  # On this thread it would break the group.
            answer.set_exception(error)

    scheduler.post(take)
    return answer


def _is_stream(given: object) -> bool:
    return any(reference() is given for reference in streams.keyrefs()) and given is not None


def _scheduler_of(group: Any) -> Scheduler:
    if not hasattr(type(group), "world_size") or not hasattr(group, "_runtime"):
        raise DataProtoError(
            f"status takes groups and streams, not a {type(group).__name__}. For stacks, write "
            "status(stacks=True)."
        )
    return group._runtime.scheduler
