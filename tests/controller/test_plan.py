import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.plan import Mesh, locate, positions, split


@given(st.lists(st.integers(0, 50), max_size=30), st.integers(1, 7), st.booleans(), st.booleans())
def test_every_row_is_real_in_exactly_one_shard(costs, shards, pad, balance):
    plan = split(len(costs), Mesh.flat(shards), pad, np.array(costs, float) if balance else None)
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
    shards = split(512, Mesh.flat(8), costs=lengths).shards
    assert max(lengths[shard.rows].sum() for shard in shards) <= 1.01 * bound


def test_a_shard_needs_only_the_pieces_that_hold_its_rows():
    bounds = np.array([0, 4, 4, 8, 12])
    assert locate(slice(3, 8, 1), bounds, None) == ({0: slice(3, 4, 1), 2: slice(0, 4, 1)}, None)
    found, order = locate(np.array([11, 1, 9]), bounds, None)
    assert {piece: list(positions(rows)) for piece, rows in found.items()} == {0: [1], 3: [1, 3]}
    assert list(order) == [2, 0, 1]
