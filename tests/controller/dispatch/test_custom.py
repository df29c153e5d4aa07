"""A user's own `dispatch_fn` and `collect_fn`."""

from tests.batches import assert_rows, make
from tests.controller.probe import (
    echo,
)


def test_a_dispatch_fn_may_call_its_own_group(two):
    assert two.asks_first() == two.asks_first.submit().get() == [10, 11]


def test_a_collect_fn_may_call_its_group_in_a_chain(two):
    asked = two.asks_last.submit(echo, make(range(3)))
    assert_rows(two.rows.submit(echo, asked).get(timeout=20), range(3))
