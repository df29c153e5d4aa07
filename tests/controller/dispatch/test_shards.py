import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.dispatch.shards import into_shards
from dataproto.transit import positions


@given(st.lists(st.integers(0, 50), max_size=30), st.integers(1, 7), st.booleans(), st.booleans())
def test_every_row_is_real_in_exactly_one_shard(costs, shards, pad, balance):
    plan = into_shards(len(costs), shards, pad, np.array(costs, float) if balance else None)
    real = np.concatenate([positions(shard.rows)[: shard.real] for shard in plan.shards])
    assert list(real if plan.order is None else real[plan.order]) == list(range(len(costs)))
    assert np.ptp([shard.real for shard in plan.shards]) <= 1
    assert np.ptp([len(positions(shard.rows)) for shard in plan.shards]) <= (not pad)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_balance_is_within_a_percent_of_the_best_bound(seed, sigma):
    lengths = np.ceil(np.random.default_rng(seed).lognormal(6, sigma, 512))
    # No shard can be under the mean, nor the longest row's under that row and the 63 shortest.
    bound = max(lengths.sum() / 8, lengths.max() + np.sort(lengths)[:63].sum())
    shards = into_shards(512, 8, costs=lengths).shards
    assert max(lengths[shard.rows].sum() for shard in shards) <= 1.01 * bound


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(1, 7), st.booleans(), st.booleans())
def test_a_group_is_never_cut_and_no_shard_idles_while_another_has_two(uids, shards, pad, balance):
    groups = [np.flatnonzero(np.array(uids) == uid) for uid in dict.fromkeys(uids)]
    costs = np.arange(len(uids)) % 3 if balance else None
    plan = into_shards(len(uids), shards, pad, costs, groups)
    rows = [shard.real_positions() for shard in plan.shards]
    held = [{uids[row] for row in each} for each in rows]
    assert sum(map(len, held)) == len(groups)
    assert sum(map(bool, held)) == min(len(groups), shards)
    assert list(np.concatenate(rows)[plan.order]) == list(range(len(uids)))
    assert not pad or len({len(positions(shard.rows)) for shard in plan.shards}) == 1
