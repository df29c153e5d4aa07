"""A Ray for one benchmark, on loopback, with a cold or a warm object store."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray

from controller.backends.ray.start import quietly

MAPPED_BYTES = 3 << 30


@contextmanager
def fresh_ray() -> Iterator[None]:
    with quietly():  # verl and TransferQueue reserve a CPU for each of their processes.
        ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


def warm_the_store(contenders: Iterable[Any]) -> None:
    """Put the contenders' processes where a long run would: past their first use of the store.

    A process pays a page fault for its first write to each page. Ray frees objects only once a
    second, so calls this quick roam over gigabytes, and would go on meeting new pages for minutes.
    """
    workers = [worker for contender in contenders for worker in contender.workers]
    size = min(MAPPED_BYTES, int(ray.cluster_resources()["object_store_memory"]) // 2)
    pages = ray.put(np.zeros(size, np.uint8))
    ray.get([w.__ray_call__.remote(lambda _, array: array[::4096].sum(), pages) for w in workers])
