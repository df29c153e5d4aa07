"""The schedules that the benchmarks are held to, against small cases."""

import pytest

from benchmarks import paper


def test_a_list_schedule_gives_each_job_to_the_first_free_worker():
    # One worker takes 4, and the other 1, 1, 1 and then 3.
    assert paper.list_schedule([4, 1, 1, 1, 3], workers=2) == 6


def test_a_synchronous_step_waits_for_its_slowest_unit():
    assert paper.synchronous([1, 5, 2, 2], batch_size=2, learning=1) == 9


@pytest.mark.parametrize(
    ("ahead", "max_staleness", "end"),
    [
        (0, 0, 17),  # 10 + 1, and then three times 1 + 1
        (1, 1, 14),  # The first step waits for the slow unit, and no other step waits.
        (1, 2, 12),  # Two quick units overtake it. The third step must take it, from 10 to 11.
        (1, 3, 11),  # Three overtake it.
    ],
)
def test_a_stream_lets_quick_units_overtake_as_far_as_the_bound_allows(ahead, max_staleness, end):
    shape = {"steps": 4, "batch_size": 1, "slots": 2, "learning": 1}
    seconds = iter([10, 1, 1, 1, 1])
    assert paper.stream(seconds, **shape, ahead=ahead, max_staleness=max_staleness) == end


def test_a_load_waits_for_the_earlier_episodes_unless_it_has_a_priority():
    # The third batch starts at 6 + 1 after the second has ended, or at 3 + 1 beside it.
    lengths = [2, 1, 6, 1, 4, 4, 9, 9]
    assert paper.episodes(lengths, 2, learning=1, loading=1, loads_wait=True) == 7 + 4 + 1
    assert paper.episodes(lengths, 2, learning=1, loading=1, loads_wait=False) == 4 + 4 + 1
