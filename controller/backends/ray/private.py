"""Every private name of Ray's that this library uses, and what happens in a Ray without it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def loopback_node() -> Iterator[None]:
    """A node that is started in this block has the address 127.0.0.1.

    Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it is imported, so in this process it is too
    late to set the variable.
    """
    was_cluster = _find("ray_constants", "ENABLE_RAY_CLUSTER")
    if was_cluster is None:
        yield
        return
    constants = vars(importlib.import_module("ray._private.ray_constants"))
    constants["ENABLE_RAY_CLUSTER"] = False
    try:
        yield
    finally:
        constants["ENABLE_RAY_CLUSTER"] = was_cluster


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
