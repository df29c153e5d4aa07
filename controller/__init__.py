"""One driver, many workers: declare how a method is dispatched, then call it on a group.

The names here are the public interface; the modules behind them are private.
"""

from controller.dispatch import Dispatch, Execute, register
from controller.errors import ResourceError, WorkerDiedError, WorkerError, WorkerTimeoutError
from controller.future import DataProtoFuture
from controller.group import WorkerGroup
from controller.verl_names import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
    make_nd_compute_dataproto_dispatch_fn,
    register_dispatch_mode,
)
from controller.worker import Worker

__all__ = [
    "DataProtoFuture",
    "Dispatch",
    "Execute",
    "RayClassWithInitArgs",
    "RayResourcePool",
    "RayWorkerGroup",
    "ResourceError",
    "Worker",
    "WorkerDiedError",
    "WorkerError",
    "WorkerGroup",
    "WorkerTimeoutError",
    "create_colocated_worker_cls",
    "make_nd_compute_dataproto_dispatch_fn",
    "register",
    "register_dispatch_mode",
]
