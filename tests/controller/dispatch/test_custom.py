"""A user's own `dispatch_fn` and `collect_fn`."""

import threading

from tests.batches import assert_rows, make
from tests.controller.probe import CUSTOM, echo


def test_a_dispatch_fn_may_call_its_own_group(two):
    assert two.asks_first() == two.asks_first.submit().get() == [10, 11]


def test_a_collect_fn_may_call_its_group_in_a_chain(two):
    asked = two.asks_last.submit(echo, make(range(3)))
    assert_rows(two.rows.submit(echo, asked).get(timeout=20), range(3))


def test_a_collect_fn_may_call_its_group_in_a_cycle_through_another(two, four):
    asked = two.asks_last.submit(echo, make(range(3)))
    back = two.rows.submit(echo, four.rows.submit(echo, asked))
    assert_rows(back.get(timeout=20), range(3))


def test_collect_fn_runs_once_and_never_on_a_schedulers_thread(two):
    threads = []

    def note(function):
        def noted(*args):
            threads.append((function, threading.current_thread().name))
            return CUSTOM[function](*args)

        return noted

    method = two.custom.options(dispatch_mode={name: note(name) for name in CUSTOM})
    future = method.submit(echo, two.rows.submit(echo, make(range(3))))
    for result in two.rows(echo, future), future.get(), future.get(), future[:].get():
        assert_rows(result, range(3))
    assert [function for function, _ in threads] == ["dispatch_fn", "collect_fn"]
    assert "dataproto-scheduler" not in dict(threads).values()
