"""`Session`: what it takes to start a group's processes, and the ones that run now."""

import contextlib
import inspect
import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from controller.backends.host import Host, Meshes
from controller.backends.local import LocalBackend
from controller.backends.protocol import Backend, Placement
from controller.call import Call, Endpoint, mode_of, result_of, submit
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import Options
from controller.registration import registered
from controller.scheduling.scheduler import Scheduler, halt_before_ray_exits
from controller.transport.blocks import summed_keys
from dataproto import DataProtoError

START_TIMEOUT = 600.0
_SET_BY_THE_GROUP = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "DATAPROTO_GROUP_ID"),
}


class Role(NamedTuple):
    """A worker to build in each process of a group."""

    cls: type
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Session:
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
        self.roles, self.placement, self._backend, self._env = roles, placement, backend, env or {}
        self._timeout, self._start_timeout = timeout, start_timeout
        self._declared = [o for role in roles.values() for o in registered(role.cls).values()]
        summed_keys.update(key for options in self._declared for key in options.summed_keys())
        self._signatures: dict[tuple[str, str], inspect.Signature | None] = {}
        self._replays: list[Call] = []  # what a restart that failed has yet to repeat
        self._start()

    def endpoint(self, group: Any, role: str, name: str, options: Options) -> Endpoint:
        member = inspect.getattr_static(self.roles[role].cls, name)
        if (role, name) not in self._signatures:
            self._signatures[role, name] = _signature(member)
        is_async = inspect.iscoroutinefunction(getattr(member, "__func__", member))
        signature = self._signatures[role, name]
        return Endpoint(
            group, self.scheduler, self._meshes[role], role, name, options, is_async, signature
        )

    def restart(self) -> None:
        self._stop("was restarted")
        made = (state.call for state in self.scheduler.schedule.replacement.replays)
        newer = [call for call in made if call.terms.role is not None and call not in self._replays]
        outdated = {call.terms.key for call in newer}
        self._replays = [call for call in self._replays if call.terms.key not in outdated] + newer
        self._start()
        self._replays = [call.again(self.scheduler) for call in self._replays]
        for call in self._replays:
            result_of(call)
        self._replays = []

    def close(self) -> None:
        self._stop("is closed")

    def _start(self) -> None:
        backend = self._new_backend()
        name = " and ".join(role.cls.__name__ for role in self.roles.values())
        size = self.placement.size
        self.scheduler = Scheduler(name, backend, size, self._timeout, self._start_timeout)
        # A group that is dropped without close() must not keep its reservation.
        self._finalizer = weakref.finalize(self, self.scheduler.stop, "was dropped", False)
        self._finalizer.atexit = False
        try:
            classes = {name: role.cls for name, role in self.roles.items()}
            backend.start(classes, self._start_timeout)
            self._build()
        except BaseException:
            self._stop("failed to start")
            raise

    def _new_backend(self) -> Backend:
        if self._backend == "local":
            return LocalBackend(self.placement)
        from controller.backends.ray.backend import RayBackend  # Only now is Ray imported.

        backend = RayBackend(self.placement, self._env)
        halt_before_ray_exits()
        return backend

    def _build(self) -> None:
        """The constructors are a call like any other, and the first that a new process replays."""
        options = Options(OneToAll(), replay=True)
        endpoint = Endpoint(
            None, self.scheduler, [], None, "__init__", options, function=Host.build
        )
        arguments = {name: (role.args, role.kwargs) for name, role in self.roles.items()}
        built = result_of(submit(endpoint, [arguments], {})).fetch()
        self._meshes: dict[str, list[Meshes]] = {r: [each[r] for each in built] for r in self.roles}
        policies = [mode_of(options).queue_policy() for options in self._declared]
        is_wanted = any(policy and policy.outlives_a_worker for policy in policies)
        self.scheduler.schedule.replacement.is_wanted = is_wanted

    def _stop(self, reason: str) -> None:
        self._finalizer.detach()
        self.scheduler.stop(reason)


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
