"""One driver, many workers: declare how a method is dispatched, then call it on a group.

The names here are the public interface; the modules behind them are private.
"""

from controller.checkpoints import Checkpoints
from controller.dispatch.mode import Execute
from controller.errors import (
    ResourceError,
    ResultError,
    StoreFullError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
)
from controller.future import DataProtoFuture, wait
from controller.group import WorkerGroup, typed
from controller.inspection import status
from controller.method import Method
from controller.registration import Dispatch, register
from controller.sessions import session
from controller.stream import Stream
from controller.tracing import trace
from controller.verl import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    ResourcePoolManager,
    create_colocated_worker_cls,
    make_nd_compute_dataproto_dispatch_fn,
    register_dispatch_mode,
)
from controller.weights import Weights
from controller.worker import Worker

__all__ = [
    "Checkpoints",
    "DataProtoFuture",
    "Dispatch",
    "Execute",
    "Method",
    "RayClassWithInitArgs",
    "RayResourcePool",
    "RayWorkerGroup",
    "ResourceError",
    "ResourcePoolManager",
    "ResultError",
    "StoreFullError",
    "Stream",
    "Weights",
    "Worker",
    "WorkerDiedError",
    "WorkerError",
    "WorkerGroup",
    "WorkerTimeoutError",
    "create_colocated_worker_cls",
    "make_nd_compute_dataproto_dispatch_fn",
    "register",
    "register_dispatch_mode",
    "session",
    "status",
    "trace",
    "typed",
    "wait",
]
