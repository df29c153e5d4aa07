"""Calls on four workers."""

import functools
from typing import Any

import numpy as np
import ray

from benchmarks.measuring import columns, race, show, target
from benchmarks.ours import Ours
from benchmarks.peers import BareRay, Verl
from controller.ray_backend.start import quietly

MAPPED_BYTES = 3 << 30


def map_the_store(workers: list[Any]) -> None:
    """Put every contender's processes where a long run would: past their first use of the store.

    A process pays a page fault for its first write to each page. Ray frees objects only once a
    second, so calls this quick roam over gigabytes, and would go on meeting new pages for minutes.
    """
    size = min(MAPPED_BYTES, int(ray.cluster_resources()["object_store_memory"]) // 2)
    pages = ray.put(np.zeros(size, np.uint8))
    ray.get([w.__ray_call__.remote(lambda _, array: array[::4096].sum(), pages) for w in workers])


def run(cold: bool) -> dict[str, dict[str, float]]:
    with quietly():  # verl reserves a CPU for each of its workers.
        ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    ours = Ours()
    contenders: dict[str, Any] = {
        "verl": Verl("torch"),
        "verl, numpy": Verl("numpy"),
        "bare Ray": BareRay(),
        "dataproto": ours,
    }
    floor, results = BareRay(copy=False), {}
    if not cold:
        map_the_store([worker for c in (*contenders.values(), floor) for worker in c.workers])

    def measure(job: str, method: str, data: Any, rounds: int) -> tuple[float, float, float]:
        """How many times as fast as each verl we are, and our time over bare Ray's."""
        calls = {
            n: functools.partial(getattr(c, method), c.wrap(data)) for n, c in contenders.items()
        }
        expected = calls["bare Ray"]()
        for name, call in calls.items():
            found = call()
            if set(found.keys()) != set(expected) or not all(
                np.array_equal(found[k], v) for k, v in expected.items()
            ):
                raise AssertionError(f"{name} returns other data than bare Ray in {job}")
        times = results[job] = race(calls, rounds)
        show(job, times)
        verl, verl_numpy, bare, own, *_ = times.values()
        return verl / own, verl_numpy / own, own / bare

    small, large = columns(16, 256), columns(1024, 4096)
    verl, best, bare = measure("small echo", "echo", small, 300)
    target("small echo, speed over verl's best", min(verl, best), least=1)
    target("small echo, time over bare Ray's", bare, most=1.4)
    verl, best, bare = measure("large echo", "echo", large, 15)
    target("large echo, speed over verl", verl, least=7)
    target("large echo, speed over verl with numpy", best, least=2)
    target("large echo, time over bare Ray's", bare, most=1.33)
    verl, best, _ = measure("large, method reads one column", "one_column", large, 15)
    target("one column, speed over verl's best", min(verl, best), least=2.5)
    contenders["bare Ray, no copy"] = floor
    verl, best, _ = measure("a PPO step's traffic", "ppo_step", {"prompts": large["responses"]}, 15)
    target("PPO step, speed over verl", verl, least=20)
    target("PPO step, speed over verl with numpy", best, least=4)

    data = ours.wrap(small)
    with_keys = {
        "none": lambda: ours.group.echo(data),
        "50 a rank": lambda: ours.group.echo_with_metrics(data),
    }
    show("small echo by metric keys", times := race(with_keys, 500))
    target("time with 50 keys over time with none", times["50 a rank"] / times["none"], most=1.15)
    for contender in contenders.values():
        contender.close()
    ray.shutdown()
    return results
