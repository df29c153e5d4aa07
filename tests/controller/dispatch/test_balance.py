"""`balance` levels the shards, moves few rows, and never does worse than a fresh deal."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.dispatch import balance
from controller.dispatch.shards import into_shards


def costs_of(kind, rows, seed=0):
    random = np.random.default_rng(seed)
    costs = np.ceil(random.lognormal(6, 1, rows))
    match kind:
        case "sorted":
            costs.sort()
        case "alike in eights":
            costs = np.ceil(costs[::8].repeat(8)[:rows] * random.uniform(0.7, 1.3, rows))
        case "heavy tail":
            costs = np.ceil(100 * (1 + random.pareto(1.2, rows)))
        case "one giant":
            costs[rows // 3] = costs.sum()
    return costs


def planned(costs, ranks, together=False, pad=False):
    groups = np.split(np.arange(len(costs)), range(8, len(costs), 8)) if together else None
    shards = into_shards(len(costs), ranks, pad, costs, groups).shards
    rows = [shard.real_positions() for shard in shards]
    assert sorted(np.concatenate(rows)) == list(range(len(costs)))
    return rows


def heaviest(costs, shards):
    return max(costs[rows].sum() for rows in shards)


def share_moved(shards):
    even = np.array_split(np.arange(sum(map(len, shards))), len(shards))
    return sum(len(np.setdiff1d(*pair)) for pair in zip(shards, even)) / sum(map(len, shards))


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("kind", "most_moved"), [("log-normal", 0.08), ("alike in eights", 0.08), ("sorted", 0.45)]
)
def test_few_rows_move_to_bring_the_heaviest_shard_within_a_percent(
    kind, most_moved, together, pad
):
    costs = costs_of(kind, 64 * 256)
    shards = planned(costs, 64, together, pad)
    assert heaviest(costs, shards) <= 1.01 * costs.sum() / 64
    assert share_moved(shards) <= most_moved
    if pad or not together:  # Otherwise, a shard may gain a group.
        assert {len(rows) for rows in shards} == {256}


def test_shards_that_are_level_enough_are_left_alone():
    shards = planned(np.array([100.0, 101, 99, 100, 102, 99]), 3)
    assert [rows.tolist() for rows in shards] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("kind", ["one giant", "heavy tail"])
def test_a_row_that_outweighs_a_shard_does_not_move_all_the_others(kind, together):
    costs = costs_of(kind, 64 * 256)
    shards = planned(costs, 64, together)
    least = (
        costs.reshape(-1, 8).sum(1).max() if together else costs.max() + np.sort(costs)[:255].sum()
    )
    assert heaviest(costs, shards) == least > 1.01 * costs.sum() / 64
    assert share_moved(shards) <= 0.08


def test_groups_of_unequal_sizes_start_where_their_rows_lie():
    ends = np.random.default_rng(0).integers(1, 16, 2048).cumsum()
    groups = np.split(np.arange(ends[-1]), ends[:-1])
    shards = [shard.rows for shard in into_shards(ends[-1], 64, groups=groups).shards]
    assert max(map(len, shards)) <= 1.01 * ends[-1] / 64
    assert share_moved(shards) <= 0.05


# The heaviest shard of eight, by row and by group, as the first release planned it.
RELEASED = {
    ("log-normal", 20): (1527, 5372),
    ("log-normal", 43): (2999, 5372),
    ("log-normal", 200): (15647, 16278),
    ("sorted", 20): (1527, 4439),
    ("sorted", 43): (2999, 8562),
    ("sorted", 200): (15647, 19855),
    ("alike in eights", 20): (825, 3791),
    ("alike in eights", 43): (2351, 8489),
    ("alike in eights", 200): (17566, 20563),
    ("heavy tail", 20): (1252, 1858),
    ("heavy tail", 43): (4524, 5982),
    ("heavy tail", 200): (90025, 89089),
}


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("kind", "rows"), RELEASED)
def test_few_rows_a_rank_are_as_level_as_in_the_first_release(kind, rows, pad):
    costs = costs_of(kind, rows)
    for together, released in zip((False, True), RELEASED[kind, rows]):
        found = heaviest(costs, planned(costs, 8, together, pad))
        assert found <= max(1.01 * costs.sum() / 8, released)


@given(st.lists(st.integers(-5, 1000), min_size=1, max_size=40), st.integers(1, 7))
def test_any_costs_are_within_a_percent_or_as_level_as_a_fresh_deal(costs, ranks):
    costs = np.array(costs, float)
    shards, mean = planned(costs, ranks), costs.sum() / ranks
    dealt = balance._levelled(costs, balance._dealt_evenly(costs, ranks))
    assert heaviest(costs, shards) <= max(mean + 0.01 * abs(mean), heaviest(costs, dealt))
    assert np.ptp([len(rows) for rows in shards]) <= 1
