"""`WorkerGroup`: workers that are called as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, cast

from controller.backends.protocol import Placement
from controller.call.runtime import CLOSE_TIMEOUT, START_TIMEOUT, Role, Runtime, amount, registered
from controller.diagnosis import watchdog
from controller.method import Method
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

    Workers that reserve nothing are spread evenly over the nodes that have CPUs. A node's ranks are
    consecutive, and nodes are ordered by address, so the same nodes get the same ranks again.

    If the driver and the group span several nodes, each gets a helper process that reserves no CPU.
    It cuts stored results where they lie, so that a reader elsewhere receives only its own part. It
    ends with the node's last group, or once the `Weights` that it served are dropped. Reading part
    of a closed group's result starts it again, until another group closes.

    Args:
        cls: A subclass of `Worker`.
        size: The number of workers. With `replicas`, that of each replica.
        replicas: How many independent copies of a group of `size` to start, such as of a
            tensor-parallel engine. Each has its own ranks and `MASTER_PORT`, and lies on one node
            if it fits. A piece, a session or a shard goes to all ranks of one replica, and the
            result of its rank 0 counts. A replica fails alone, and is replaced as a whole.
        args: Positional arguments for each worker's constructor.
        kwargs: Keyword arguments for it.
        backend: "ray" uses the running Ray, or `RAY_ADDRESS`, or else starts one on loopback. On
            "local" the workers run one after another in the caller's thread.
        cpus: CPUs to reserve for each worker. Ray gives torch as many threads, or one with none.
        gpus: GPUs to reserve for each worker: a whole number, or a fraction of one. A worker sees
            only those, and with 0 it sees none.
        timeout: The seconds that a call may run, not counting its wait behind other calls. A call
            with `overlap` has no limit.
        start_timeout: The seconds to wait for resources, and as many again for the constructors.
    """

    def __init__(
        self,
        cls: type[W],
        size: int,
        *,
        replicas: int | None = None,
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
        replicas = None if replicas is None else whole_number("replicas", replicas, 1)
        cpus, gpus = amount("cpus", cpus or 0), amount("gpus", gpus)
        placement = Placement(size, cpus, gpus, is_replica=replicas is not None)
        watchdog.start()
        runtime = Runtime({"": role}, placement, backend, timeout, start_timeout, None, replicas)
        self._open(runtime, {"": ""})

    @property
    def world_size(self) -> int:
        """The number of workers, of all replicas together."""
        return self._runtime.scheduler.world_size

    @property
    def replicas(self) -> int:
        """The number of replicas. A group that was made without `replicas` is one."""
        return self.world_size // self._runtime.scheduler.group.size

    @property
    def workers(self) -> list[Any]:
        """By rank: Ray's actor handles, or on the local backend the workers themselves."""
        return [*map(self._runtime.scheduler.backend.worker, range(self.world_size))]

    def restart(self) -> None:
        """End the workers, hung or not, and build new ones from the same arguments.

        Unfinished calls fail. Before anything else, the new workers repeat the `replay=True` calls.
        That includes one that the group's failure kept from running. If one had begun, calls that
        need its state raise until it is made again.
        """
        self._runtime.restart()

    def resize(self, replicas: int) -> None:
        """Add or remove replicas while the others go on, and return when there are that many.

        New replicas run their constructors and the `replay=True` calls before they serve. If they
        cannot, this raises and the group is as it was. To shrink, the highest-numbered replicas
        take no new work, finish what they have, and exit. Another thread may call this while a
        stream runs.

        A replica that is leaving still gets `replay=True` calls, but none with `replay="never"`. A
        group cannot grow once such a call has run, or an optimizer has stepped in it. Calling this
        inside a session raises.
        """
        self._runtime.resize(whole_number("replicas", replicas, 1))

    def close(self, timeout: float = CLOSE_TIMEOUT) -> None:
        """Finish the work, end the workers, and free what they reserved.

        Sessions end and pieces are cancelled, but for those of stateful sessions and those whose
        results an ordinary call needs. This waits for the other calls, and for each worker to exit
        as a Python program does. It does not wait for a call with `overlap`, or for one whose
        `get(timeout)` or `await` was given up.

        An exiting worker cancels its asyncio tasks, waits for its threads that are not daemons,
        runs its `atexit` functions and flushes its files. Then its descendants are killed. One
        escapes only if it has lost its parent, left the process group and cleared its environment.
        A local worker's threads and processes are your program's, and go on.

        A group that is open at exit is closed in this way, and a failure there makes the program's
        status nonzero. In a `__del__` that runs on one of the library's threads, this does not
        wait.

        Raises:
            WorkerTimeoutError: It had to kill something after `timeout` seconds.
            WorkerError: A call has failed, and nobody has read its future.
        """
        self._runtime.close(amount("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # `sys.exit(0)` and the end of a generator are no failures, so the work is finished.
        is_clean = isinstance(error, GeneratorExit) or (
            isinstance(error, SystemExit) and not error.code
        )
        self._runtime.close(leaving=None if is_clean else error)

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

    def _open(self, runtime: Runtime, prefixes: Mapping[str, str]) -> None:
        """Offer the methods of the roles in `prefixes`, each under its role's prefix."""
        self._runtime = runtime
        self._methods = {
            prefixes[spec.rules.role or ""] + spec.method: spec
            for spec in runtime.specs
            if spec.rules.role in prefixes
        }


def typed(group: WorkerGroup[W]) -> type[W]:
    """The group itself, typed so that an editor knows its methods and what they return.

    Use it for the registered methods, and the group for `restart`, `close` and the rest.

    ```python
    with WorkerGroup(Scorer, size=4) as group:
        scorer = typed(group)
        out = scorer.score(batch)  # a DataProto; scorer.scroe would be an error
    ```

    A checker accepts a future for any argument, and pyright accepts any attribute of a future.
    Nothing is checked for `DP_COMPUTE`, `ALL_TO_ALL`, a custom pair or `blocking=False`. A checker
    also offers methods that are not registered, and takes `Scorer.score` for the group's method, so
    a subclass should write `super().score(...)`.
    """
    return cast(type[W], group)


def worker_class(cls: Any) -> type:
    """The plain class, also of one that carries `@ray.remote`."""
    plain = getattr(cls, "__ray_actor_class__", cls)
    if not (isinstance(plain, type) and issubclass(plain, Worker)):
        raise DataProtoError(f"A group is made of a subclass of controller.Worker, not of {cls!r}.")
    return plain
