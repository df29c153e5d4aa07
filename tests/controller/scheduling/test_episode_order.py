"""No order of episodes, sessions and loads over several groups deadlocks.

These are real schedules with no thread. An episode is a generator, and a seed picks each event.
"""

import random
from collections import Counter

from controller.control.order import just_before
from controller.scheduling.records import GroupSpec, Rules
from controller.scheduling.schedule import Schedule
from tests.controller.scheduling import made_up
from tests.controller.scheduling.made_up import MadeUpCall, next_place


class Call(MadeUpCall):
    saw = version = None
    inputs = ()

    def start_planning(self):
        self.group.unplanned.append(self)

    def accept(self, task, answer, retries):
        self.saw = answer.body

    def end(self, fault):
        assert fault is None
        super().end(fault)


class Group:
    def __init__(self, rng):
        self.rng, self.size, self.slots = rng, rng.randint(1, 3), rng.randint(1, 2)
        self.schedule = Schedule(GroupSpec("group", self.size), self)
        self.loads, self.versions = 0, [0] * self.size
        self.running, self.unplanned, self.awaiting, self.starting = [], [], [], []
        self.report(self.schedule.restart, made_up.constructor(self.size, Call).state, bool)
        self.report(self.starting.pop(), None)
        while self.running:
            self.report(self.finish, *self.running.pop())

    def report(self, event, *args):
        event(*args)
        self.schedule.advance()

    def submit(self, order, is_queue, session=None, priority=0, is_load=False, inputs=()):
        self.loads += is_load
        name = "piece" if is_queue else "load" if is_load else "ordinary"
        rules = Rules(name, None, True, is_load, priority=priority, slots=self.slots * is_queue)
        tasks = (
            made_up.pieces([0]) if is_queue else made_up.for_all(self.size, has_batch=not is_load)
        )
        call = Call(rules, tasks, order, session)
        call.group, call.version, call.inputs = self, self.loads if is_load else None, inputs
        self.awaiting += [call] * bool(inputs)
        self.report(self.schedule.submit, call.state, None if inputs else tasks)
        return call

    def start(self, ranks, seconds, then):
        self.starting.append(then)

    def send(self, rank, envelope, message, rules):
        call = self.schedule.attempts[envelope.number].state.recipient
        self.running.append((call, rank, envelope.number, self.versions[rank]))

    def things_due(self):
        ready = [call for call in self.awaiting if all(each.is_done for each in call.inputs)]
        schedule = self.schedule
        yield from ((self.awaiting, call, schedule.inputs_ready, call.state) for call in ready)
        yield from ((self.unplanned, c, schedule.planned, c.state, c.tasks) for c in self.unplanned)
        yield from ((self.running, each, self.finish, *each) for each in self.running)

    def finish(self, call, rank, number, at_start):
        self.versions[rank] = call.version or self.versions[rank]
        self.schedule.answered(rank, number, made_up.answer((at_start, self.versions[rank])))


def episode(rng, groups, place, is_exact, seen):
    """Yields the calls that it awaits. It never awaits what its own sessions hold up."""
    sessions, expected = {}, {}

    def open_one(group):
        spec = sessions[group] = made_up.session_at(just_before(place), rng.random() < 0.5)
        group.report(group.schedule.open_session, spec)

    for group in rng.sample(groups, rng.randint(0, len(groups))):
        open_one(group)
        expected[group] = group.loads
    yield None
    for _ in range(rng.randint(1, 6)):
        group, draw = rng.choice(groups), rng.random()
        if group in sessions and draw < 0.15:
            group.report(group.schedule.close_session, sessions.pop(group))
            expected.pop(group, None)
        elif group in sessions:
            call = group.submit(just_before(sessions[group].order), True, sessions[group])
            yield call
            if is_exact and group in expected:
                assert call.saw == (expected[group],) * 2, "it saw another version"
                seen["exact turn after a load"] += bool(expected[group])
        elif draw < 0.4:
            open_one(group)
            seen["late session"] += 1
        else:
            yield group.submit(just_before(place), draw < 0.8)
            seen["call outside a session"] += 1
    for group, spec in sessions.items():
        group.report(group.schedule.close_session, spec)


def play(seed, seen):
    rng = random.Random(seed)
    groups, is_exact = [Group(rng) for _ in range(rng.randint(1, 3))], rng.random() < 0.6
    waiting, made, to_make = {}, [], rng.randint(5, 25)

    def resume(each):
        del waiting[each]
        for awaited in each:
            waiting[each] = awaited
            break

    while True:
        due = [(group, *thing) for group in groups for thing in group.things_due()]
        ready = [each for each, call in waiting.items() if call is None or call.is_done]
        if to_make and (rng.random() < 0.2 or not (due or ready)):
            to_make, group, draw = to_make - 1, rng.choice(groups), rng.random()
            inputs = rng.sample(made, min(len(made), rng.choice([0, 0, 1])))
            priority = 0 if is_exact else rng.choice([0, 1])
            if draw < 0.5:
                started = episode(rng, groups, next_place(), is_exact, seen)
                waiting[started] = next(started)
            else:
                queue = draw >= 0.85
                made.append(group.submit(next_place(), queue, None, priority, draw < 0.75, inputs))
        elif ready and (not due or rng.random() < 0.5):
            resume(rng.choice(ready))
        elif due:
            group, among, item, *event = rng.choice(due)
            among.remove(item)
            group.report(*event)
        else:
            break
    assert not waiting and all(call.is_done for call in made), "a deadlock"
    assert all(group.versions == [group.loads] * group.size for group in groups)


def test_every_episode_ends_and_sees_the_version_of_its_place(caplog):
    caplog.set_level("ERROR", "controller")
    seen = Counter()
    for seed in range(500):
        try:
            play(seed, seen)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert len(seen) == 3 and min(seen.values()) > 200, seen
