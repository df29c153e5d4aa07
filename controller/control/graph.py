"""The graph of waits. Deadlock checks, `status` and stall reports all read it by `blockers`."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from controller.control.order import FIRST, LAST, Order

Watcher = Callable[[Any], object]  # It is given the node that it watches.


class Blockers(NamedTuple):
    """Why a node has not ended."""

    state: str  # the words that follow its name in a sentence, such as "waits for a free slot"
    nodes: Sequence[Node] = ()  # those that must move on first, the likeliest cause first


class Node:
    """Something that can be waited for, and ends once: a call, a session, a try at a unit.

    One thread ends it, and any may watch it. There is no lock, so Ctrl-C can leave none held.
    """

    name = "something"  # as the subject of a sentence

    def __init__(self, order: Order = LAST) -> None:
        self.order, self.made_at = order, time.monotonic()
        self.is_done = self.has_failed = False
        self._watchers: dict[Watcher, None] = {}

    @property
    def short_name(self) -> str:
        return self.name

    def blockers(self) -> Blockers:
        """Only the control thread may ask."""
        return Blockers("has not ended")

    def progress(self) -> int:
        """A number that changes when it comes closer to its end. For the control thread too."""
        return 0

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher` once, at the end. It must be quick, and may run on any thread."""
        self._watchers[watcher] = None
        if self.is_done:
            self._tell(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers.pop(watcher, None)

    def finish(self, has_failed: bool = False) -> None:
        self.has_failed, self.is_done = has_failed, True
        for watcher in self._watchers.copy():
            self._tell(watcher)

    def _tell(self, watcher: Watcher) -> None:
        if self._watchers.pop(watcher, True) is None:  # Of two threads, only one removes it.
            watcher(self)


def are_done(nodes: Iterable[Node]) -> bool:
    """Whether all have ended, or one has failed."""
    all_have_ended = True
    for node in nodes:
        if node.has_failed:
            return True
        all_have_ended &= node.is_done
    return all_have_ended


def when_done(nodes: Collection[Node], callback: Callable[[], object]) -> Callable[[], None]:
    """Call `callback` once, as soon as they `are_done`. Returns a function that ends the watch."""
    left, once = set(nodes), {0: callback}

    def watcher(node: Node) -> None:
        left.discard(node)
        if (node.has_failed or not left) and (first := once.pop(0, None)):
            first()

    def stop() -> None:
        for node in left.copy():
            node.unwatch(watcher)

    if not left:
        callback()
    for node in left.copy():
        node.watch(watcher)
    return stop


def reachable(nodes: Iterable[Node], since: Order = FIRST) -> Iterator[Node]:
    """The unfinished nodes and all that they wait for, but for those earlier than `since`."""
    unvisited, seen = list(nodes), set()
    while unvisited:
        if not (node := unvisited.pop()).is_done and node not in seen and node.order >= since:
            seen.add(node)
            yield node
            unvisited += node.blockers().nodes
