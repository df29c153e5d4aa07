"""The driver's memory and the object store's, as Linux and Ray count them."""

import gc
import re
import time
from pathlib import Path

import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from benchmarks.measuring import columns, target
from benchmarks.ours import Ours


def driver_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def store_bytes() -> int:
    gc.collect()
    time.sleep(1)  # Ray frees objects in the background.
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


def run() -> None:
    ours = Ours()
    prompts = ours.wrap({"prompts": columns(1024, 4096)["responses"]})
    future = ours.group.generate.submit(prompts)
    future.get_metrics()
    Path("/proc/self/clear_refs").write_text("5")  # Reset the peak.
    before = driver_bytes("VmRSS")
    size = sum(column.nbytes for column in future.get().batch.values())
    target("peak of collecting, over the result", (driver_bytes("VmHWM") - before) / size, most=2.2)

    del future
    data, used = ours.wrap(columns(16, 4096)), []
    for calls in (100, 500):
        for _ in range(calls):
            ours.group.echo(ours.group.echo_with_metrics.submit(data))
        used.append((store_bytes(), driver_bytes("RssAnon")))
    target("MB that 1,000 calls leave in the store", (used[1][0] - used[0][0]) / 1e6, most=1)
    target("MB that 1,000 calls leave in the driver", (used[1][1] - used[0][1]) / 1e6, most=10)
    ours.close()
    ray.shutdown()
