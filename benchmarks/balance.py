"""How many rows `balance` moves out of their even shards, and how level it leaves the shards.

Each of 256 ranks has 256 rows. Their costs are log-normal with a sigma of 1: independent, or alike
in each group of eight, as the responses to one prompt are. Each kind is planned by row, and with
`together` for those groups. Rows are counted and nothing is timed. `hosts` counts the bytes.
"""

import numpy as np

from benchmarks.measuring import target
from controller.dispatch.shards import into_shards

RANKS, ROWS_A_RANK, GROUP = 256, 256, 8
CASES = {  # whether a group's costs are alike, and whether it stays together
    "independent costs": (False, False),
    "independent costs, together": (False, True),
    "alike costs": (True, False),
    "alike costs, together": (True, True),
}


def log_normal(rows: int, alike: bool, seed: int = 0) -> np.ndarray:
    """Lengths with a median of 403. With `alike`, a group shares four fifths of their variance."""
    random, shared = np.random.default_rng(seed), 0.8 if alike else 0
    of_groups = random.normal(0, shared**0.5, rows // GROUP).repeat(GROUP)
    return np.ceil(np.exp(6 + of_groups + random.normal(0, (1 - shared) ** 0.5, rows))).astype(int)


def run() -> None:
    rows = np.arange(RANKS * ROWS_A_RANK)
    for case, (alike, together) in CASES.items():
        costs = log_normal(len(rows), alike)
        groups = list(rows.reshape(-1, GROUP)) if together else None
        plan = into_shards(len(rows), RANKS, costs=costs, groups=groups)
        shards = [shard.real_positions() for shard in plan.shards]
        moved = sum((shard // ROWS_A_RANK != rank).sum() for rank, shard in enumerate(shards))
        loads = np.array([costs[shard].sum() for shard in shards])
        print(f"{case}: {moved} of {len(rows)} rows move")
        target(f"{case}, % of rows moved", 100 * moved / len(rows), most=8)
        target(f"{case}, heaviest shard over the mean", loads.max() / loads.mean(), most=1.01)
