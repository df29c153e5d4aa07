"""No order of episodes, sessions and loads over several groups deadlocks.

These are real schedules with no thread. An episode is a generator, and a seed picks each event.
"""

import random
from collections import Counter

from controller import Dispatch
from controller.call.spec import SessionSpec
from controller.dispatch.mode import each_rank
from controller.scheduling.order import just_before, next_order
from controller.scheduling.schedule import GroupSpec, Schedule
from tests.controller.scheduling.made_up import plan_of, spec_of


class Call:
    def __init__(self, spec, plan, version, inputs):
        self.spec, self.plan, self.version, self.inputs = spec, plan, version, inputs
        self.is_done, self.saw = False, None

    def accept(self, task, answer, retries):
        self.saw = answer

    def end(self, fault):
        assert fault is None
        self.is_done = True


class Group:
    def __init__(self, rng):
        self.rng, self.size = rng, rng.randint(1, 3)
        self.schedule = Schedule(GroupSpec("group", self.size, None, 600), self)
        self.queue = Dispatch.queue(slots=rng.randint(1, 2))
        self.loads, self.versions = 0, [0] * self.size
        self.running, self.unplanned, self.awaiting = [], [], []

    def report(self, event, *args):
        event(*args)
        self.schedule.advance()

    def submit(self, order, queue, session=None, priority=0, is_load=False, inputs=()):
        self.loads += is_load
        name = "piece" if queue else "load" if is_load else "ordinary"
        spec = spec_of(name, order, queue, is_load, priority, is_async=True, session=session)
        plan = plan_of(spec, each_rank(self.size), [0] if queue else (), has_batch=True)
        call = Call(spec, plan, self.loads if is_load else None, inputs)
        self.awaiting += [call] * bool(inputs)
        self.report(self.schedule.submit, call, spec, None if inputs else plan)
        return call

    def plan(self, call):
        self.unplanned.append(call)

    def send(self, call, message, address, envelope):
        self.running.append((call, address, self.versions[address.rank]))

    def things_due(self):
        ready = [call for call in self.awaiting if all(each.is_done for each in call.inputs)]
        yield from ((self.awaiting, call, self.schedule.inputs_ready, call) for call in ready)
        yield from ((self.unplanned, c, self.schedule.planned, c, c.plan) for c in self.unplanned)
        yield from ((self.running, each, self.finish, *each) for each in self.running)

    def finish(self, call, address, at_start):
        rank = address.rank
        self.versions[rank] = call.version or self.versions[rank]
        self.schedule.answered(address, (at_start, self.versions[rank]), None, False)


def episode(rng, groups, place, is_exact, seen):
    """Yields the calls that it awaits. It never awaits what its own sessions hold up."""
    sessions, expected = {}, {}

    def open_one(group):
        spec = sessions[group] = SessionSpec(
            just_before(place), rng.random() < 0.5, each_rank(group.size), ""
        )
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
            call = group.submit(just_before(sessions[group].order), group.queue, sessions[group])
            yield call
            if is_exact and group in expected:
                assert call.saw == (expected[group],) * 2, "it saw another version"
                seen["exact turn after a load"] += bool(expected[group])
        elif draw < 0.4:
            open_one(group)
            seen["late session"] += 1
        else:
            yield group.submit(just_before(place), group.queue if draw < 0.8 else None)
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
                started = episode(rng, groups, next_order(), is_exact, seen)
                waiting[started] = next(started)
            else:
                queue = None if draw < 0.85 else group.queue
                made.append(group.submit(next_order(), queue, None, priority, draw < 0.75, inputs))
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
