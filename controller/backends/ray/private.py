"""Every private name of Ray's that this library uses, and what happens in a Ray without it."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray


def _find(module: str, name: str) -> Any:
    """`ray._private.<module>.<name>`, or None in a Ray that lacks it."""
    try:
        return getattr(importlib.import_module(f"ray._private.{module}"), name, None)
    except ImportError:
        return None


_worker = _find("worker", "global_worker")


def ray_session() -> object:
    """What tells this Ray from an earlier one, or None if there is none.

    A driver's own id is not enough: the first driver of every new Ray has the same one.
    """
    # Every call asks this, and the public way takes many times as long.
    if hasattr(_worker, "connected"):
        if _worker.connected:
            return _worker.current_node_id, _worker.worker_id
        return "client" if ray.is_initialized() else None
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


def address_started_by_hand() -> str | None:
    """The address that `ray start` left on this machine, if that Ray is known to run still."""
    left = _find("services", "find_bootstrap_address")
    running = _find("services", "find_gcs_addresses")
    address = left(None) if left and running else None
    return address if address and address in running() else None


def loopback_node() -> AbstractContextManager[None]:
    """A node that is started in this block has the address 127.0.0.1."""
    return _switched_off("ENABLE_RAY_CLUSTER")


def without_uv_hook() -> AbstractContextManager[None]:
    """Under `uv run`, a Ray that this block starts runs no worker in a copy of the folder."""
    return _switched_off("RAY_ENABLE_UV_RUN_RUNTIME_ENV")


@contextmanager
def _switched_off(constant: str) -> Iterator[None]:
    """Ray reads its variables when it is imported, so in this process it is too late to set one."""
    before = _find("ray_constants", constant)
    if before is None:
        yield
        return
    constants = vars(importlib.import_module("ray._private.ray_constants"))
    constants[constant] = False
    try:
        yield
    finally:
        constants[constant] = before


def session_folder() -> str | None:
    """Where this node's Ray keeps its logs and sockets, if that is known."""
    find = getattr(getattr(_worker, "node", None), "get_session_dir_path", None)
    return find() if find else None


def label_printed_lines(label: str) -> None:
    """Ray puts `label` before this actor's lines. Its public way, `__repr__`, is read too early."""
    if prefix := _find("ray_constants", "LOG_PREFIX_ACTOR_NAME"):
        for stream in (sys.stdout, sys.stderr):
            print(f"{prefix}{label}", file=stream, flush=True)


def in_side_thread(method: Any) -> Any:
    """An actor's method, run beside the one in its main thread, as Ray's own collectives are.

    A declared concurrency group would take the actor's other methods off the main thread.
    """
    return method.options(concurrency_group="_ray_system")


def when_completed(ref: Any, callback: Callable[[Any], object]) -> None:
    """Ray's thread gives `callback` the value, or the error. A future for each would cost more."""
    if hasattr(ref, "_on_completed"):
        # Ray aborts the process if the reference is freed while it fetches the value.
        ref._on_completed(lambda outcome, kept=ref: callback(outcome))
    else:
        ref.future().add_done_callback(lambda done: callback(done.exception() or done.result()))


def ensure_token() -> None:
    """Write a token under HOME if Ray needs one. Before 2.52, Ray has no tokens."""
    if ensure := _find("authentication.authentication_token_setup", "ensure_token_if_auth_enabled"):
        ensure()


def autoscaler_limits() -> dict[str, float]:
    """The most of each resource that the cluster may grow to. Empty if that is not known."""
    limits = getattr(_find("state", "state"), "get_max_resources_from_cluster_config", None)
    return (limits() if limits else None) or {}


def object_store_bytes() -> int:
    """How much of the cluster's object store is in use. Only measurements need this."""
    connect = _find("internal_api", "get_state_from_address")
    ask = _find("internal_api", "get_memory_info_reply")
    if not (connect and ask):
        raise RuntimeError(f"Ray {ray.__version__} does not tell how full its object store is.")
    return ask(connect(ray.get_runtime_context().gcs_address)).store_stats.object_store_bytes_used
