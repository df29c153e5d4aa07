"""`WorkerGroup`: workers that are called as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, cast

from controller.backends.protocol import Placement
from controller.call.spec import CallSpec
from controller.dispatch.mode import Options
from controller.method import Method
from controller.runtime import CLOSE_TIMEOUT, START_TIMEOUT, Role, Runtime, amount, registered
from controller.worker import Worker
from dataproto import DataProtoError
from dataproto.transit import whole_number

W = TypeVar("W", covariant=True)
BackendName = Literal["ray", "local"]


class WorkerGroup(Generic[W]):
    """`size` instances of a `Worker` class, whose registered methods become the group's.

    ```python
    with WorkerGroup(Scorer, size=4, gpus=1) as group:
        out = group.score(batch)
    ```

    Args:
        cls: A subclass of `Worker`.
        size: The number of workers.
        args: Positional arguments for each worker's constructor.
        kwargs: Keyword arguments for it.
        backend: "ray" uses the running Ray, or `RAY_ADDRESS`, or else starts one on loopback. On
            "local" the workers run one after another in the caller's thread.
        cpus: CPUs to reserve for each worker.
        gpus: GPUs to reserve for each worker: a whole number, or a fraction of one.
        timeout: The seconds that a call may run.
        start_timeout: The seconds to wait for resources, and as many again for the constructors.
    """

    def __init__(
        self,
        cls: type[W],
        size: int,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        backend: BackendName = "ray",
        cpus: float | None = None,
        gpus: float = 0,
        timeout: float | None = None,
        start_timeout: float = START_TIMEOUT,
    ) -> None:
        role = Role(worker_class(cls), tuple(args), dict(kwargs or {}))
        if taken := sorted(registered(role.cls).keys() & set(dir(WorkerGroup))):
            raise DataProtoError(f"Rename the registered methods {taken}: a group has its own.")
        size = whole_number("size", size, 1)
        placement = Placement(size, amount("cpus", cpus or 0), amount("gpus", gpus))
        self._open(Runtime({"": role}, placement, backend, timeout, start_timeout), {"": ""})

    @property
    def world_size(self) -> int:
        """The number of workers."""
        return self._runtime.placement.size

    @property
    def workers(self) -> list[Any]:
        """By rank: Ray's actor handles, or on the local backend the workers themselves."""
        return self._runtime.scheduler.backend.workers

    def restart(self) -> None:
        """End the workers, hung or not, and build new ones from the same arguments.

        The last successful call of each method with `replay=True` is then repeated. So is one
        that the group's failure kept from running.
        """
        self._runtime.restart(self)

    def close(self, timeout: float = CLOSE_TIMEOUT) -> None:
        """End the workers and free what they reserved. Unfinished calls fail.

        An idle worker exits as a Python program does, and is killed if that takes more than
        `timeout` seconds. A busy worker is killed at once.
        """
        self._runtime.close(amount("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._runtime.close()

    def __getattr__(self, name: str) -> Method[..., Any]:
        methods = vars(self).get("_methods", {})
        if name not in methods:
            raise AttributeError(
                f"The group has no method {name!r}. Is it decorated with @register(...)? "
                f"The registered ones are {list(methods)}."
            )
        return Method(self, methods[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._methods]

    def _spec(self, role: str, name: str, options: Options) -> CallSpec:
        return CallSpec.of(role, name, options, is_async=self._runtime.member(role, name).is_async)

    def _open(self, runtime: Runtime, prefixes: Mapping[str, str]) -> None:
        """Offer the methods of the roles in `prefixes`, each under its role's prefix."""
        self._runtime = runtime
        self._methods = {
            prefix + name: self._spec(role, name, options)
            for role, prefix in prefixes.items()
            for name, options in registered(runtime.roles[role].cls).items()
        }


def typed(group: WorkerGroup[W]) -> type[W]:
    """The group itself, typed so that an editor knows its methods and what they return.

    Use it for the registered methods, and the group for `restart`, `close` and the rest.

    ```python
    with WorkerGroup(Scorer, size=4) as group:
        scorer = typed(group)
        out = scorer.score(batch)  # a DataProto; scorer.scroe would be an error
    ```
    """
    return cast(type[W], group)


def worker_class(cls: Any) -> type:
    """The plain class, also of one that carries `@ray.remote`."""
    plain = getattr(cls, "__ray_actor_class__", cls)
    if not (isinstance(plain, type) and issubclass(plain, Worker)):
        raise DataProtoError(f"A group is made of a subclass of controller.Worker, not of {cls!r}.")
    return plain
