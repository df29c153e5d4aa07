"""A world for `Schedule` with no thread and no clock, which checks each thing that is done to it.

It keeps books of its own, from what it submits and what it is sent, and the rules of
docs/queues.md are asserted against those. Only `assert_nothing_is_left` looks inside the schedule.
"""

import math
import random
from collections import Counter, defaultdict
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from controller import Dispatch, WorkerDiedError
from controller.call.spec import SessionSpec
from controller.dispatch.mode import each_rank
from controller.scheduling.faults import Fault
from controller.scheduling.order import just_before, next_order
from controller.scheduling.outages import outages_of
from controller.scheduling.records import Replica
from controller.scheduling.schedule import GroupSpec, Schedule
from controller.transport.messages import Cause, Failure
from tests.controller.scheduling.made_up import plan_of, spec_of

RAISED, DIED = Failure(Cause.RAISED, "raised"), Failure(Cause.DIED, "died")
STALL = 300


@dataclass(eq=False)
class Session:
    spec: SessionSpec
    opened: int  # in ticks, which count events
    rank: int
    is_open: bool = True
    process: object = None  # that has begun a piece of it
    has_failed: bool = False


class Call:
    def __init__(self, world, spec, plan, session, is_ready):
        self.world, self.spec, self.plan, self.session = world, spec, plan, session
        self.queue, self.order, self.is_ready = spec.queue, spec.order, is_ready
        self.replicas, self.pieces = plan.split.replicas, plan.split.pieces
        self.ranks = {rank for replica in self.replicas for rank in replica.ranks}
        self.made = session.opened if session else world.ticks
        self.has_ended = self.has_raised = False
        self.fault, self.acknowledged = None, math.inf
        self.given = set()  # the pieces, or an ordinary call's ranks
        self.answered = set()  # the ranks that have run an ordinary call
        self.accepted, self.alone, self.fell_back = {}, set(), set()
        self.charges, self.tries = Counter(), Counter()
        self.failed_on, self.failed_at = defaultdict(set), {}

    def accept(self, task, answer, retries):
        self.world.accept(self, task, answer, retries)

    def end(self, fault):
        self.world.end(self, fault)

    @property
    def is_unsent(self):
        return not self.has_ended and len(self.given) < (len(self.pieces) or 1)

    @property
    def is_cancelled(self):
        return bool(self.fault) and isinstance(self.fault.error, CancelledError)

    @property
    def has_failed(self):
        return self.has_raised or bool(self.fault and not self.is_cancelled)

    @property
    def is_pinned(self):
        return bool(self.session and self.session.spec.is_stateful)

    @property
    def retries(self):
        return 0 if self.is_pinned else self.queue.retries

    @property
    def outlives_a_worker(self):
        queue = self.queue
        return bool(queue and (queue.retries or queue.fallback or self.session) and not queue.mesh)


@dataclass(eq=False)
class Message:
    call: Call
    task: int
    address: tuple
    sent_at: float
    is_repeat: bool
    has_begun: bool
    hangs: bool = False
    is_aborted: bool = False


@dataclass(eq=False)
class Process:
    generation: int = 0
    inbox: list = field(default_factory=list)  # unanswered
    seen: list = field(default_factory=list)  # every ordinary call that it was sent
    to_repeat: list = field(default_factory=list)
    state: dict = field(default_factory=dict)  # each method's last `replay` call that ended well
    is_dead: bool = False
    has_dead_engine: bool = False  # It lives, and fails every piece.
    failures: int = 0  # of pieces, in a row

    @property
    def begun(self):
        plain = (n for n, each in enumerate(self.inbox) if not each.call.spec.is_async)
        return self.inbox[: next(plain, len(self.inbox)) + 1]

    @property
    def pieces(self):
        return [each for each in self.inbox if each.call.queue]

    @property
    def is_new(self):
        return any(each.is_repeat for each in self.inbox)

    @property
    def is_setting_state(self):
        return any(each.call.spec.replay for each in self.inbox)


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.size, self.timeout = rng.choice([1, 2, 3, 4]), rng.choice([None, 50])
        self.has_async, self.is_robust = rng.random() < 0.5, rng.random() < 0.7
        self.has_sessions, self.has_priorities = rng.random() < 0.4, rng.random() < 0.3
        self.in_process_group = rng.random() < 0.05
        self.trouble = rng.choice([0, 0.03, 0.1, 0.3])
        self.slowness = rng.choice([0, 0, 0.1])
        self.schedule = Schedule(GroupSpec("world", self.size, self.timeout, 600, STALL), self)
        self.processes = [Process() for _ in range(self.size)]
        self.has_engines = self.size > 1 and self.trouble < 0.1 and rng.random() < 0.3
        self.processes[0].has_dead_engine = self.has_engines
        self.calls, self.sessions, self.later, self.seen = [], [], [], Counter()
        self.ranks_of, self.tries = {}, {}  # of each attempt: its ranks, and those yet to answer
        self.failing = {}  # the ranks still in each attempt that has failed on another, by number
        self.failed = set()  # the numbers of attempts that have failed
        self.wants_replacement, self.losses, self.ticks = False, Counter(), 0
        self.is_expiring = self.may_break = False
        self.death = None  # the message whose loss is being reported
        spec = spec_of("__init__", next_order(), replay=True, role=None)
        self.submit(spec, plan_of(spec, each_rank(self.size)), None, True)
        while not self.calls[0].has_ended:
            for rank in range(self.size):
                self.answer(rank, self.processes[rank].inbox[0], None)

    # What happens

    def run(self):
        rng = self.random
        for _ in range(rng.randint(5, 70)):
            draw = rng.random()
            if draw < 0.25:
                self.submit_any()
            elif draw < 0.28:
                self.cancel(rng.choice(self.calls), running=rng.random() < 0.5)
            elif draw < 0.282:
                self.report(self.schedule.stop, "is closed")
            elif draw < 0.282 + self.trouble / 4:
                rng.choice(self.processes).is_dead = True
            elif draw > 0.95:
                self.raise_to_someone(rng.choice(self.calls))
            elif draw > 0.88 and self.has_sessions:
                self.open_session() if draw > 0.9 else self.close_a_session()
            else:
                self.step()
        for _ in range(5000):
            if not (self.step() or self.close_a_session()):
                break
        assert all(call.has_ended for call in self.calls), "a call never ended"
        self.assert_every_rank_or_none()
        self.assert_nothing_is_left()

    def step(self):
        """Let one thing happen that is due. If nothing is, time passes until a deadline."""
        rng, choices = self.random, [(self.happen, each) for each in self.later]
        for rank, process in enumerate(self.processes):
            if process.is_dead:
                choices += [(self.notice_death, rank)] * bool(process.inbox)
            elif not any(each.hangs for each in process.inbox):
                choices += [(self.finish, rank, each) for each in process.begun]
        deadline = self.schedule.next_deadline()
        if choices:
            choices += [(self.expire,)] * (deadline <= self.schedule.now)
            action, *args = rng.choice(choices)
            self.schedule.now += 15 if rng.random() < self.slowness else rng.choice([0, 0.001, 0.3])
            action(*args)
        elif deadline < math.inf and not self.may_hang_for_ever():
            self.schedule.now = max(self.schedule.now, deadline)
            self.expire()
        elif hung := [each for p in self.processes for each in p.inbox if each.hangs]:
            assert self.is_over or self.may_hang_for_ever() or self.failing or self.is_untimed()
            hung[0].hangs = False
        else:
            return False
        return True

    def expire(self):
        self.is_expiring = True
        is_overdue = any(self.is_overdue(p) for p in self.processes)
        self.may_break = is_overdue or bool(self.failing and self.timeout)
        self.report(self.schedule.expire)
        self.is_expiring = False

    def is_overdue(self, process):
        for message in process.inbox:
            queue = message.call.queue
            own = 600 if message.is_repeat else queue and queue.timeout
            if self.schedule.now - message.sent_at > (own or self.timeout or math.inf) - 1e-6:
                return True
        return False

    def may_hang_for_ever(self):
        """With no timeout of the group's, a call that blocks the loop may take any time."""
        return self.timeout is None and any(
            process.is_setting_state or not all(each.call.spec.is_async for each in process.inbox)
            for process in self.processes
            if len(process.begun) > 1 and not self.is_replaceable(process)
        )

    def is_untimed(self):
        """Whether no worker that hangs has a piece with a timeout."""
        stuck = [p for p in self.processes if any(each.hangs for each in p.inbox)]
        timed = [each for p in stuck for each in p.pieces if each.call.queue.timeout]
        return self.timeout is None and not timed

    def submit_any(self):
        rng = self.random
        is_async = self.has_async and rng.random() < 0.6
        name, replicas = f"{rng.choice('ab')}{is_async:d}", each_rank(self.size)
        priority = rng.choice([0, 0, 1]) * self.has_priorities
        has_mesh = self.size % 2 == 0 and rng.random() < (0.05 if self.is_robust else 0.4)
        if has_mesh:
            replicas = [Replica((rank, rank + 1), rank + 1) for rank in range(0, self.size, 2)]
        session, pieces = None, ()
        if rng.random() < 0.6:
            queue = Dispatch.queue(
                slots=rng.choice([1, 2, 3]) if is_async else 1,
                retries=rng.randint(self.is_robust, 2),
                timeout=rng.choice([None, 20, 20]),
                fallback=rng.choice([None, lambda piece, error: piece]),
                mesh="pairs" if has_mesh else None,
            )
            count = rng.randint(1, 20 if self.has_engines else 6)
            pieces, order = rng.sample(range(count), count), next_order()
            if session := rng.choice([None, *(each for each in self.sessions if each.is_open)]):
                order = just_before(session.spec.order)
            more = {"is_async": is_async, "session": session and session.spec}
            spec = spec_of(f"queue {name}", order, queue, priority=priority, **more)
        else:
            replay = rng.random() < (0.8 if self.is_robust else 0.3)
            if rng.random() < 0.15:
                name, replicas = f"zero {name}", [Replica((0,), 0)]
            spec = spec_of(
                f"{replay} {name}", next_order(), None, replay, priority, is_async=is_async
            )
        plan = plan_of(spec, replicas, pieces, has_batch=rng.random() < 0.5)
        self.submit(spec, plan, session, rng.random() < 0.7)

    def submit(self, spec, plan, session, is_ready):
        self.ticks += 1
        self.calls.append(call := Call(self, spec, plan, session, is_ready))
        self.calls.sort(key=lambda each: each.order)
        if not is_ready:
            self.later.append((self.schedule.inputs_ready, call))
        wanted_before = self.wants_replacement
        self.wants_replacement |= call.outlives_a_worker
        self.report(self.schedule.submit, call, spec, plan if is_ready else None)
        if call.has_ended and not call.given:  # It was refused.
            self.wants_replacement = wanted_before

    def open_session(self):
        spec = SessionSpec(next_order(), self.random.random() < 0.6, each_rank(self.size), "here")
        self.wants_replacement = True
        others = Counter(self.schedule.rank_of(s.spec) for s in self.sessions if self.counts(s))
        self.report(self.schedule.open_session, spec)
        self.sessions.append(Session(spec, self.ticks, rank := self.schedule.rank_of(spec)))
        if not (self.is_over or any(p.failures >= 3 or p.generation for p in self.processes)):
            assert others[rank] == min(others[each] for each in range(self.size))
        self.seen["session"] += 1

    def counts(self, session):
        return session.is_open and session.process in (None, *self.processes)

    def close_a_session(self):
        if not (still_open := [each for each in self.sessions if each.is_open]):
            return False
        session = self.random.choice(still_open)
        session.is_open = False
        if session.process and not session.has_failed:  # A stateful session is one try.
            session.process.failures = 0
        self.report(self.schedule.close_session, session.spec)
        assert all(call.has_ended for call in self.calls if call.session is session)
        return True

    def happen(self, event):
        self.later.remove(event)
        if event[0] == self.schedule.planned:
            event[1].is_ready = True
        self.report(*event)

    def cancel(self, call, running):
        is_sure = not self.failing  # A piece that failed on one rank may be waiting for a retry.
        expected = call.is_unsent or bool(self.to_retry(call))
        expected |= bool(running and call.queue and not call.has_ended)
        if not call.queue and call.is_unsent and call.is_ready:
            expected = self.schedule.running_ranks(call) == []  # Every rank may be holding it.
        was_cancelled = self.report(self.schedule.cancel, call, running)
        assert was_cancelled == expected or (was_cancelled and not is_sure)
        assert call.is_cancelled or not was_cancelled
        if was_cancelled and running and call.queue and call.spec.is_async:
            assert all(m.is_aborted for p in self.processes for m in p.inbox if m.call is call)
        self.seen["cancel"] += was_cancelled

    def raise_to_someone(self, call):
        for outage in outages_of(call.fault.error) if call.fault and not self.is_over else ():
            self.ticks += 1
            failed = [each for each in self.calls if each.spec.replay and each.has_failed]
            for each in failed:
                if each.fault and outage in outages_of(each.fault.error):
                    each.acknowledged = min(each.acknowledged, self.ticks)
                    self.report(self.schedule.acknowledge, outage)

    def finish(self, rank, message):
        draw, is_timed = self.random.random(), message.call.queue or self.timeout
        if message.is_aborted or (message.call.queue and self.processes[rank].has_dead_engine):
            self.answer(rank, message, RAISED)
        elif draw < self.trouble / 5 and is_timed:
            message.hangs = True
        elif draw < self.trouble * (0.22 if message.is_repeat else 1):
            self.answer(rank, message, RAISED)
        else:
            self.answer(rank, message, None)

    def answer(self, rank, message, failure):
        call, number, process = message.call, message.address.number, self.processes[rank]
        process.inbox.remove(message)
        if call.spec.replay:
            process.state[call.spec.method] = None if failure else call
        if message.is_repeat:
            self.may_break = failure is not None
        elif not call.queue:
            call.answered.add(rank)
            call.has_raised |= failure is not None
        if failure and number not in self.failed and not message.is_repeat:
            self.failed.add(number)
            self.failing[number] = set(self.tries[number])
            if call.queue:
                call.charges[message.task] += 1
                call.alone.discard(message.task)
        if not message.is_repeat:
            self.tries[number].discard(rank)
            self.failing.get(number, set()).discard(rank)
            self.failing = {n: ranks for n, ranks in self.failing.items() if ranks}
            for each in self.ranks_of[number] if not self.tries[number] else ():
                self.losses[each] = 0
        if call.queue and failure and not message.is_aborted:
            process.failures += not (call.is_pinned and call.session.has_failed)
            if call.is_pinned:
                call.session.has_failed = True
            call.failed_on[message.task].add(process)
            call.failed_at[message.task] = self.schedule.now
        elif call.queue and not (call.is_pinned or self.tries[number] or number in self.failed):
            for each in self.ranks_of[number]:
                self.processes[each].failures = 0
        answer = None if failure else (call, message.task, message.address)
        for _ in range(self.random.choice([1, 1, 1, 2])):  # An interrupt can repeat an answer.
            self.report(
                self.schedule.answered, message.address, answer, failure, self.in_process_group
            )

    def notice_death(self, rank):
        process = self.processes[rank]
        is_replaced = self.is_replaceable(process)
        self.may_break = not is_replaced or self.losses[rank] >= 3
        for message in self.random.sample(process.inbox, len(process.inbox)):
            self.death, death = message, DIED._replace(had_begun=message.has_begun)
            self.report(self.schedule.answered, message.address, None, death, False)
        process.inbox, self.death = [], None
        assert self.is_over or (is_replaced and self.processes[rank] is not process)

    def report(self, event, *args):
        was_over = self.is_over
        result = event(*args)
        self.schedule.advance()
        if self.schedule.broken_by and not was_over:
            assert self.may_break, "it broke for no reason"
            self.seen["broken"] += 1
        self.may_break = False
        if self.is_over:
            assert all(call.has_ended for call in self.calls)
        else:
            self.assert_no_failed_replay_is_passed_over()
            self.assert_nothing_idles()
        return result

    # What the schedule does

    def plan(self, call):
        failure = (self.schedule.fail, call, Fault(ValueError("bad input")))
        is_bad = self.random.random() < self.trouble
        self.later.append(failure if is_bad else (self.schedule.planned, call, call.plan))

    def send(self, call, task, address, envelope):
        assert not self.is_over and call.is_ready
        process = self.processes[address.rank]
        assert address.generation == process.generation
        is_repeat = not call.queue and address.rank in call.answered
        if call.queue or call.spec.replay or call.plan.has_batch:
            assert not process.is_setting_state, "a replay call has not ended there"
        if call.queue:
            self.check_piece(call, task, address, process)
        else:
            self.check_ordinary(call, task, address, process, is_repeat)
        collectors = [replica.collector for replica in call.replicas]
        assert envelope.is_collected == (address.rank in collectors and not is_repeat)
        now, has_begun = self.schedule.now, not process.is_dead
        process.inbox.append(Message(call, task, address, now, is_repeat, has_begun))

    def check_piece(self, call, task, address, process):
        assert not call.has_ended and task not in call.accepted and task not in call.fell_back
        assert not process.to_repeat and self.has_room(process, call, task)
        is_first_try = not call.tries[task] or address.number == call.tries.get("first")
        if address.number not in self.tries:
            replica = next(each for each in call.replicas if address.rank in each.ranks)
            self.ranks_of[address.number] = set(replica.ranks)
            self.tries[address.number] = set(replica.ranks)
            assert call.charges[task] <= call.retries
            self.check_choice(call, task, replica)
            call.tries[task] += 1
            self.seen["retry"] += not is_first_try
            if is_first_try:
                assert task == call.pieces[len(call.given)]
                call.given.add(task)
                call.tries["first"] = address.number
        if call.is_pinned and address.rank == call.session.rank:
            assert call.session.process in (None, process), "its state is gone"
            call.session.process = call.session.process or (None if process.is_dead else process)
        if is_first_try:
            self.check_state(call, address.rank, process)

    def check_choice(self, call, task, chosen):
        if call.is_pinned:
            assert call.session.rank in chosen.ranks
        elif call.failed_on[task] and not self.failing and not call.queue.mesh:
            is_early = self.schedule.now < call.failed_at[task] + STALL
            if is_early and (likely := self.likely_to_do(call, task, call.replicas)):
                assert chosen in likely, "a retry did not go elsewhere"
        elif not (call.session or call.failed_on[task]):
            load = lambda replica: len(self.processes[replica.ranks[0]].inbox)  # noqa: E731
            healthy = [each for each in self.free(call, task) if self.is_healthy(each)]
            assert all(load(chosen) <= load(each) for each in healthy), "another has less to do"

    def check_state(self, call, rank, process):
        """The piece sees the state that its place in the order gives it."""
        ordinary = [each for each in self.calls if not each.queue and rank in each.ranks]
        earlier = [each for each in ordinary if each.order < call.order]
        later = [each for each in ordinary[len(earlier) :] if rank in each.given]
        least = min(call.spec.priority, 0) if call.session else call.spec.priority
        assert all(each.spec.priority > least for each in later), "it sees a later call"
        for each in earlier:
            if each.given or not each.has_ended:
                assert each in process.seen or (process.generation and rank in each.answered)
        last = {e.spec.method: e for e in earlier + later if e.spec.replay and not e.is_cancelled}
        for method, expected in last.items():
            assert expected.has_failed or process.state[method] is expected
            self.seen["piece after an async replay"] += expected.spec.is_async

    def check_ordinary(self, call, task, address, process, is_repeat):
        assert address.rank in call.replicas[task].ranks
        assert not process.is_new, "a repeat is still under way"
        assert not process.seen or process.seen[-1].order < call.order
        process.seen.append(call)
        if is_repeat:
            assert call is process.to_repeat.pop(0)
            self.seen["repeat"] += 1
            return
        assert all(call.order < each.order for each in process.to_repeat)
        if not call.given:
            assert not call.has_ended
            assert not any(self.ahead_of(call))
            self.ranks_of[address.number], self.tries[address.number] = call.ranks, set(call.ranks)
            self.seen["overtaking"] += any(e.is_unsent for e in self.calls if e.order < call.order)
        call.given.add(address.rank)

    def abort(self, address):
        [message] = [m for m in self.processes[address.rank].inbox if m.address == address]
        assert message.call.queue and message.call.spec.is_async and message.call.is_cancelled
        message.is_aborted = True
        self.seen["abort"] += 1

    def accept(self, call, task, answer, retries):
        assert not call.has_ended and task not in call.accepted and answer[:2] == (call, task)
        if answer[2] is not None:
            number, rank, generation = answer[2]
            assert generation == self.processes[rank].generation or call.queue
            assert rank in [replica.collector for replica in call.replicas]
            assert not call.queue or not (self.tries[number] or number in self.failed)
        assert call.charges[task] - 1 <= retries < max(call.tries[task], 1)
        call.accepted[task] = answer

    def fall_back(self, call, piece, message, fault):
        task = fault.piece
        assert not call.has_ended and call.queue.fallback and task not in call.fell_back
        assert call.charges[task] == call.retries + 1 and message == task
        call.fell_back.add(task)
        self.later.append((self.schedule.fell_back, piece, (call, task, None)))
        self.seen["fallback"] += 1

    def end(self, call, fault):
        assert not call.has_ended
        call.has_ended, call.fault = True, fault
        if fault is None:
            assert sorted(call.accepted) == list(range(len(call.pieces or call.replicas)))
            assert not call.has_raised and (call.queue or call.answered == call.ranks)
            self.seen["success"] += 1
        elif self.is_over or call.is_cancelled or isinstance(fault.error, ValueError):
            pass
        elif fault.piece is not None:
            assert not call.queue.fallback and call.charges[fault.piece] == call.retries + 1
        elif call.queue and outages_of(fault.error):
            earlier = [each for each in self.calls if each.spec.replay and each.order < call.order]
            # One whose input has failed, or that stragglers held up, ends just after this call.
            failed = [each for each in earlier if each.has_failed or not each.given]
            assert any(
                each.acknowledged > call.made for each in failed or earlier * self.is_expiring
            )
            self.seen["taken down by a replay"] += 1
        elif call.is_pinned and isinstance(fault.error, WorkerDiedError):
            self.seen["session lost"] += 1
        else:
            assert call.has_raised or (self.is_expiring and self.failing)

    def replace(self, rank):
        old = self.processes[rank]
        assert self.is_replaceable(old)
        if self.death:
            assert old.is_dead
            kind = "death"
        elif self.is_expiring:
            assert self.is_overdue(old)
            kind = "hang"
        else:
            assert old.has_dead_engine, "a sound worker was replaced"
            kind = "dead engine"
        suspects = old.pieces if kind != "dead engine" else []
        if self.death and not self.death.has_begun:  # Nor has any that was sent after it.
            suspects = [m for m in suspects if old.inbox.index(m) < old.inbox.index(self.death)]
        for message in suspects:
            is_sure = not self.death or (
                self.death.has_begun and old.inbox.index(message) <= old.inbox.index(self.death)
            )
            assert message.has_begun or not (is_sure and self.death)
            message.call.alone.add(message.task)
            message.call.charges[message.task] += len(suspects) == 1 and is_sure
        last_calls = {
            call.spec.method: call
            for call in self.calls
            if call.spec.replay and rank in call.answered and not (call.has_raised or call.fault)
        }
        to_repeat = sorted(last_calls.values(), key=lambda call: call.order)
        self.processes[rank] = Process(old.generation + 1, to_repeat=to_repeat)
        self.losses[rank] += not suspects and kind != "dead engine"
        self.seen[kind] += 1
        self.seen["death with several pieces"] += len(suspects) > 1
        self.seen["death before a piece"] += len(suspects) < len(old.pieces) and kind == "death"
        self.seen["death during a replacement"] += old.is_new

    def dead_ranks(self):
        return [rank for rank, process in enumerate(self.processes) if process.is_dead]

    def stacks(self, ranks):
        return ""

    # The rules

    @property
    def is_over(self):
        return self.schedule.is_over

    def ahead_of(self, call):
        """The sessions and unsent queue calls that an ordinary call must wait for."""
        if call.spec.priority <= 0:
            yield from (s for s in self.sessions if s.is_open and s.spec.order < call.order)
        for each in self.calls[: self.calls.index(call)]:
            is_late = each.session and call.spec.priority > 0  # It may be newer than the sending.
            if each.queue and each.is_unsent and each.spec.priority >= call.spec.priority:
                yield None if is_late else each

    def is_replaceable(self, process):
        return not self.in_process_group and all(
            each.call.outlives_a_worker or (each.call.spec.replay and self.wants_replacement)
            for each in process.begun
        )

    def is_healthy(self, replica):
        return all(self.processes[rank].failures < 3 for rank in replica.ranks)

    def likely_to_do(self, call, task, replicas):
        """Those that have not failed the piece, and whose last try did not fail."""
        return [
            replica
            for replica in replicas
            if not any(
                self.processes[rank].failures or self.processes[rank] in call.failed_on[task]
                for rank in replica.ranks
            )
        ]

    def has_room(self, process, call, task):
        pieces = process.pieces
        if process.is_setting_state or any(not each.call.spec.is_async for each in process.inbox):
            return False
        if pieces and (task in call.alone or any(e.task in e.call.alone for e in pieces)):
            return False
        same = sum(each.call.spec.method == call.spec.method for each in pieces)
        return same < call.queue.slots

    def free(self, call, task):
        for replica in call.replicas:
            is_whole = len(replica.ranks) == 1 or not self.is_in_a_failed_attempt(replica)
            is_allowed = not call.is_pinned or call.session.rank in replica.ranks
            has_room = all(self.has_room(self.processes[r], call, task) for r in replica.ranks)
            if is_whole and is_allowed and has_room:
                yield replica

    def is_in_a_failed_attempt(self, replica):
        return any(not self.ranks_of[number].isdisjoint(replica.ranks) for number in self.failing)

    def to_retry(self, call):
        if call.has_ended or not call.queue:
            return set()
        running = {m.task for p in self.processes for m in p.inbox if m.call is call}
        return call.given - running - call.fell_back - call.accepted.keys()

    def assert_no_failed_replay_is_passed_over(self):
        last = {}
        for call in self.calls:
            if call.spec.replay:
                last[call.spec.method] = call
            elif call.queue and not call.has_ended:
                assert all(
                    each.acknowledged < call.made for each in last.values() if each.has_failed
                )

    def assert_nothing_idles(self):
        is_behind_ordinary = False
        for call in self.calls:
            if call.queue and not call.has_ended:
                for task in () if self.failing else self.to_retry(call):
                    assert not self.likely_to_do(call, task, self.free(call, task)), "one is free"
                if call.is_unsent and call.is_ready and not is_behind_ordinary:
                    free = self.free(call, call.pieces[len(call.given)])
                    assert not any(map(self.is_healthy, free)), "one is free"
            elif call.is_unsent:
                is_held = all(self.processes[rank].is_setting_state for rank in call.ranks)
                if call.is_ready and not (is_behind_ordinary or self.failing or is_held):
                    assert list(self.ahead_of(call)), "it has nothing to wait for"
                is_behind_ordinary = True

    def assert_every_rank_or_none(self):
        for call in self.calls:
            if not call.queue and not self.is_over:
                assert call.given in (set(), call.ranks)
                assert call.answered == call.given

    def assert_nothing_is_left(self):
        schedule = self.schedule
        assert not (schedule.calls or schedule.sessions or schedule.retries or schedule.stragglers)
        assert schedule.next_deadline() == math.inf and not schedule._deadlines._heap
        unsent = vars(schedule.unsent).copy()
        assert not any(unsent.pop("_queued").values()) and not any(unsent.values())
        for worker in () if self.is_over else schedule.workers:
            assert not (schedule._attempts or worker.running or worker.held or worker.sessions)
            counts = worker.exclusive, worker.replays, worker.repeats, worker.async_calls
            assert not any(counts) and not worker.async_pieces.total()
        last_calls = {c.spec.method: c for c in self.calls if c.spec.replay and not c.fault}
        assert {state.call for state in schedule.replacement.replays} == set(last_calls.values())
