"""The driver's memory and the object store's, as Linux and Ray count them."""

import gc
import time

import ray

from benchmarks.measuring import columns, process_bytes, reset_peak, target
from benchmarks.ours import Ours
from controller.backends.ray.private import object_store_bytes


def store_bytes() -> int:
    gc.collect()
    time.sleep(1)  # Ray frees objects in the background.
    return object_store_bytes()


def run() -> None:
    ours = Ours()
    prompts = ours.wrap({"prompts": columns(1024, 4096)["responses"]})
    future = ours.group.generate.submit(prompts)
    future.get_metrics()
    before = reset_peak()
    size = sum(column.nbytes for column in future.get().batch.values())
    target(
        "peak of collecting, over the result", (process_bytes("VmHWM") - before) / size, most=2.2
    )

    del future
    data, used = ours.wrap(columns(16, 4096)), []
    for calls in (100, 500):
        for _ in range(calls):
            ours.group.echo(ours.group.echo_with_metrics.submit(data))
        used.append((store_bytes(), process_bytes("RssAnon")))
    target("MB that 1,000 calls leave in the store", (used[1][0] - used[0][0]) / 1e6, most=1)
    target("MB that 1,000 calls leave in the driver", (used[1][1] - used[0][1]) / 1e6, most=10)
    ours.close()
    ray.shutdown()
