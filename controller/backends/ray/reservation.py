"""Resources for a group's processes, held in placement groups."""

from __future__ import annotations

import logging
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from controller.backends.protocol import Placement
from controller.backends.ray.private import autoscaler_limits, ray_session
from controller.errors import ResourceError

_log = logging.getLogger("controller")
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 2.0, 30.0
_shared: weakref.WeakKeyDictionary[Placement, Reservation] = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # Groups start and stop in the threads of the pool.


class Reservation:
    """Held for as long as any group that was given the same `Placement` runs."""

    def __init__(self, placement: Placement) -> None:
        amounts = {"CPU": placement.cpus, "GPU": placement.gpus}
        self._bundle = {name: amount for name, amount in amounts.items() if amount}
        self._size, self._per_node, self._shares = (
            placement.size,
            placement.per_node,
            placement.shares,
        )
        self._is_replica = placement.is_replica
        self._groups: list[PlacementGroup] = []
        self._session = ray_session()
        self._users = 0

    @classmethod
    def acquire(cls, placement: Placement) -> Reservation:
        """Join or make the placement's reservation. The cluster holds it once `wait` has ended."""
        with _lock:
            reservation = _shared.get(placement)
            if reservation is None or reservation.is_stale:
                reservation = _shared[placement] = cls(placement)
            if reservation._bundle and reservation._users == placement.shares:
                raise ResourceError(
                    f"This pool already holds {placement.shares} groups, its max_colocate_count."
                )
            reservation._request()
            reservation._users += 1
        return reservation

    @property
    def is_stale(self) -> bool:
        """Whether it was made on a Ray that has been shut down."""
        return self._session != ray_session()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            groups, self._groups = self._groups, []
        if not self.is_stale:
            for group in groups:
                ray.util.remove_placement_group(group)

    def actor_options(
        self, occupied: Sequence[Any] = (), lost: Collection[str] = ()
    ) -> list[dict[str, Any]]:
        """Where each process goes, and its share of what is reserved there.

        `occupied` has the node of each other worker of the group, and none goes to a `lost` node.
        """
        strategies: list[Any] = [
            PlacementGroupSchedulingStrategy(group, index)
            for group in self._groups
            for index in range(group.bundle_count)
        ]
        strategies = strategies or [
            NodeAffinitySchedulingStrategy(n, False) for n in self._spread(occupied, lost)
        ]
        cpus, gpus = (self._bundle.get(name, 0) / self._shares for name in ("CPU", "GPU"))
        return [{"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": s} for s in strategies]

    def successor_options(
        self, options: dict[str, Any], occupied: Sequence[Any], lost: Collection[str]
    ) -> dict[str, Any]:
        """A process's `options`, with the least `occupied` node in place of one that is gone.

        Ray itself moves the part of a placement group that was on such a node.
        """
        if self._groups:
            return options
        nodes = [node for _, node in _working_nodes(lost)]
        if options["scheduling_strategy"].node_id in nodes:
            return options
        elsewhere = NodeAffinitySchedulingStrategy(min(nodes, key=occupied.count), False)
        return {**options, "scheduling_strategy": elsewhere}

    def _spread(self, occupied: Sequence[Any], lost: Collection[str]) -> list[str]:
        """A node for each process that reserves nothing, which Ray would place at random.

        The driver's node is used first. The nodes are filled in the order of their addresses,
        which outlast a restart of Ray, so each holds the same ranks every time.
        """
        here = ray.get_runtime_context().get_node_id()
        counts = self._per_node or [1] * self._size
        preferred = sorted(_working_nodes(lost), key=lambda node: (node[1] != here, node))
        if self._is_replica:
            return [min((node for _, node in preferred), key=occupied.count)] * self._size
        used = [node_id for _, node_id in sorted(preferred[: len(counts)])]
        return [used[index % len(used)] for index, count in enumerate(counts) for _ in range(count)]

    def wait(self, seconds: float, on_wait: Callable[[str], object]) -> Iterator[None]:
        """Yields until the cluster holds it. `on_wait` is told every second what it waits for."""
        began, next_word, next_warning = time.monotonic(), 0.1, _FIRST_NOTICE_SECONDS
        while not all(group.wait(0.05) for group in self._groups):
            if (waited := time.monotonic() - began) >= seconds:
                raise ResourceError(
                    f"Gave up after {seconds:g} s waiting for the cluster to hold "
                    f"{self._describe()}. Free some, ask for less, or raise start_timeout."
                )
            if waited >= next_word:
                on_wait(f"the cluster to hold {self._describe()}")
                next_word += 1
            if waited >= next_warning:
                _log.warning(
                    "Waiting up to %g s for the cluster to hold %s.", seconds, self._describe()
                )
                next_warning += _NOTICE_SECONDS
            yield

    def check_possible(self) -> None:
        if not self._bundle:
            return
        if self._bundle.get("GPU", 0) > 1 and self._bundle["GPU"] % 1:
            raise ResourceError("gpus must be a fraction of one GPU or a whole number of them.")
        room = self._rooms()
        for count in sorted(self._per_node or [1] * self._size, reverse=True):
            fitting = [index for index, free in enumerate(room) if free >= count]
            if not fitting:
                if self._can_grow():
                    return
                raise ResourceError(
                    f"The cluster can never hold {self._describe()}. Ask for less. If an "
                    "autoscaler can add nodes, set DATAPROTO_AUTOSCALING=1 to wait for them."
                )
            room[min(fitting, key=room.__getitem__)] -= count

    def _request(self) -> None:
        if self._groups or not self._bundle:
            return
        self.check_possible()
        is_strict = self._per_node or (self._is_replica and max(self._rooms()) >= self._size)
        strategy = "STRICT_PACK" if is_strict else "PACK"
        for count in self._per_node or [self._size]:
            self._groups.append(ray.util.placement_group([self._bundle] * count, strategy))

    def _rooms(self) -> list[int]:
        return [self._room(node["Resources"]) for node in live_nodes()]

    def _room(self, resources: Mapping[str, float]) -> int:
        """How many workers fit in a node. A fraction of a GPU cannot span two."""

        def fit(name: str, each: float) -> int:
            total = resources.get(name, 0)
            if name == "GPU" and each < 1:
                return int(total) * math.floor(1 / each + 1e-6)
            return math.floor(total / each + 1e-6)

        return min(fit(name, each) for name, each in self._bundle.items())

    def _can_grow(self) -> bool:
        if os.environ.get("DATAPROTO_AUTOSCALING") == "1":  # Ray's own publishes no limits.
            return True
        most, now = autoscaler_limits(), ray.cluster_resources()
        enough = all(most.get(n, 0) >= each * self._size for n, each in self._bundle.items())
        return enough and any(most[name] > now.get(name, 0) for name in self._bundle)

    def _describe(self) -> str:
        def amounts(resources: Mapping[str, float], times: int = 1) -> str:
            return " and ".join(f"{resources.get(n, 0) * times:g} {n}" for n in self._bundle)

        layout = f", {list(self._per_node)} to a node" if self._per_node else ""
        return (
            f"{self._size} workers of {amounts(self._bundle)} each "
            f"({amounts(self._bundle, self._size)} in all{layout}): it has "
            f"{amounts(ray.cluster_resources())} on {len(live_nodes())} node(s), "
            f"with {amounts(ray.available_resources())} free"
        )


def is_reachable(node_id: str) -> bool:
    """Whether a node's raylet still answers. Ray takes seconds to give a node up."""
    node = next((node for node in live_nodes() if node["NodeID"] == node_id), None)
    if node is None:
        return False
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), 2).close()
    except OSError:
        return False
    return True


def _working_nodes(lost: Collection[str] = ()) -> list[tuple[str, str]]:
    """The address and id of each node that has CPUs, or of every node if none has."""
    nodes = [node for node in live_nodes() if node["NodeID"] not in lost]
    working = [node for node in nodes if node["Resources"].get("CPU")] or nodes
    return sorted((node["NodeManagerAddress"], node["NodeID"]) for node in working)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
