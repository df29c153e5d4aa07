"""`Runtime`: starts a group's workers, resizes them and closes them, for the thread that asks."""

import atexit
import contextlib
import contextvars
import ctypes
import inspect
import logging
import numbers
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from controller.backends.host import Host
from controller.backends.local import LocalBackend
from controller.backends.protocol import Backend, Placement
from controller.call import scheduler as schedulers
from controller.call.call import Call
from controller.call.plan import meshes_of, plan
from controller.call.result import explained
from controller.call.scheduler import Change, Scheduler
from controller.call.spec import Submitted, spec_of
from controller.call.submit import Hold, noted, raise_unread, result_of, submit, unread
from controller.control import waiting
from controller.control.caller import CALLER
from controller.control.interrupts import uninterrupted
from controller.control.order import LAST, just_before
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import CallSpec, Options
from controller.scheduling.records import CallState, GroupSpec, Stage
from controller.transport import sums
from controller.worker import methods_of
from dataproto import DataProtoError

_log = logging.getLogger("controller")

START_TIMEOUT = CLOSE_TIMEOUT = 600.0
OPTIONS_MARK = "_dataproto_options"  # the attribute that `register` gives a method
_SET_BY_THE_GROUP = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "DATAPROTO_GROUP_ID", "DATAPROTO_REPLICA"),
}


class Role(NamedTuple):
    """A worker to build in each process of a group."""

    cls: type
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Member(NamedTuple):
    """A method of a role, as the driver knows it."""

    function: Any
    is_async: bool
    signature: inspect.Signature | None  # None lets any arguments through.
    accepted: set[Any]  # the shapes of the arguments that have been found to fit it


class Runtime:
    """Its methods are for a user's threads."""

    def __init__(
        self,
        roles: Mapping[str, Role],
        placement: Placement,
        backend: str,
        timeout: float | None,
        start_timeout: float,
        env: Mapping[str, str] | None = None,
        replicas: int | None = None,
    ) -> None:
        if backend not in ("ray", "local"):
            raise DataProtoError(f"backend must be 'ray' or 'local', not {backend!r}.")
        for name, seconds in (("timeout", timeout), ("start_timeout", start_timeout)):
            if seconds is not None and not amount(name, seconds):
                raise DataProtoError(f"{name} must be more than 0 seconds.")
        if taken := sorted(_SET_BY_THE_GROUP.intersection(env or ())):
            raise DataProtoError(f"Leave {taken} out of worker_env: the group sets them itself.")
        self.roles, self._members = roles, dict[tuple[str | None, str], Member]()
        classes = {name: role.cls for name, role in roles.items()}
        workers: Backend = LocalBackend(classes, placement.size)
        if backend == "ray":
            from controller.backends.ray.backend import RayBackend  # Only now is Ray imported.

            workers = RayBackend(classes, placement, env or {}, start_timeout)
        self.specs = [
            self.spec(role, name, options)
            for role, cls in classes.items()
            for name, options in registered(cls).items()
        ]
        rules = [each.rules for each in self.specs if each.rules.mesh is None]
        group = GroupSpec(
            " and ".join(cls.__name__ for cls in classes.values()),
            placement.size,
            replicas,
            timeout,
            start_timeout,
            has_processes=backend == "ray",
            wants_replacement=any(each.retries or each.has_fallback for each in rules),
            takes_bundles=workers.takes_bundles,
        )
        self.scheduler = Scheduler(group, workers)
        self._summed_keys: set[Any] = set()
        self._change: Change | None = None  # the last, which the next one waits for
        self._changing = threading.Lock()
        for spec in self.specs:
            self.expect(spec)
        # A group that is dropped without close() must not keep its reservation.
        weakref.finalize(self, _close, self.scheduler, CLOSE_TIMEOUT, False).atexit = False
        try:
            self.restart()
        except BaseException:
            _wait_for(_close(self.scheduler, 0, is_abrupt=True))
            raise

    def member(self, role: str | None, name: str) -> Member:
        if (known := self._members.get((role, name))) is None:
            cls = self.roles[role or ""].cls
            static = inspect.getattr_static(cls, name)
            is_async = inspect.iscoroutinefunction(getattr(static, "__func__", static))
            known = Member(getattr(cls, name), is_async, _signature(static), set())
            self._members[role, name] = known
        return known

    def spec(self, role: str | None, name: str, options: Options) -> CallSpec:
        return spec_of(role, name, options, self.member(role, name).is_async)

    def expect(self, spec: CallSpec) -> None:
        """Such calls may follow, so have the columns that they plan by summed."""
        if self.scheduler.group.replicas and spec.mode.mesh is not None:
            raise DataProtoError(
                f"{spec.method} is dispatched over the mesh {spec.mode.mesh!r}, but a group with "
                "replicas gives a shard or a piece to all ranks of one replica. Drop the mesh."
            )
        if not self._summed_keys.issuperset(keys := spec.options.summed_keys()):
            self._summed_keys.update(keys)
            if self.scheduler in schedulers.running:
                sums.want(self.scheduler, self._summed_keys)
                if self.scheduler.closing is not None:  # It may have closed just before that.
                    sums.want(self.scheduler, ())

    def restart(self) -> None:
        waiting.refuse_to_block("restart()")
        scheduler = self.scheduler
        if scheduler.closing is not None:
            _wait_for(scheduler.closing)
        scheduler.backend.prepare()
        _close_at_exit()
        sums.want(scheduler, self._summed_keys)
        scheduler.meshes.clear()
        scheduler.post(scheduler.restart, self._constructor(), change := Change(scheduler, "start"))
        _wait_for(change, raises=True)
        for role in {each.rules.role for each in self.specs if each.mode.mesh is not None}:
            spec = spec_of(role, "__init__", Options(OneToAll()), function=meshes_of)
            scheduler.meshes[role] = result_of(submit(scheduler, spec, {})).fetch()

    def resize(self, replicas: int) -> None:
        scheduler = self.scheduler
        if scheduler.group.replicas is None:
            raise DataProtoError("Only a group that was made with replicas= can be resized.")
        waiting.refuse_to_block("resize()")
        if any(isinstance(each, Hold) and not each.is_done for each in CALLER.get().holds):
            raise DataProtoError(
                "resize() may wait for open sessions, so call it after the session's `with` block."
            )
        with self._changing:
            if self._change is not None:  # Ctrl-C may have cut the wait for it short.
                _wait_for(self._change)
            before, change = scheduler.world_size, Change(scheduler, "be resized")
            try:
                scheduler.world_size = min(before, replicas * scheduler.group.size)
                # The schedule must know of each call that may be planned for a replica that leaves.
                planned = scheduler.submitting.copy()
                while not planned.isdisjoint(scheduler.submitting.copy()):
                    time.sleep(0.001)
                with uninterrupted():
                    self._change = change
                    scheduler.post(scheduler.resize, replicas, change)
            finally:
                if self._change is not change:  # Ctrl-C came first.
                    scheduler.world_size = before
            _wait_for(change, raises=True)

    def close(self, seconds: float = CLOSE_TIMEOUT, leaving: BaseException | None = None) -> None:
        """`leaving` is an exception that is already on its way out."""
        scheduler = self.scheduler
        change = _close(scheduler, seconds, is_abrupt=leaving is not None)
        if waiting.must_not_block():
            return
        try:
            _wait_for(change)
        except BaseException:  # Ctrl-C, or a wait for the caller's own dispatch_fn
            _wait_for(_close(scheduler, 0, is_abrupt=True))
            raise
        try:
            _raise_what_is_left(change)
        except Exception as error:
            if leaving is None:
                raise
            leaving.add_note(f"Closing {scheduler.group.name} then raised: {error}")

    def __reduce__(self) -> NoReturn:
        raise DataProtoError(
            "A group, its methods and its sessions stay on the driver: a worker does not call a "
            "group. Make the calls from an episode, an `async def` that a Stream runs."
        )

    def _constructor(self) -> CallState:
        """The constructors are the first call that every new process repeats."""
        spec = spec_of(None, "__init__", Options(OneToAll(), replay=True), function=Host.build)
        arguments = {name: (role.args, role.kwargs) for name, role in self.roles.items()}
        submitted = Submitted({0: arguments}, (), None, contextvars.Context())
        order = just_before(LAST)
        call = Call(self.scheduler, spec, order, None, None)
        assert call.state is not None
        _, call.state.tasks = plan(spec, order, submitted, self.scheduler, print)
        call.state.stage = Stage.ENDED
        return call.state


def _close(scheduler: Scheduler, seconds: float, is_abrupt: bool) -> Change:
    scheduler.post(scheduler.close, seconds, is_abrupt, change := Change(scheduler, "close"))
    return change


def _wait_for(change: Change, raises: bool = False) -> None:
    backend = change.scheduler.backend
    waiting.Wait([[change]]).block(workers=backend if isinstance(backend, LocalBackend) else None)
    if raises and change.fault is not None:
        raise noted(explained(None, change.fault))


def _raise_what_is_left(closed: Change) -> None:
    schedulers.running.pop(closed.scheduler, None)
    try:
        raise_unread(unread(closed.scheduler))
    finally:
        if closed.fault is not None:
            raise closed.fault.error


def _close_at_exit() -> None:
    """The last function to be registered runs first, and this one has to run before Ray's."""
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def _close_all() -> None:
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for change in [_close(each, CLOSE_TIMEOUT, has_crashed) for each in schedulers.running.copy()]:
        try:
            _wait_for(change)
            _raise_what_is_left(change)
        except BaseException:
            _log.exception("%s was still open at exit, and closing it raised.", change.name)
            # Python ignores what an `atexit` function raises. C's own run when Python has ended.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def registered(cls: type) -> dict[str, Options]:
    marks = {name: getattr(each, OPTIONS_MARK, None) for name, each in methods_of(cls).items()}
    return {name: options for name, options in marks.items() if isinstance(options, Options)}


def amount(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise DataProtoError(f"{name} must be a number, and not negative; it is {value!r}.")
    return float(value)


def _signature(member: Any) -> inspect.Signature | None:
    """What a method takes after `self`, as it is called: a decorator may change that."""
    if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(member.__get__(object(), object), follow_wrapped=False)
    return None
