"""`WorkerGroup`: workers that are called as one."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from controller.backend import Backend, Placement
from controller.call import Call
from controller.crew import Crew
from controller.dispatch import Options, registered
from controller.future import DataProtoFuture
from controller.local_backend import LocalBackend
from controller.messages import Role
from controller.worker import Worker
from dataproto import DataProtoError
from dataproto.validation import whole_number

START_TIMEOUT = 600.0


class WorkerGroup:
    """`size` instances of a `Worker` class, whose registered methods become the group's.

    `cpus` and `gpus` are reserved for each worker. `timeout` bounds each call, and
    `start_timeout` the wait for resources and constructors, in seconds. On the "ray" backend the
    group uses the running Ray, or `RAY_ADDRESS`, or else starts one on loopback. On "local", the
    workers run one after another in this process.
    """

    def __init__(
        self,
        cls: type,
        size: int,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        backend: str = "ray",
        cpus: float | None = None,
        gpus: float = 0,
        timeout: float | None = None,
        start_timeout: float = START_TIMEOUT,
    ) -> None:
        role = Role(worker_class(cls), tuple(args), dict(kwargs or {}))
        if taken := sorted(registered(role.cls).keys() & set(dir(WorkerGroup))):
            raise DataProtoError(f"Rename the registered methods {taken}: a group has its own.")
        size = whole_number("size", size, 1)
        placement = Placement(size, _amount("cpus", cpus or 0), _amount("gpus", gpus))
        self._open(Session({"": role}, placement, backend, timeout, start_timeout), {"": ""})

    @property
    def world_size(self) -> int:
        return self._session.placement.size

    @property
    def workers(self) -> list[Any]:
        """By rank: Ray's actor handles, or on the local backend the workers themselves."""
        return self._session.crew.backend.workers

    def restart(self) -> None:
        """End the workers, hung or not, and build new ones from the same arguments."""
        self._session.restart()

    def close(self) -> None:
        """End the workers and free what they reserved. Unfinished calls fail."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def __getattr__(self, name: str) -> Method:
        methods = vars(self).get("_methods", {})
        if name not in methods:
            raise AttributeError(
                f"The group has no method {name!r}. Is it decorated with @register(...)? "
                f"The registered ones are {list(methods)}."
            )
        return Method(self, *methods[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._methods]

    def _open(self, session: Session, prefixes: Mapping[str, str]) -> None:
        """Offer the methods of the roles in `prefixes`, each under its role's prefix."""
        self._session = session
        self._methods = {
            prefix + name: (role, name, options)
            for role, prefix in prefixes.items()
            for name, options in registered(session.roles[role].cls).items()
        }


class Method:
    """A registered method, bound to a group."""

    def __init__(self, group: WorkerGroup, role: str, name: str, options: Options) -> None:
        self._group, self._role, self._name, self._options = group, role, name, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        return call.run() if self._options.blocking else call.submit()

    def submit(self, /, *args: Any, **kwargs: Any) -> DataProtoFuture:
        """Make the call without waiting for it, or for the futures among its arguments."""
        return self._call(args, kwargs).submit()

    def _call(self, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> Call:
        arguments = {**dict(enumerate(args)), **kwargs}
        crew = self._group._session.crew
        return Call(self._group, crew, self._role, self._name, self._options, arguments)


class Session:
    """What it takes to start a group's processes, and the ones that run now."""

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
            if seconds is not None and not _amount(name, seconds):
                raise DataProtoError(f"{name} must be more than 0 seconds.")
        self.roles, self.placement, self._backend, self._env = roles, placement, backend, env
        self._timeout, self._start_timeout = timeout, start_timeout
        self._start()

    def restart(self) -> None:
        self._stop("was restarted")
        self._start()

    def close(self) -> None:
        self._stop("is closed")

    def _start(self) -> None:
        backend: Backend
        if self._backend == "local":
            backend = LocalBackend(self.placement)
        else:
            from controller.ray_backend.backend import RayBackend  # Only now is Ray imported.

            backend = RayBackend(self.placement, self._env or {})
        self.crew = Crew(backend, self.placement.size, self._timeout)
        # A group that is dropped without close() must not keep its reservation.
        self._finalizer = weakref.finalize(self, backend.stop, False)
        self._finalizer.atexit = False
        self.crew.start(self.roles, self._start_timeout)

    def _stop(self, reason: str) -> None:
        self._finalizer.detach()
        self.crew.stop(reason)


def worker_class(cls: Any) -> type:
    """The plain class, also of one that carries `@ray.remote`."""
    plain = getattr(cls, "__ray_actor_class__", cls)
    if not (isinstance(plain, type) and issubclass(plain, Worker)):
        raise DataProtoError(f"A group is made of a subclass of controller.Worker, not of {cls!r}.")
    return plain


def _amount(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise DataProtoError(f"{name} must be a number, and not negative; it is {value!r}.")
    return float(value)
