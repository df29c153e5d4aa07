"""verl's spellings, as a thin layer over `WorkerGroup`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from controller.backends.protocol import Placement
from controller.call.runtime import START_TIMEOUT, Role, Runtime
from controller.call.submit import check
from controller.diagnosis import watchdog
from controller.dispatch.custom import Custom
from controller.dispatch.mode import Execute, Options
from controller.dispatch.rows import RowsToBatch
from controller.group import BackendName, WorkerGroup, worker_class
from controller.method import Method
from controller.registration import Dispatch
from dataproto import DataProtoError
from dataproto.transit import whole_number


class RayResourcePool:
    """`process_on_nodes[i]` workers on one node, for each `i`; with `use_gpu`, a GPU each.

    Up to `max_colocate_count` groups can be given the same pool, and then share its GPUs.
    """

    def __init__(
        self,
        process_on_nodes: Sequence[int],
        use_gpu: bool = True,
        name_prefix: str | None = None,
        max_colocate_count: int = 10,
    ) -> None:
        self.store = [whole_number("Each of process_on_nodes", n, 1) for n in process_on_nodes]
        self.world_size = whole_number("The sum of process_on_nodes", sum(self.store), 1)
        self.use_gpu, self.name_prefix = use_gpu, name_prefix
        self.max_colocate_count = whole_number("max_colocate_count", max_colocate_count, 1)
        self._placement = Placement(
            self.world_size, 0, float(use_gpu), self.store, self.max_colocate_count
        )


@dataclass
class ResourcePoolManager:
    """Pools of GPUs by name, and the pool of each role.

    ```python
    manager = ResourcePoolManager({"global": [8, 8]}, {"actor": "global", "critic": "global"})
    manager.create_resource_pool()
    pool = manager.get_resource_pool("actor")
    ```
    """

    resource_pool_spec: Mapping[str, Sequence[int]]
    mapping: Mapping[Any, str]
    max_colocate_count: int = 3
    resource_pool_dict: dict[str, RayResourcePool] = field(default_factory=dict)

    def create_resource_pool(self) -> None:
        """Make the pools. Their GPUs are checked and reserved when the first group is built."""
        self.resource_pool_dict |= {
            name: RayResourcePool(layout, True, name, self.max_colocate_count)
            for name, layout in self.resource_pool_spec.items()
        }

    def get_resource_pool(self, role: Hashable) -> RayResourcePool:
        """The pool that `mapping` gives a role."""
        if self.mapping.get(role) not in self.resource_pool_dict:
            raise DataProtoError(
                f"There is no pool for the role {role!r}. Call create_resource_pool() first, and "
                f"map the role to one of {list(self.resource_pool_spec)}."
            )
        return self.resource_pool_dict[self.mapping[role]]

    def get_n_gpus(self) -> int:
        """The GPUs of all the pools together."""
        return sum(map(sum, self.resource_pool_spec.values()))


class RayClassWithInitArgs:
    """A worker class and the arguments of its constructor."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls, self.args, self.kwargs = cls, args, kwargs

    def _roles(self) -> dict[str, Role]:
        return {"": Role(worker_class(self.cls), self.args, self.kwargs)}


class _Colocated(RayClassWithInitArgs):
    def __init__(self, class_dict: Mapping[str, RayClassWithInitArgs]) -> None:
        super().__init__(None)
        self._class_dict = dict(class_dict)

    def _roles(self) -> dict[str, Role]:
        return {name: each._roles()[""] for name, each in self._class_dict.items()}


def create_colocated_worker_cls(
    class_dict: Mapping[str, RayClassWithInitArgs],
) -> RayClassWithInitArgs:
    """Several roles in each process of one group. `group.spawn(names)` gives a group a role."""
    return _Colocated(class_dict)


class RayWorkerGroup(WorkerGroup[Any]):
    """A `WorkerGroup` on a resource pool. `worker_env` adds variables to each worker's environment.

    `use_gpu=False` reserves no GPUs, whatever the pool says. `name_prefix`, `device_name`,
    `bin_pack` and `ray_wait_register_center_timeout` have no effect; use `start_timeout`.

    `worker_env` may not name a variable that the group sets, such as `WORLD_SIZE`. A `PYTHONPATH`
    there comes before the driver's `sys.path`.
    """

    def __init__(
        self,
        resource_pool: RayResourcePool,
        ray_cls_with_init: RayClassWithInitArgs,
        name_prefix: str | None = None,
        device_name: str = "cuda",
        worker_env: Mapping[str, str] | None = None,
        *,
        bin_pack: bool = True,
        ray_wait_register_center_timeout: float | None = None,
        use_gpu: bool | None = None,
        backend: BackendName = "ray",
        timeout: float | None = None,
        start_timeout: float = START_TIMEOUT,
    ) -> None:
        roles, placement = ray_cls_with_init._roles(), resource_pool._placement
        if use_gpu and not resource_pool.use_gpu:
            raise DataProtoError(
                "use_gpu=True needs a pool that has GPUs. Give it use_gpu=True too."
            )
        if use_gpu is False:
            placement = replace(placement, gpus=0)
        watchdog.start()
        runtime = Runtime(roles, placement, backend, timeout, start_timeout, worker_env)
        self._open(runtime, {name: f"{name}_" if name else "" for name in roles})

    def spawn(self, prefix_set: Iterable[str]) -> dict[str, RayWorkerGroup]:
        """A group for each named role. They share their processes, and close together."""
        groups = {name: object.__new__(RayWorkerGroup) for name in prefix_set}
        for name, group in groups.items():
            if name not in self._runtime.roles:
                raise DataProtoError(f"There is no role {name!r} in {list(self._runtime.roles)}.")
            group._open(self._runtime, {name: ""})
        return groups

    def execute_all_async(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Ray's references to the results of any method. Lists by rank are dealt out."""
        given = [*args, *kwargs.values()]
        if not all(isinstance(each, list) and len(each) == self.world_size for each in given):
            args = tuple([each] * self.world_size for each in args)
            kwargs = {key: [each] * self.world_size for key, each in kwargs.items()}
        return [
            self._direct(rank, method_name)(
                *(each[rank] for each in args), **{key: each[rank] for key, each in kwargs.items()}
            )
            for rank in range(self.world_size)
        ]

    def execute_all_sync(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """The results of any method, registered or not. Lists by rank are dealt out."""
        return self._any_method(method_name, _ALL)(*args, **kwargs)

    def execute_rank_zero_async(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Ray's reference to the result of any method on rank 0."""
        return self._direct(0, method_name)(*args, **kwargs)

    def execute_rank_zero_sync(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """The result of any method on rank 0."""
        return self._any_method(method_name, _RANK_ZERO)(*args, **kwargs)

    def _open(self, runtime: Runtime, prefixes: Mapping[str, str]) -> None:
        super()._open(runtime, prefixes)
        self._prefixes = prefixes
        for name in self._methods.keys() & {"close", "resize", "restart"}:  # verl's have none.
            setattr(self, name, Method(self, self._methods[name]))

    def _find(self, method_name: str) -> tuple[str, str]:
        """The role and the name of a method, registered or not."""
        for role, prefix in self._prefixes.items():
            name = method_name.removeprefix(prefix)
            if method_name.startswith(prefix) and hasattr(self._runtime.roles[role].cls, name):
                return role, name
        for role in self._prefixes:  # verl's spawned groups keep the prefix here.
            name = method_name.removeprefix(f"{role}_")
            if hasattr(self._runtime.roles[role].cls, name):
                return role, name
        raise DataProtoError(f"The workers have no method {method_name!r}.")

    def _any_method(self, method_name: str, options: Options) -> Method[..., Any]:
        return Method(self, self._runtime.spec(*self._find(method_name), options))

    def _direct(self, rank: int, method_name: str) -> Callable[..., Any]:
        role, name = self._find(method_name)
        scheduler = self._runtime.scheduler
        check(scheduler, name)
        return scheduler.backend.direct(rank, role, name)


_ALL = Options(Dispatch.ALL_TO_ALL)
_RANK_ZERO = Options(Dispatch.ALL_TO_ALL, Execute.RANK_ZERO)


def make_nd_compute_dataproto_dispatch_fn(mesh_name: str) -> RowsToBatch:
    """verl's name for `Dispatch.mesh`."""
    return Dispatch.mesh(mesh_name)


def register_dispatch_mode(
    dispatch_mode_name: str, dispatch_fn: Callable[..., Any], collect_fn: Callable[..., Any]
) -> None:
    """Give a custom pair a name, so that it can be used as `Dispatch.NAME`."""
    name = dispatch_mode_name.upper()
    if hasattr(Dispatch, name):
        raise DataProtoError(f"Dispatch.{name} exists already. Choose another name.")
    setattr(Dispatch, name, Custom(name, dispatch_fn, collect_fn))
