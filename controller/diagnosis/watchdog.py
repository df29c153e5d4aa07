"""A timer of the control thread that notices a stalled wait, and logs what it waits for."""

import functools
import logging
import math
import os
import time
import weakref
from dataclasses import dataclass

from controller.backends import folding
from controller.call.scheduler import OfAGroup, Scheduler
from controller.control import waiting
from controller.control.caller import Scope
from controller.control.graph import Node
from controller.control.pool import POOL
from controller.control.thread import CONTROL
from controller.diagnosis import driver, survey, text
from controller.diagnosis.findings import GroupStatus
from dataproto import DataProtoError

_log = logging.getLogger("controller")
_LOOKS = 10  # in the time that makes a stall
_LEAST_PAUSE = 0.01
_MOST_LINKS = 6


@dataclass
class _Quiet:
    """How long a wait has been as it is."""

    progress: list[int]
    since: float
    warned_after: float = 0


# A wait that has ended must not keep its calls' results in the store.
_quiet = weakref.WeakKeyDictionary[waiting.Wait, _Quiet]()
_limit = math.inf


def start() -> None:
    """Read `DATAPROTO_STALL_SECONDS` anew."""
    setting = os.environ.get("DATAPROTO_STALL_SECONDS", "300")
    try:
        if not (seconds := float(setting)) >= 0:
            raise ValueError
    except ValueError:
        message = f"DATAPROTO_STALL_SECONDS must be seconds, or 0 for never, not {setting!r}."
        raise DataProtoError(message) from None
    CONTROL.post(_look, seconds or math.inf)


def _look(new_limit: float | None = None) -> None:
    global _limit
    _limit, now, causes = new_limit or _limit, time.monotonic(), set[object]()
    CONTROL.set_timer(_look, now + max(_limit / _LOOKS, _LEAST_PAUSE))
    for wait in waiting.waits.copy():
        nodes = [node for node in wait.nodes() if not node.is_done]
        progress, quiet = [node.progress() for node in nodes], _quiet.get(wait)
        if quiet is None or quiet.progress != progress:
            quiet = _quiet[wait] = _Quiet(progress, now)
        if nodes and (seconds := now - quiet.since) >= max(_limit, 2 * quiet.warned_after):
            quiet.warned_after, chain = seconds, _chain_from(nodes[0])
            last = chain[-1]
            cause = last.scheduler if isinstance(last, OfAGroup) else last
            if cause not in causes:  # Waits with one cause share a warning.
                causes.add(cause)
                _warn(wait, chain, seconds)


def _chain_from(node: Node) -> list[Node]:
    chain = [node]
    while found := [n for n in chain[-1].blockers().nodes if not n.is_done and n not in chain]:
        chain.append(found[0])
    return chain


def _warn(wait: waiting.Wait, chain: list[Node], seconds: float) -> None:
    links = [f"{node.name} {node.blockers().state}" for node in chain]
    # A young call is not the cause of a stall. Whatever keeps making such calls is.
    old = [n for n, node in enumerate(chain) if time.monotonic() - node.made_at >= seconds / 2]
    cause, place = old[-1] if old else 0, driver.place_of(wait.thread)
    lines = [
        f"No progress for {text.duration(seconds)}: {links[cause]}.",
        f"The driver waits for {wait.name}" + (f", at {place}." if place else "."),
    ]
    if len(links) > _MOST_LINKS:
        links[_MOST_LINKS // 2 : -_MOST_LINKS // 2] = [f"... {len(links) - _MOST_LINKS} more .."]
    lines += [f"  {link}." for link in links]
    if isinstance(node := chain[cause], Scope):
        lines += _cut(driver.waiting_code(node.stacks()))
    scheduler = node.scheduler if isinstance(node, OfAGroup) else None
    group = None if scheduler is None else survey.of_group(scheduler)
    POOL.run(functools.partial(_log_with_stacks, lines, scheduler, group))


def _log_with_stacks(
    lines: list[str], scheduler: Scheduler | None, group: GroupStatus | None
) -> None:
    if scheduler is not None and group is not None:
        survey.add_stacks(scheduler, group)
        lines.append(text.of_group(group))
    if group is None or not group.stacks:
        lines += _cut(driver.running_code())
    _log.warning("%s", "\n".join(lines))


def _cut(stack: str | None) -> list[str]:
    return [folding.shortened(stack, text.STACK_LINES // 2 + 4)] if stack else []
