"""`session`: calls that stay on one worker, and keep one place in their group's order."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Self

from controller.call import scheduler as schedulers
from controller.call.call import Call
from controller.call.submit import Hold, check, noted, run_here
from controller.control import waiting
from controller.control.caller import CALLER
from controller.control.thread import CONTROL
from controller.dispatch.shards import declared_replicas
from controller.group import WorkerGroup
from controller.method import Method
from controller.scheduling import faults
from controller.scheduling.records import Replica, SessionState
from dataproto import DataProtoError


def session(group: WorkerGroup[Any] | type, stateful: bool = True) -> Session:
    """The group's queue methods, bound to one worker for the length of a `with` block.

    That is the healthy worker with the fewest open sessions, and the session's `rank` names it.
    Its calls count as made when it was opened, and a later ordinary call waits until the block has
    ended and they have. So they all see one version of the weights. They belong to the episode
    that opened it, whichever task or thread makes them.

    ```python
    with session(sandboxes) as sandbox:
        await sandbox.open.submit(uid)
        output = await sandbox.step.submit(uid, command)
    ```

    A wait that only this session's own end could finish raises `DataProtoError`. If the wait goes
    through another thread, task or episode, it may be reported as a stall instead.

    Args:
        group: A group, or `typed(group)`.
        stateful: With True the session never moves, and its calls are never retried. If its worker
            is lost they raise `WorkerDiedError`. They also run if their episode fails or their
            group closes, so that a call in a `finally` block releases what the session holds. With
            False the worker is only a preference, as for a prefix cache: the session moves when it
            fails, or is full while another has room.
    """
    if not isinstance(group, WorkerGroup):
        raise DataProtoError(f"session takes a WorkerGroup, not a {type(group).__name__}.")
    caller = sys._getframe(1)
    return Session(group, bool(stateful), f"{caller.f_code.co_filename}:{caller.f_lineno}")


class Session:
    """What `session` returns."""

    def __init__(self, group: WorkerGroup[Any], is_stateful: bool, opened_at: str) -> None:
        self._group, self._is_stateful, self._opened_at = group, is_stateful, opened_at
        self._hold: Hold | None = None

    @property
    def rank(self) -> int:
        """Its worker. With a mesh or with replicas, the first rank of its replica."""
        state = self._open_hold().session
        assert state is not None
        return CONTROL.ask(lambda: state.rank)

    def __enter__(self) -> Self:
        if self._hold is not None:
            raise DataProtoError("A session is opened once. Call session(group) again.")
        scheduler, caller = self._group._runtime.scheduler, CALLER.get()
        check(scheduler, "a session")
        if (method := scheduler.schedule.undeclared) is not None:
            raise noted(faults.undeclared(method).error)
        name = f"the session that was opened at {self._opened_at}"
        hold = self._hold = Hold(scheduler, caller.next_place(), name, caller.episode)
        hold.session = SessionState(
            hold, hold.order, self._is_stateful, _mesh_of(self._group), self._opened_at
        )
        scheduler.post(scheduler.schedule.open_session, hold.session)
        CALLER.set(
            caller._replace(holds=(*(each for each in caller.holds if not each.is_done), hold))
        )
        if caller.episode is not None:
            caller.episode.adopt(hold)
        return self

    def __exit__(self, *exception: object) -> None:
        caller, hold = CALLER.get(), self._hold
        assert hold is not None
        CALLER.set(
            caller._replace(holds=tuple([each for each in caller.holds if each is not hold]))
        )
        hold.release()
        if not (hold.scheduler.group.has_processes or waiting.must_not_block()):
            for call in CONTROL.ask(
                _local_calls
            ):  # Nothing else would run them until someone waits.
                run_here(call)

    def __getattr__(self, name: str) -> Method[..., Any]:
        if name.startswith("__") or "_group" not in vars(self):
            raise AttributeError(name)
        method = getattr(self._group, name)
        if not isinstance(method, Method) or not method._spec.rules.slots:
            raise AttributeError(
                f"A session has only the group's queue methods, and {name} is not one. Register it "
                "with Dispatch.queue(), or call it on the group."
            )
        vars(self)[name] = Method(self._group, method._spec, self._open_hold())
        return vars(self)[name]

    def _open_hold(self) -> Hold:
        if self._hold is None or self._hold.is_released:
            raise DataProtoError("This session is not open. Use it inside its `with` block.")
        return self._hold


def _mesh_of(group: WorkerGroup[Any]) -> Sequence[Replica]:
    """The replicas of the mesh of the group's queue methods, if they have one."""
    for spec in group._methods.values():
        meshes = group._runtime.scheduler.meshes.get(spec.rules.role)
        if (mesh := spec.rules.mesh) is not None and meshes:
            with contextlib.suppress(DataProtoError):  # A call of that method will say so.
                return declared_replicas(mesh, [declared.get(mesh) for declared in meshes])
    return ()


def _local_calls() -> list[Call]:
    local = [each for each in schedulers.running.copy() if not each.group.has_processes]
    calls = [state.recipient for each in local for state in each.schedule.calls]
    return sorted((each for each in calls if isinstance(each, Call)), key=lambda call: call.order)
