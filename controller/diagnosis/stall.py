"""The warning for a stalled wait: follow it to what holds it up, and lead with that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from controller import folding, waiting
from controller.call.pending import Call
from controller.diagnosis import driver, gathering, text
from controller.diagnosis.data import CallStatus, SessionStatus, UnitStatus
from controller.diagnosis.survey import id_of
from controller.diagnosis.text import duration
from controller.folding import name_ranges
from controller.scheduling.scheduler import Scheduler, running

_MOST_LINKS = 6


class Link(NamedTuple):
    """One step from a wait to its cause. A link with no `item` stands for a whole group."""

    scheduler: Scheduler | None  # A unit has none.
    item: CallStatus | SessionStatus | UnitStatus | None = None


def unfinished(wait: waiting.Wait) -> list[Any]:
    """The calls, units and schedulers that it is still waiting for."""

    def is_pending(awaited: Any) -> bool:
        if isinstance(awaited, Scheduler):
            return True
        if isinstance(awaited, waiting.Watchable):
            return isinstance(awaited, Call) and not awaited.is_done
        return not waiting.are_done(awaited.production.parts)

    return [*filter(is_pending, wait.awaited())]


def warnings(stalled: Mapping[waiting.Wait, float]) -> list[str]:
    """Of waits, with their seconds since any progress. Those with one cause share a warning."""
    scene = _Scene()
    found: dict[object, tuple[waiting.Wait, list[Link], float]] = {}
    for wait, seconds in stalled.items():
        if (awaited := unfinished(wait)) and (chain := scene.chain(awaited[0], seconds)):
            scheduler, item = chain[-1]
            found.setdefault(scheduler or id(item), (wait, chain, seconds))
    return [scene.warning(*each) for each in found.values()]


class _Scene:
    """Every group and stream at one moment. Unlike `context.obstacles`, it waits for none."""

    def __init__(self) -> None:
        self._groups = gathering.survey(running.copy())
        self._calls = gathering.calls_by_id(self._groups.values())
        self._links: dict[int, Link] = {}
        for scheduler, group in self._groups.items():
            self._links |= {each.id: Link(scheduler, each) for each in group.calls}
            self._links |= {each.id: Link(scheduler, each) for each in group.sessions}
        units = (unit for stream in gathering.open_streams() for unit in stream._unfinished())
        self._owners = {id_of(s.order): unit for unit in units for s in unit.production.sessions()}

    # Following a wait

    def chain(self, awaited: Any, seconds: float) -> list[Link]:
        """From what is awaited to the cause. Empty if the wait has ended meanwhile."""
        chain: list[Link] = []
        link, seen = self._link_of(awaited), set()
        while link is not None and id(link.item) not in seen:
            chain.append(link)
            seen.add(id(link.item))
            link = self._next(link.item, seconds)
        return chain

    def _link_of(self, awaited: Any) -> Link | None:
        if isinstance(awaited, Scheduler):
            return Link(awaited) if awaited in self._groups else None
        if isinstance(awaited, Call):
            group = self._groups.get(awaited.scheduler)
            whole = Link(awaited.scheduler) if group and group.condition else None
            return self._links.get(id_of(awaited.spec.order), whole)
        return Link(None, gathering.unit_status(awaited, self._calls, stacks=True))

    def _next(self, item: object, seconds: float) -> Link | None:
        if isinstance(item, CallStatus) and not item.ranks:
            return next((self._links[each] for each in item.behind if each in self._links), None)
        if not isinstance(item, SessionStatus | UnitStatus):
            return None
        calls = (self._calls[each] for each in item.calls if each in self._calls)
        if old := next((call for call in calls if _is_old(call.seconds, seconds)), None):
            return self._links[old.id]
        owner = self._owners.pop(item.id, None) if isinstance(item, SessionStatus) else None
        return None if owner is None else self._link_of(owner)

    # Wording it

    def warning(self, wait: waiting.Wait, chain: list[Link], seconds: float) -> str:
        cause, details = self._cause(chain[-1], seconds)
        place = driver.place_of(wait.thread)
        links = [self._words(link) for link in chain if link.item is not None]
        if len(links) > _MOST_LINKS:
            half = _MOST_LINKS // 2
            links[half:-half] = [f"... {len(links) - _MOST_LINKS} more ..."]
        lines = [
            f"No progress for {duration(seconds)}: {cause}",
            f"The driver waits for {wait.name}" + (f", at {place}." if place else "."),
            *(f"  {each}" for each in links),
        ]
        return "\n".join([*lines, *filter(None, details)])

    def _words(self, link: Link) -> str:
        scheduler, item = link
        if isinstance(item, UnitStatus):
            return f"Unit {item.number} is {duration(item.seconds)} old, and {item.where}."
        if isinstance(item, SessionStatus):
            return f"That session has been open for {duration(item.seconds)}, on rank {item.rank}."
        assert scheduler is not None and item is not None
        return f"{scheduler.group.name}.{item.method} {text.state_of(item)}."

    def _cause(self, link: Link, seconds: float) -> tuple[str, Iterable[str | None]]:
        """The end of the first sentence, and the stacks and tables that bear it out."""
        scheduler, item = link
        if isinstance(item, UnitStatus):
            stacks = _cut(driver.running_code()), _cut(item.stack)
            return f"unit {item.number} has not ended after {duration(item.seconds)}.", stacks
        assert scheduler is not None
        group, on_driver = self._groups[scheduler], None
        if item is None:
            gathering.add_stacks(scheduler, group)
            cause = f"{group.name} {group.condition or 'is starting'}."
            group.condition = None
            return cause, [text.of_group(group)] if group.stacks else []
        if isinstance(item, SessionStatus):
            cause = (
                f"the session of {group.name} that was opened at {item.opened_at} is still open."
            )
        elif ranks := item.ranks or [r for r in item.needs_ranks if group.ranks[r].running]:
            ages = {r: runs[0].seconds for r in ranks if (runs := group.ranks[r].running)}
            cause = f"{group.name} is not stuck, but has other work to finish first."
            if stuck := [rank for rank, age in ages.items() if _is_old(age, seconds)]:
                gathering.add_stacks(scheduler, group, stuck)
                cause = self._odd_ranks(scheduler, item)
        else:
            cause = f"{group.name}.{item.method} {text.state_of(item)}."
            on_driver = _cut(driver.running_code())
        return cause, [text.of_group(group), on_driver]

    def _odd_ranks(self, scheduler: Scheduler, call: CallStatus) -> str:
        group = self._groups[scheduler]
        if not group.stacks:  # It was closed just now.
            return f"{group.name}.{call.method} {text.state_of(call)}."
        odd, *others = group.stacks
        first, is_one = group.ranks[odd.ranks[0]], len(odd.ranks) == 1
        who = f"{name_ranges(odd.ranks)} of {group.name}"
        who += f" (pid {first.pid} on {first.node})" if is_one and first.pid else ""
        runs = [run for run in first.running if run.call == call.id] or first.running
        what = f"{runs[0].method} for {duration(runs[0].seconds)}" if runs else call.method
        sentence = f"{who} {'has' if is_one else 'have'} been in {what}"
        if not odd.has_frames:
            return f"{sentence}. {odd.stack}"
        if not odd.is_in_collective and (
            peers := [r for each in others if each.is_in_collective for r in each.ranks]
        ):
            verb = "waits" if len(peers) == 1 else "wait"
            sentence += f", while {name_ranges(peers)} {verb} in a collective"
        idle = [each.rank for each in group.ranks if not each.running]
        if odd.is_in_collective and idle:
            verb = "runs" if len(idle) == 1 else "run"
            sentence += f", in a collective, while {name_ranges(idle)} {verb} nothing"
        return f"{sentence}."


def _is_old(age: float, stalled_for: float) -> bool:
    """A young call or piece is not the cause of a stall. Whatever keeps making them is."""
    return age >= stalled_for / 2


def _cut(stack: str | None) -> str | None:
    return stack and folding.shortened(stack, text.STACK_LINES // 2 + 4)
