"""A worker's rank, environment variables and import path. Plain data, but for reading `os`."""

import ipaddress
import os
import sys
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Location(NamedTuple):
    """Where Ray has put a process."""

    node: str
    address: str
    gpus: list[Any]


class DriverPaths(NamedTuple):
    """What a worker needs to import what its driver does."""

    node: str
    prefix: str
    sys_path: list[str]
    inherited: list[str]  # entries of PYTHONPATH that are the driver's, and not the worker's own

    @classmethod
    def here(cls, node: str, worker_env: Mapping[str, str]) -> "DriverPaths":
        inherited = [] if "PYTHONPATH" in worker_env else _python_path()
        return cls(node, sys.prefix, [*map(os.path.abspath, sys.path)], inherited)

    def for_worker(self, node: str) -> list[str]:
        """The worker's own environment comes first, and the driver's only fills its gaps."""
        own = [entry for entry in _python_path() if entry not in self.inherited]
        if (node, sys.prefix) != (self.node, self.prefix):
            return list(dict.fromkeys([*own, *sys.path, *self.sys_path]))
        # Ray puts the driver's working directory first, where a user's workers.py would hide the
        # package of that name.
        return list(dict.fromkeys([*own, *self.sys_path, *sys.path]))


def rank_order(found: Sequence[Location]) -> list[int]:
    """Which process gets each rank. Addresses outlast a restart of Ray, and node ids do not."""

    def key(index: int) -> tuple[Any, ...]:
        node, address, gpus = found[index]
        return _sortable(address), node, [str(gpu).zfill(8) for gpu in gpus]

    return sorted(range(len(found)), key=key)


def environments(found: Sequence[Location], port: int, replica: int = 0) -> list[dict[str, str]]:
    """The variables of each rank. `found` is in rank order."""
    on_node, seen, variables = Counter(each.node for each in found), Counter[str](), []
    group_id = uuid.uuid4().hex
    for rank, location in enumerate(found):
        values = {
            "RANK": rank,
            "WORLD_SIZE": len(found),
            "LOCAL_RANK": seen[location.node],
            "LOCAL_WORLD_SIZE": on_node[location.node],
            "RAY_LOCAL_WORLD_SIZE": on_node[location.node],
            "MASTER_ADDR": found[0].address,
            "MASTER_PORT": port,
            "DATAPROTO_GROUP_ID": group_id,
            "DATAPROTO_REPLICA": replica,
        }
        variables.append({name: str(value) for name, value in values.items()})
        seen[location.node] += 1
    return variables


def device_index(gpus: Sequence[Any], variables: Mapping[str, str], is_rocm: bool) -> int:
    """The index that torch has for the first of `gpus`, the ids that Ray has reserved.

    Ray hides the other GPUs, so it is 0; under one of its NOSET flags it leaves them visible.
    """
    names = ["HIP_VISIBLE_DEVICES"] * is_rocm + ["CUDA_VISIBLE_DEVICES"]
    listed = next((variables[name] for name in names if variables.get(name)), None)
    if listed is None:
        return min(map(int, gpus))
    visible = [each.strip() for each in listed.split(",")]
    return next((index for index, gpu in enumerate(visible) if gpu in map(str, gpus)), 0)


def without_gpus(variables: Mapping[str, str]) -> dict[str, str]:
    """For a worker that has reserved none. Newer versions of Ray would leave them all visible."""
    hides = not any(name.startswith("RAY_EXPERIMENTAL_NOSET_") for name in variables)
    return dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if hides else (), "")


def enter(variables: Mapping[str, str], gpus: Sequence[Any]) -> None:
    """Make this process the rank that `variables` describe."""
    os.environ.update({**({} if gpus else without_gpus(os.environ)), **variables})
    if gpus:  # torch, transformers and DeepSpeed all take LOCAL_RANK for the device's index.
        is_rocm = torch.version.hip is not None
        os.environ["LOCAL_RANK"] = str(device_index(gpus, os.environ, is_rocm))
    if variables["MASTER_ADDR"] == "127.0.0.1" and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _python_path() -> list[str]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if entry]


def _sortable(address: str) -> bytes:
    try:
        return ipaddress.ip_address(address).packed
    except ValueError:  # a host's name
        return address.encode()
