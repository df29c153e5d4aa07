import numpy as np

from controller.transport.locations import Locations


def test_a_shard_needs_only_the_blocks_that_hold_its_rows():
    whole = Locations(["x"], [(block, 0, 4, ()) for block in "abc"])
    assert whole.take(slice(3, 8, 1)).segments == [("a", 3, 4, ()), ("b", 0, 4, ())]
    assert whole.take(np.array([11, 1, 9])).segments == [
        ("c", 3, 4, ()),
        ("a", 1, 2, ()),
        ("c", 1, 2, ()),
    ]


def test_rows_that_are_put_back_in_order_are_one_run_again():
    order = np.array([2, 0, 3, 1])
    shuffled = Locations(["x"], [("a", 0, 4, ())]).take(order)
    assert shuffled.take(np.argsort(order)).segments == [("a", 0, 4, ())]
