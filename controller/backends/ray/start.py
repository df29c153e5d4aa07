"""Finding a Ray, or starting one that listens on and talks to loopback alone."""

import atexit
import functools
import ipaddress
import logging
import os
import shutil
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray

from controller.backends.ray import private
from controller.control.interrupts import uninterrupted
from controller.errors import ResourceError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform: the node is 127.0.0.1.
}
# Processes that Ray starts ahead of need lack the job's environment, so they would go unused.
_NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
_lock = threading.Lock()


def ensure_ray() -> None:
    with _lock:
        if ray.is_initialized():
            return
        address = os.environ.get("RAY_ADDRESS") or private.address_started_by_hand()
        if address in (None, "local"):
            _start_quietly()
            return
        try:
            _knock(address)
            ray.init(address=address, logging_level=logging.WARNING)
        except (OSError, ValueError) as error:
            raise ResourceError(
                f"Cannot join the Ray cluster at {address}: {error}. Start it, or unset "
                "RAY_ADDRESS to run on this machine."
            ) from error


def _knock(address: str) -> None:
    # Ray itself retries for minutes.
    target = urlsplit(address if "://" in address else f"//{address}")
    if target.hostname and target.port:
        socket.create_connection((target.hostname, target.port), timeout=10).close()


def _start_quietly() -> None:
    home = str(Path.home())
    with (
        uninterrupted(),  # A Ray that is half started leaves processes behind.
        quietly() as token,
        _environment(**_NO_SPARE_WORKERS),
        private.without_uv_hook(),  # On this one machine, workers can use the driver's Python.
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": home, **token}},
        )
    address = ray.util.get_node_ip_address()
    if not ipaddress.ip_address(address).is_loopback:
        ray.shutdown()
        raise ResourceError(
            f"Ray {ray.__version__} started on {address}, where other machines could reach it, "
            "and was stopped. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Python starts, or "
            "call ray.init() yourself."
        )


@contextmanager
def quietly() -> Iterator[dict[str, str]]:
    """A Ray that is started in this block keeps to loopback. Yields where its token is."""
    home = _scratch_home()
    token = _token_setting(home)
    # The packages of `pip install --user` are found through HOME.
    variables = {**_QUIET, **token, "HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    with _environment(**variables), private.loopback_node():
        yield token


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _scratch_home() -> Path:
    """A HOME for Ray's own processes.

    Ray's head asks the cloud metadata addresses which cloud it is on, even with usage stats off,
    unless its HOME has ray_bootstrap_config.yaml; in the user's own HOME, that file would mislead
    other tools.
    """
    home = Path(tempfile.mkdtemp(prefix="dataproto-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def _token_setting(scratch: Path) -> dict[str, str]:
    """Where Ray's processes find its token: in the user's HOME, as always, if that is writable."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    try:
        private.ensure_token()
    except RuntimeError:
        with _environment(HOME=str(scratch)):
            private.ensure_token()
    tokens = (home / ".ray" / "auth_token" for home in (Path.home(), scratch))
    return next(({"RAY_AUTH_TOKEN_PATH": str(path)} for path in tokens if path.exists()), {})
