"""Single calls on four workers, and a step of dense tensors alone, beside verl and bare Ray.

The large batch is 1,024 rows and 134 MB, and the small one 16 rows by 256. "verl, numpy" sets
VERL_DATAPROTO_SERIALIZATION_METHOD=numpy. Every contender must return bare Ray's data. They take
turns in random order on one Ray, and each figure is a median. The cold figures come first, on a
new object store; the targets judge the warm ones, taken after its pages are mapped.
"""

import functools
from typing import Any

import numpy as np

from benchmarks.cluster import fresh_ray, warm_the_store
from benchmarks.measuring import columns, race, show, target
from benchmarks.ours import Ours
from benchmarks.peers import BareRay, Verl

COLD_ROUNDS = 5


def measure(contenders: dict[str, Any], method: str, data: Any, rounds: int) -> dict[str, float]:
    calls = {n: functools.partial(getattr(c, method), c.wrap(data)) for n, c in contenders.items()}
    expected = calls["bare Ray"]()
    for name, call in calls.items():
        found = call()
        if set(found.keys()) != set(expected) or not all(
            np.array_equal(found[k], v) for k, v in expected.items()
        ):
            raise AssertionError(f"{name} returns other data than bare Ray in {method}")
    return race(calls, rounds)


def report(
    job: str, times: dict[str, float], cold: dict[str, float] | None = None
) -> tuple[float, float, float]:
    """How many times as fast as each verl we are, and our time over bare Ray's."""
    show(job, times, cold)
    verl, verl_numpy, bare, own, *_ = times.values()
    return verl / own, verl_numpy / own, own / bare


def compare(stay_cold: bool) -> None:
    ours = Ours()
    contenders = {
        "verl": Verl("torch"),
        "verl, numpy": Verl("numpy"),
        "bare Ray": BareRay(),
        "dataproto": ours,
    }
    with_floor = {**contenders, "bare Ray, no copy": BareRay(copy=False)}
    small, large = columns(16, 256), columns(1024, 4096)
    prompts = {"prompts": large["responses"]}
    cold_echo = measure(contenders, "echo", large, COLD_ROUNDS)
    cold_step = measure(with_floor, "ppo_step", prompts, COLD_ROUNDS)
    if not stay_cold:
        warm_the_store(with_floor.values())

    verl, best, bare = report("small echo", measure(contenders, "echo", small, 300))
    target("small echo, speed over verl's best", min(verl, best), least=1)
    target("small echo, time over bare Ray's", bare, most=1.2)
    verl, best, bare = report("large echo", measure(contenders, "echo", large, 15), cold_echo)
    target("large echo, speed over verl", verl, least=7)
    target("large echo, speed over verl with numpy", best, least=2)
    target("large echo, time over bare Ray's", bare, most=1.33)
    times = measure(contenders, "one_column", large, 15)
    verl, best, _ = report("large, method reads one column", times)
    target("one column, speed over verl's best", min(verl, best), least=2.5)
    times = measure(with_floor, "ppo_step", prompts, 15)
    verl, best, _ = report("a PPO step's traffic", times, cold_step)
    print(f"           PPO step, speed over verl: {verl:.2f}")
    target("PPO step, speed over verl with numpy", best, least=4)

    data = ours.wrap(small)
    with_keys = {
        "none": lambda: ours.group.echo(data),
        "50 a rank": lambda: ours.group.echo_with_metrics(data),
    }
    show("small echo by metric keys", times := race(with_keys, 500))
    target("time with 50 keys over time with none", times["50 a rank"] / times["none"], most=1.15)
    for contender in with_floor.values():
        contender.close()


def run(stay_cold: bool = False) -> None:
    with fresh_ray():
        compare(stay_cold)
