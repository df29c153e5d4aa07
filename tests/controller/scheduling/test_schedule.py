"""The schedule's decisions, with no worker, thread or clock."""

from collections import Counter

import pytest

from controller import Dispatch, WorkerTimeoutError
from controller.dispatch.mode import each_rank
from controller.scheduling.order import next_order
from controller.scheduling.schedule import GroupSpec, Schedule
from tests.controller.scheduling.made_up import plan_of, spec_of
from tests.controller.scheduling.simulation import DIED, RAISED, World


def test_thousands_of_schedules_keep_the_rules(caplog):
    caplog.set_level("ERROR", "controller")
    seen = Counter()
    for seed in range(2000):
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"in World({seed})")
            raise
        seen += world.seen
    assert len(seen) == 18 and min(seen.values()) > 50, f"too little happened: {seen}"


class Named(str):
    """A call of a `Script`."""

    def accept(self, task, answer, retries):
        pass

    def end(self, fault):
        self.script.ended[self] = fault and fault.error


class Script:
    """Workers whose every answer the test gives."""

    def __init__(self, size=1, timeout=None, **rest):
        self.schedule = Schedule(GroupSpec("script", size, timeout, 600, **rest), self)
        self.size, self.sent, self.addresses, self.ended = size, [], {}, {}

    def submit(self, name, pieces=(), has_batch=False, **rest):
        spec, call = spec_of(name.rstrip("0123456789"), next_order(), **rest), Named(name)
        call.script = self
        self.schedule.submit(call, spec, plan_of(spec, each_rank(self.size), pieces, has_batch))
        self.schedule.advance()

    def answer(self, name, failure=None, task=0):
        self.schedule.answered(self.addresses[name, task], None, failure, False)
        self.schedule.advance()

    def wait_until(self, time):
        while (deadline := self.schedule.next_deadline()) <= time:
            self.schedule.now = deadline
            self.schedule.expire()
            self.schedule.advance()

    def send(self, call, task, address, envelope):
        self.sent.append(call)
        self.addresses[call, task] = address

    def replace(self, rank):
        self.sent.append("replaced")

    def stacks(self, ranks):
        return ""


GENERATE = {"is_async": True, "queue": Dispatch.queue(slots=2, retries=1, timeout=10)}


def test_a_piece_that_blocks_the_loop_is_noticed_with_a_plain_call_behind_it():
    script = Script()
    script.submit("generate", [0], **GENERATE)
    script.submit("load", replay=True)
    script.wait_until(22)
    assert script.sent == ["generate", "load"]  # It may be `load` that keeps the worker busy.
    script.wait_until(23)
    assert script.sent[2:] == ["replaced", "load"]


@pytest.mark.parametrize("timeout", [None, 100])
def test_a_plain_call_beside_an_async_piece_has_the_groups_timeout(timeout):
    script = Script(timeout=timeout)
    script.submit("generate", [0], **GENERATE)
    script.submit("update")
    script.wait_until(110)
    assert script.ended == {}
    script.wait_until(1000)
    assert isinstance(script.ended.get("update"), WorkerTimeoutError) == (timeout is not None)


def test_a_piece_that_must_run_alone_is_not_starved_by_an_async_call():
    script = Script()
    script.submit("suspects", [0, 1], **GENERATE)
    script.submit("load", is_async=True, replay=True)
    script.submit("later", [0, 1], **GENERATE)
    script.answer("load", DIED)
    script.answer("load")
    assert script.sent[script.sent.index("replaced") :] == ["replaced", "load", "suspects"]


def test_replays_and_unfinished_calls_keep_one_order():
    script = Script()
    script.submit("generate", [0], **GENERATE)
    for name in "load1", "load2":
        script.submit(name, is_async=True, replay=True)
    script.answer("load1", DIED)
    script.answer("load1")
    assert script.sent[1:] == ["load1", "replaced", "load1", "load2"]


def test_a_call_that_failed_is_not_replayed_while_its_other_ranks_finish():
    script = Script(size=2, wants_replacement=True)
    script.submit("load1", replay=True)
    script.answer("load1", task=0)
    script.answer("load1", task=1)
    script.submit("load2", replay=True)
    script.submit("tune", replay=True)
    script.answer("load2", RAISED)
    script.answer("tune", DIED)
    assert script.sent[-2:] == ["replaced", "load1"]


def test_a_call_that_kills_every_new_worker_breaks_the_group():
    script = Script(wants_replacement=True)
    script.submit("load", replay=True)
    for _ in range(3):
        script.answer("load", DIED)
    assert script.sent.count("replaced") == 3 and not script.ended
    script.dead_ranks = lambda: [0]
    script.answer("load", DIED)
    assert "restart() the group" in str(script.ended["load"])
