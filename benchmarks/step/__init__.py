"""The traffic of a realistic training step on four workers, beside TransferQueue and bare Ray.

The step is a generation, three forward calls and two updates, with next to no computation.
Generation takes even shards of 1,024 prompts, since no length is known yet. It returns a text
column and four int64 columns of 134 MB in all. Dense rows are 4,096 wide, under a mask of 256 to
3,840 tokens; jagged rows have 512 to 7,680 tokens, 4,096 on average. The other five calls are
balanced by tokens and read all five columns. Each forward call adds a float32 column, and each
update reads those too and returns a number. No contender passes a row through the driver, or waits
for one call before it makes the next, except to plan the balance. Each contender's module says how
it is set up.

Each contender's updates must report the checksum of all rows as worked out in one process,
and shards within 1% of equal tokens. The contenders take turns in random order on one Ray,
and each figure is a median. The cold figures come from the first steps on a new object store. The
warm ones, which the targets judge, come after its pages are mapped, as they are in a long run.
"""

import functools
from typing import Any

from benchmarks.cluster import fresh_ray, warm_the_store
from benchmarks.measuring import race, show, target
from benchmarks.step import work
from benchmarks.step.bare_ray import BareRay
from benchmarks.step.ours import Ours

COLD_ROUNDS, WARM_ROUNDS = 3, 7
Times = dict[str, dict[str, float]]  # seconds by shape and contender


def check(name: str, contender: Any, shape: work.Shape) -> None:
    expected = work.checksum(work.whole_batch(shape))
    for by_rank in contender.step(shape, work.checksum):
        if sum(by_rank) != expected:
            raise AssertionError(f"The updates of {name} get the wrong {shape} rows")
    for by_rank in contender.step(shape, work.tokens):
        if max(by_rank) > 1.01 * min(by_rank):
            raise AssertionError(f"The {shape} shards of {name} are not balanced: {by_rank}")


def measure(contenders: dict[str, Any], rounds: int) -> Times:
    steps = {
        f"{shape} {name}": functools.partial(contender.step, shape, work.loss)
        for shape in work.SHAPES
        for name, contender in contenders.items()
    }
    times = race(steps, rounds)
    return {shape: {name: times[f"{shape} {name}"] for name in contenders} for shape in work.SHAPES}


def run() -> dict[str, Times]:
    # Workers import this package, and only TransferQueue's should pay for importing it.
    from benchmarks.step.transferqueue import TransferQueue

    with fresh_ray():
        contenders = {"TransferQueue": TransferQueue(), "bare Ray": BareRay(), "dataproto": Ours()}
        cold = measure(contenders, COLD_ROUNDS)
        for name, contender in contenders.items():
            for shape in work.SHAPES:
                check(name, contender, shape)
        warm_the_store(contenders.values())
        warm = measure(contenders, WARM_ROUNDS)
        for contender in contenders.values():
            contender.close()
    for shape in work.SHAPES:
        show(f"{shape} step", warm[shape], cold[shape])
        queue, bare, own = warm[shape].values()
        target(f"{shape} step, speed over TransferQueue", queue / own, least=6)
        target(f"{shape} step, time over bare Ray's", own / bare, most=1)
    return {"warm": warm, "cold": cold}
