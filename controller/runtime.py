"""`Runtime`: what it takes to start a group's processes, and the ones that run now."""

import contextlib
import inspect
import logging
import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from controller import waiting
from controller.backends.host import Host, Meshes
from controller.backends.local import LocalBackend
from controller.backends.protocol import Backend, Placement
from controller.call.pending import Call
from controller.call.spec import CallSpec
from controller.call.submit import again, result_of, submit
from controller.diagnosis import watchdog
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import Options
from controller.scheduling.schedule import GroupSpec
from controller.scheduling.scheduler import Scheduler, halt_before_ray_exits
from controller.transport import sums
from controller.worker import methods_of
from dataproto import DataProtoError

_log = logging.getLogger("controller")

START_TIMEOUT, CLOSE_TIMEOUT = 600.0, 30.0
OPTIONS_MARK = "_dataproto_options"  # the attribute that `register` gives a method
_SET_BY_THE_GROUP = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "DATAPROTO_GROUP_ID"),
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
    def __init__(
        self,
        roles: Mapping[str, Role],
        placement: Placement,
        backend: str,
        timeout: float | None,
        start_timeout: float,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if backend not in ("ray", "local"):
            raise DataProtoError(f"backend must be 'ray' or 'local', not {backend!r}.")
        for name, seconds in (("timeout", timeout), ("start_timeout", start_timeout)):
            if seconds is not None and not amount(name, seconds):
                raise DataProtoError(f"{name} must be more than 0 seconds.")
        if taken := sorted(_SET_BY_THE_GROUP.intersection(env or ())):
            raise DataProtoError(f"Leave {taken} out of worker_env: the group sets them itself.")
        self.roles, self.placement, self._env = roles, placement, env or {}
        self.meshes: dict[str, list[Meshes]] = {role: [] for role in roles}
        declared = [o for role in roles.values() for o in registered(role.cls).values()]
        self._summed_keys = {key for options in declared for key in options.summed_keys()}
        queues = [CallSpec.of("", "", options).queue for options in declared]
        self._group = GroupSpec(
            " and ".join(role.cls.__name__ for role in roles.values()),
            placement.size,
            timeout,
            start_timeout,
            waiting.stall_seconds(),
            has_processes=backend == "ray",
            wants_replacement=any(queue and queue.outlives_a_worker for queue in queues),
        )
        self._members: dict[tuple[str | None, str], Member] = {}
        self._replays: list[Call] = []  # what a restart that failed has yet to repeat
        self._start()

    def member(self, role: str | None, name: str) -> Member:
        if (known := self._members.get((role, name))) is None:
            cls = self.roles[role or ""].cls
            static = inspect.getattr_static(cls, name)
            is_async = inspect.iscoroutinefunction(getattr(static, "__func__", static))
            known = Member(getattr(cls, name), is_async, _signature(static), set())
            self._members[role, name] = known
        return known

    def expect(self, options: Options) -> None:
        """Calls with these options may follow, so have the columns that they plan by summed."""
        if not self._summed_keys.issuperset(options.summed_keys()):
            self._summed_keys.update(options.summed_keys())
            if self._finalizer.alive:
                sums.want(self.scheduler, self._summed_keys)

    def restart(self, group: Any) -> None:
        waiting.refuse_to_block("restart()")
        old = self.scheduler
        self._stop("was restarted", CLOSE_TIMEOUT, is_restart=True)
        made = (state.call for state in old.schedule.replacement.replays)
        newer = [call for call in made if call.spec.role is not None and call not in self._replays]
        outdated = {call.spec.key for call in newer}
        self._replays = [call for call in self._replays if call.spec.key not in outdated] + newer
        self._start()
        self._replays = [again(call, self.scheduler, group) for call in self._replays]
        for call in self._replays:
            result_of(call)
        self._replays = []
        self._make_up_for(old.schedule.cut_short, group)

    def close(self, seconds: float = CLOSE_TIMEOUT) -> None:
        self._stop("is closed", seconds)

    def __reduce__(self) -> NoReturn:
        raise DataProtoError(
            "A group, its methods and its sessions stay on the driver: a worker does not call a "
            "group. Make the calls from an episode, an `async def` that a Stream runs."
        )

    def _start(self) -> None:
        backend = self._new_backend()
        watchdog.start()
        self.scheduler = scheduler = Scheduler(self._group, backend)
        # A group that is dropped without close() must not keep its reservation.
        self._finalizer = weakref.finalize(self, self.scheduler.stop, "was dropped", CLOSE_TIMEOUT)
        self._finalizer.atexit = False
        sums.want(self.scheduler, self._summed_keys)
        try:
            classes = {name: role.cls for name, role in self.roles.items()}
            with waiting.Wait(lambda: [scheduler], f"{self._group.name} to start"):
                backend.start(classes, self._group.start_timeout)
            self._build()
        except BaseException:
            self._stop("failed to start", 0)
            raise

    def _new_backend(self) -> Backend:
        if not self._group.has_processes:
            return LocalBackend(self.placement)
        from controller.backends.ray.backend import RayBackend  # Only now is Ray imported.

        backend = RayBackend(self.placement, self._env)
        halt_before_ray_exits()
        return backend

    def _build(self) -> None:
        """The constructors are a call like any other, and the first that a new process replays."""
        spec = CallSpec.of(None, "__init__", Options(OneToAll(), replay=True), function=Host.build)
        arguments = {name: (role.args, role.kwargs) for name, role in self.roles.items()}
        built = result_of(submit(self.scheduler, spec, {0: arguments})).fetch()
        for role, meshes in self.meshes.items():
            meshes[:] = [each[role] for each in built]

    def _make_up_for(self, cut_short: Mapping[Call, bool], group: Any) -> None:
        """Without these calls, the new workers would have an older state than the driver thinks."""
        for call in sorted(cut_short, key=lambda call: call.spec.order):
            if call.spec.role is None:
                continue
            if cut_short[call]:
                again(call, self.scheduler, group)
            else:
                _log.warning(
                    "%s had begun when its group failed, and is not repeated. The new workers "
                    "have the state of its last successful call, so call it again.",
                    call.spec.method,
                )

    def _stop(self, reason: str, seconds: float, is_restart: bool = False) -> None:
        self._finalizer.detach()
        self.scheduler.stop(reason, seconds, is_restart)
        self.scheduler.join()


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
