"""Sessions and priorities."""

import asyncio

import pytest

from controller import Dispatch, WorkerDiedError, WorkerError, WorkerGroup, register, session, wait
from dataproto import DataProtoError, reduce_metrics
from tests.controller.engine import Engine, column, kill, pids, rows
from tests.controller.probe import Probe
from tests.controller.scheduling.held import Held


def rank_of(worker):
    return worker.rank


@pytest.fixture
def local():
    with WorkerGroup(Engine, 2, backend="local") as group:
        yield group


def test_sessions_are_spread_and_their_calls_stay(engines):
    with session(engines) as a, session(engines) as b, session(engines) as c:
        assert len({a.rank, b.rank, c.rank}) == 3
        for one in a, b, c:
            assert column(one.generate(rows(9)), "rank") == [one.rank] * 9
            assert one.run(rank_of) == one.rank


def test_a_session_is_bound_to_a_replica_of_its_methods_mesh():
    class Paired(Probe):
        @register(Dispatch.queue(mesh="pairs"))
        def paired(self):
            return self.rank

    with WorkerGroup(Paired, 4, backend="local") as group, session(group) as a, session(group) as b:
        assert {a.rank, b.rank} == {0, 2}
        assert [one.paired() for one in (a, b, a)] == [a.rank + 1, b.rank + 1, a.rank + 1]


def test_a_later_load_waits_until_the_session_closes(engines):
    with session(engines) as one:
        load = engines.load.submit(1)
        behind = engines.generate.submit(rows(1))
        assert column(one.generate(rows(2)), "version") == [0, 0]
        assert wait([load, behind], timeout=0.05)[0] == []
    assert column(behind, "version") == [1]
    load.get()


def test_on_the_local_backend_what_waited_has_run_when_the_session_closes(local):
    with session(local):
        load = local.load.submit(1)
        assert not load.done()
    assert load.done()


def test_a_wait_that_only_the_own_session_could_end_raises(engines, two):
    async def awaiting(future):
        await future

    with session(engines) as one:
        load = engines.load.submit(1)
        elsewhere = two.all_to_all.submit(load)
        behind_that = two.all_to_all.submit(None)
        waits = [
            lambda: engines.load(2),
            lambda: engines.generate(rows(1)),
            load.get,
            behind_that.get,
            lambda: wait([elsewhere]),
            lambda: next(load.as_completed()),
            lambda: asyncio.run(awaiting(elsewhere)),
            lambda: one.run.submit(rank_of, elsewhere),
        ]
        for each in waits:
            with pytest.raises(DataProtoError, match="for ever.*opened at .*test_sessions.py:"):
                each()
    assert behind_that.get() == [None, None]
    assert engines.everywhere(lambda worker: worker.version) == [1] * 4


def test_a_session_may_take_a_later_future_that_does_not_wait_for_it(engines, two):
    with session(engines) as one:
        engines.load.submit(1)
        assert column(one.generate(two.on_zero.submit(lambda w: rows(1))), "version") == [0]


def test_a_load_with_a_priority_overtakes_the_session(engines):
    with session(engines) as one:
        engines.load.options(priority=1)(1)
        assert column(one.generate(rows(1)), "version") == [1]


def test_a_priority_passes_the_backlog_but_no_ordinary_call(local):
    generate = local.generate.options(slots=1)
    with Held(local) as held:
        old = generate.submit(rows(4))
        local.load.submit(1)
        backlog = generate.submit(rows(20))
        urgent = generate.options(priority=1).submit(rows(2))
        assert column(urgent, "version") == [1, 1] and old.done()
        assert len(backlog._call.finished) + len(held.ranks) <= 4
        local.load.options(priority=1).submit(2)
        assert column(backlog, "version")[4:] == [2] * 16


def test_nothing_overtakes_its_own_input(local):
    with Held(local):
        made = local.generate.options(slots=1).submit(rows(6))
        load = local.load.options(priority=1).submit(made)  # The batch is the new "version".
        assert column(made, "version") == [0] * 6 and load.get() == [None, None]


def test_a_stateful_sessions_calls_are_not_retried(engines):
    with session(engines) as one:
        one.run(setattr, "is_dead", True)
        with pytest.raises(WorkerError, match="EngineDeadError"):
            one.generate(rows(1))
        one.run(setattr, "is_dead", False)


def test_a_session_that_is_not_stateful_moves_when_it_fails_or_is_full(engines):
    with session(engines, stateful=False) as one:
        first = one.rank
        assert [one.run(rank_of) for _ in range(3)] == [first] * 3
        one.run(setattr, "is_dead", True)
        out = one.generate(rows(1))
        assert column(out, "rank") == [one.rank] != [first]
        assert reduce_metrics(out.metrics)["queue/retries"] == 1
    engines.everywhere(setattr, "is_dead", False)
    with session(engines, stateful=False) as one:
        assert len(set(column(one.generate(rows(16), 0.02), "rank"))) > 1


def test_a_lost_worker_fails_only_its_own_stateful_sessions(on_ray, engines):
    engines.load(3)
    before = pids(engines)
    with session(engines) as lost, session(engines) as other:
        lost.run(rank_of), other.run(rank_of)
        kill(before[rank := lost.rank])
        for _ in range(2):
            with pytest.raises(WorkerDiedError, match="state of this session is gone"):
                lost.generate(rows(1))
        assert other.run(rank_of) == other.rank
    assert [n for n, pid in enumerate(pids(engines)) if pid != before[n]] == [rank]
    assert engines.everywhere(lambda worker: worker.version) == [3] * 4


def test_a_closed_session_keeps_its_place_until_its_calls_have_ended(engines):
    with session(engines) as one:
        late = one.generate.options(slots=1).submit(rows(4), 0.02)
    engines.load.submit(1)
    assert column(late, "last") == [0] * 4


def test_a_session_after_a_failed_load_fails_even_once_that_was_raised(engines):
    with pytest.raises(WorkerError, match="cannot load 1"):
        engines.load(1, failing=[0])
    with session(engines) as one, pytest.raises(WorkerError, match="cannot load 1"):
        one.generate(rows(1))


def test_misuse_says_what_to_do(local):
    with pytest.raises(DataProtoError, match="not open"):
        session(local).run(rank_of)
    with session(local) as one:
        kept = one.run
        with pytest.raises(AttributeError, match="only the group's queue methods"):
            one.load(1)
    with pytest.raises(DataProtoError, match="is closed"):
        kept(rank_of)
    with pytest.raises(DataProtoError, match="opened once"), one:
        pass
    with pytest.raises(DataProtoError, match="takes a WorkerGroup"):
        session(local.run)
    with pytest.raises(DataProtoError, match="priority must be a whole number"):
        local.run.options(priority="high")
