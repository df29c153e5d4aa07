"""The schedule's decisions, with no worker, thread or clock."""

from collections import Counter

import pytest

from controller import WorkerTimeoutError
from controller.scheduling.records import GroupSpec, Rules
from controller.scheduling.schedule import Schedule
from tests.controller.scheduling import made_up
from tests.controller.scheduling.made_up import RAISED, MadeUpCall
from tests.controller.scheduling.simulation import World


def test_thousands_of_schedules_keep_the_rules(caplog):
    caplog.set_level("ERROR", "controller")
    seen = Counter()
    for seed in range(1500):
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"in World({seed})")
            raise
        seen += world.seen
    assert len(seen) == 26 and min(seen.values()) > 30, f"too little happened: {seen}"


class Script:
    """Workers whose every answer the test gives. They start at once."""

    def __init__(self, size=1, **rest):
        self.schedule = Schedule(GroupSpec("script", size, **rest), self)
        self.size, self.calls, self.later = size * (rest.get("replicas") or 1), {}, []
        self.sent, self.numbers = [], {}
        self.report(self.schedule.restart, made_up.constructor(self.size).state, bool)
        self.sent.clear()

    def report(self, event, *args):
        self.later.append((event, *args))
        while self.later:
            event, *args = self.later.pop(0)
            event(*args)
            self.schedule.advance()

    def submit(self, name, pieces=(), **rules):
        tasks = made_up.pieces(pieces) if pieces else made_up.for_all(self.size)
        call = self.calls[name] = MadeUpCall(Rules(name.rstrip("0123456789"), **rules), tasks)
        call.name = name
        self.report(self.schedule.submit, call.state, tasks)

    def answer(self, name, failure=None, rank=0):
        answer = made_up.answer(failure=failure)
        self.report(self.schedule.answered, rank, self.numbers[name, rank], answer)

    def die(self, rank=0):
        self.report(self.schedule.died, [rank], range(1000), "")

    def wait_until(self, time):
        while (deadline := self.schedule.next_deadline()) <= time:
            self.schedule.now = deadline
            self.report(self.schedule.expire)

    def error_of(self, name):
        return (fault := self.calls[name].fault) and fault.error

    def send(self, rank, envelope, task, rules):
        if rules.is_internal:
            self.later.append((self.schedule.answered, rank, envelope.number, made_up.answer()))
            return
        name = self.schedule.attempts[envelope.number].state.recipient.name
        self.sent.append(name)
        self.numbers[name, rank] = envelope.number

    def start(self, ranks, seconds, then):
        self.sent.append("replaced")
        self.later.append((then, None))

    def examine(self, ranks, then):
        self.later.append((then, ""))


GENERATE = {"is_async": True, "slots": 2, "retries": 1, "timeout": 10}


def test_a_piece_that_blocks_the_loop_is_noticed_with_a_plain_load_beside_it():
    script = Script()
    script.submit("generate", [0], **GENERATE)
    script.submit("load", replay=True, priority=1)
    script.wait_until(22)
    assert script.sent == ["generate", "load"]  # It may be `load` that keeps the worker busy.
    script.wait_until(23)
    assert script.sent[2:] == ["replaced", "load"]


@pytest.mark.parametrize("timeout", [None, 100])
def test_a_plain_call_beside_an_async_piece_has_the_groups_timeout(timeout):
    script = Script(timeout=timeout)
    script.submit("generate", [0], **GENERATE)
    script.submit("update")
    script.wait_until(99)
    assert not script.calls["update"].is_done
    script.wait_until(1000)
    assert isinstance(script.error_of("update"), WorkerTimeoutError) == (timeout is not None)


def test_a_piece_that_must_run_alone_is_not_starved_by_later_ones():
    script = Script()
    script.submit("suspects", [0, 1], **GENERATE)
    script.submit("load", is_async=True, replay=True)
    script.submit("later", [0, 1], **GENERATE)
    script.die()
    script.answer("load")
    assert script.sent[script.sent.index("replaced") :] == ["replaced", "load", "suspects"]


def test_a_call_that_failed_is_not_repeated_while_its_other_ranks_finish():
    script = Script(size=2, wants_replacement=True)
    script.submit("load1", replay=True)
    script.answer("load1"), script.answer("load1", rank=1)
    script.submit("generate", [0], **GENERATE)
    script.submit("load2", replay=True, priority=1)
    script.answer("load2", RAISED)
    script.wait_until(1)
    script.die()
    assert script.sent[-2:] == ["replaced", "load1"]


def test_a_call_that_kills_every_new_worker_breaks_the_group():
    script = Script(wants_replacement=True)
    script.submit("load", replay=True)
    for _ in range(3):
        script.die()
    assert script.sent.count("replaced") == 3 and not script.calls["load"].is_done
    script.die()
    assert "restart() the group" in str(script.error_of("load"))


def test_a_replica_is_replaced_thirty_seconds_after_one_of_its_ranks_has_raised():
    script = Script(size=2, replicas=2)
    script.submit("generate", [0], slots=1, retries=1)
    script.answer("generate", RAISED)
    script.wait_until(30)
    assert script.sent == ["generate"] * 4  # The retry has not waited for the stuck rank.
    script.wait_until(31)
    assert script.sent[4:] == ["replaced"]


def test_a_load_that_fails_on_a_replica_and_on_its_successor_has_failed():
    script = Script(size=1, replicas=2)
    script.submit("load", replay=True)
    script.answer("load", RAISED), script.answer("load", rank=1)
    assert script.sent[2:] == ["replaced", "load"] and not script.calls["load"].is_done
    script.answer("load", RAISED)
    assert "load failed on rank 0" in str(script.error_of("load"))
