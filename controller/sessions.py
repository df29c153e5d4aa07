"""`session`: calls that stay on one worker, and keep one place in their group's order."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Self

from controller import waiting
from controller.call import context
from controller.call.spec import SessionSpec
from controller.call.submit import run_here
from controller.dispatch.mode import each_rank
from controller.dispatch.shards import declared_replicas
from controller.group import WorkerGroup
from controller.method import Method
from controller.scheduling import scheduler
from controller.scheduling.records import Replica
from dataproto import DataProtoError


def session(group: WorkerGroup[Any] | type, stateful: bool = True) -> Session:
    """The group's queue methods, bound to one worker for the length of a `with` block.

    That is the healthy worker with the fewest open sessions, and the session's `rank` names it.
    Its calls count as made when it was opened, and a later ordinary call waits until it closes. So
    they all see one version of the weights. Closing it cancels its unfinished calls.

    ```python
    with session(sandboxes) as sandbox:
        await sandbox.open.submit(uid)
        output = await sandbox.step.submit(uid, command)
    ```

    Args:
        group: A group, or `typed(group)`.
        stateful: With True the session never moves, and its calls are never retried. If its worker
            is lost they raise `WorkerDiedError`. With False the worker is only a preference, as
            for a prefix cache: the session moves when it fails, or is full while another has room.
    """
    if not isinstance(group, WorkerGroup):
        raise DataProtoError(f"session takes a WorkerGroup, not a {type(group).__name__}.")
    caller = sys._getframe(1)
    return Session(group, bool(stateful), f"{caller.f_code.co_filename}:{caller.f_lineno}")


class Session:
    """What `session` returns."""

    def __init__(self, group: WorkerGroup[Any], is_stateful: bool, opened_at: str) -> None:
        self._group, self._is_stateful, self._opened_at = group, is_stateful, opened_at
        self._spec: SessionSpec | None = None

    @property
    def rank(self) -> int:
        """Its worker. With a mesh, the first rank of its replica."""
        spec, schedule = self._open_spec(), self._scheduler.schedule
        rank = self._scheduler.ask(schedule.rank_of, spec)
        assert rank is not None
        return rank

    def __enter__(self) -> Self:
        if self._spec is not None:
            raise DataProtoError("A session is opened once. Call session(group) again.")
        self._scheduler = own = self._group._runtime.scheduler
        own.check("a session")
        places = _places(self._group)
        spec = SessionSpec(context.next_place(), self._is_stateful, places, self._opened_at)
        self._spec, context.open_sessions[spec] = spec, own
        own.post(own.schedule.open_session, spec)
        held = (each for each in context.holds.get() if each.by in context.open_sessions)
        context.holds.set((*held, context.Hold(own, spec.order, spec)))
        if (episode := context.episode.get()) is not None:
            episode.adopt_session(self)
        return self

    def __exit__(self, *exception: object) -> None:
        context.holds.set(tuple(each for each in context.holds.get() if each.by is not self._spec))
        if self._close() and not self._scheduler.group.has_processes:
            _run_what_waited()

    def __getattr__(self, name: str) -> Method[..., Any]:
        if name.startswith("__") or "_group" not in vars(self):
            raise AttributeError(name)
        method = getattr(self._group, name)
        if not isinstance(method, Method) or method._spec.queue is None:
            raise AttributeError(
                f"A session has only the group's queue methods, and {name} is not one. Register it "
                "with Dispatch.queue(), or call it on the group."
            )
        bound = vars(self)[name] = method._in_session(self._open_spec(), self._scheduler)
        return bound

    def _open_spec(self) -> SessionSpec:
        if self._spec not in context.open_sessions:
            raise DataProtoError("This session is not open. Use it inside its `with` block.")
        return self._spec

    def _close(self) -> bool:
        """Returns whether it was open."""
        if self._spec is None or context.open_sessions.pop(self._spec, None) is None:
            return False
        self._scheduler.post(self._scheduler.schedule.close_session, self._spec)
        return True


def _places(group: WorkerGroup[Any]) -> Sequence[Replica]:
    """The replicas of the mesh of the group's queue methods, or else its ranks."""
    for spec in group._methods.values():
        if spec.queue is not None and (mesh := spec.queue.mesh) is not None:
            meshes = group._runtime.meshes[spec.role or ""]
            with contextlib.suppress(DataProtoError):  # A call of that method will say so.
                return declared_replicas(mesh, [declared.get(mesh) for declared in meshes])
    return each_rank(group.world_size)


def _run_what_waited() -> None:
    """On the local backend, nothing else would until someone waits."""
    if waiting.is_on_episode_loop() or waiting.is_scheduling():
        return
    local = [each for each in scheduler.running.copy() if not each.group.has_processes]
    calls = [call for each in local for call in each.ask(each.schedule.calls.copy) or ()]
    for call in sorted(calls, key=lambda call: call.spec.order):
        run_here(call)
