"""A world for `Schedule` with no thread and no clock, which checks each thing that is done to it.

It keeps books of its own, from what it submits and what it is sent, and the rules of
docs/queues.md are asserted against those. Only `assert_nothing_is_left` looks inside the schedule.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from controller.scheduling.faults import Fault
from controller.scheduling.records import QueuePolicy, Replica, Terms, Work
from controller.scheduling.schedule import Schedule
from controller.transport.messages import Cause, Failure

RAISED, DIED = Failure(Cause.RAISED, "raised"), Failure(Cause.DIED, "died")
CANCELLED = Fault(RuntimeError("cancelled"))


@dataclass(eq=False)
class Call:
    terms: Terms
    work: Work
    is_ready: bool = False
    has_ended: bool = False
    fault: Fault | None = None
    given: set = field(default_factory=set)  # the pieces, or an ordinary call's ranks
    answered: set = field(default_factory=set)  # the ranks that have run an ordinary call
    has_raised: bool = False
    accepted: dict = field(default_factory=dict)
    charges: Counter = field(default_factory=Counter)
    to_retry: set = field(default_factory=set)
    alone: set = field(default_factory=set)
    fell_back: set = field(default_factory=set)

    @property
    def ranks(self):
        return {rank for replica in self.work.replicas for rank in replica.ranks}

    @property
    def is_unsent(self):
        whole = len(self.work.pieces) or 1
        return not self.has_ended and len(self.given) < whole

    @property
    def outlives_a_worker(self):
        queue = self.terms.queue
        return bool(queue and (queue.retries or queue.has_fallback) and not queue.mesh)


@dataclass(eq=False)
class Message:
    call: Call
    task: int
    address: tuple
    sent_at: float
    is_replay: bool
    hangs: bool = False


@dataclass
class Process:
    life: int = 0
    inbox: list = field(default_factory=list)  # unanswered
    seen: list = field(default_factory=list)  # every ordinary call that it was sent
    to_replay: list = field(default_factory=list)
    is_dead: bool = False

    @property
    def begun(self):
        plain = (n for n, each in enumerate(self.inbox) if not each.call.terms.is_async)
        return self.inbox[: next(plain, len(self.inbox)) + 1]

    @property
    def pieces(self):
        return [each for each in self.inbox if each.call.terms.queue]

    @property
    def is_new(self):
        return any(each.is_replay for each in self.inbox)


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.size, self.timeout = rng.choice([1, 2, 3, 4]), rng.choice([None, 50])
        self.has_async, self.is_robust = rng.random() < 0.5, rng.random() < 0.7
        self.in_process_group = rng.random() < 0.05
        self.trouble = rng.choice([0, 0.03, 0.1, 0.3])
        self.slowness = rng.choice([0, 0, 0.1])
        self.schedule = Schedule(self.size, self, self.timeout, 600)
        self.processes = [Process() for _ in range(self.size)]
        self.calls, self.later, self.seen = [], [], Counter()
        self.ranks_of, self.tries = {}, {}  # of each attempt: its ranks, and those yet to answer
        self.failing = {}  # the ranks still in each attempt that has failed on another, by number
        self.failed = set()  # the numbers of attempts that have failed
        self.wants_replacement, self.losses = False, Counter()
        self.is_expiring = self.may_break = False
        self.submit(Terms(None, "__init__", (-1, math.inf), replay=True), self.everyone(), True)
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
                self.cancel(rng.choice(self.calls))
            elif draw < 0.282:
                self.report(self.schedule.stop, "is closed")
            elif draw < 0.282 + self.trouble / 4:
                rng.choice(self.processes).is_dead = True
            else:
                self.step()
        for _ in range(5000):
            if not self.step():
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
        if choices:
            choices += [(self.expire,)] * (self.schedule.next_deadline() <= self.schedule.now)
            action, *args = rng.choice(choices)
            self.schedule.now += 15 if rng.random() < self.slowness else rng.choice([0, 0.001, 0.3])
            action(*args)
        elif (
            deadline := self.schedule.next_deadline()
        ) < math.inf and not self.may_hang_for_ever():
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
            terms = message.call.terms
            own = 600 if message.is_replay else terms.queue and terms.queue.timeout
            if self.schedule.now - message.sent_at > (own or self.timeout or math.inf) - 1e-6:
                return True
        return False

    def may_hang_for_ever(self):
        """With no timeout of the group's, a plain method that cannot be rerun may take any time."""
        return self.timeout is None and any(
            not process.begun[-1].call.terms.is_async and not self.is_replaceable(process)
            for process in self.processes
            if len(process.begun) > 1
        )

    def is_untimed(self):
        """Whether no worker that hangs has a piece with a timeout."""
        stuck = [p for p in self.processes if any(each.hangs for each in p.inbox)]
        timed = [each for p in stuck for each in p.pieces if each.call.terms.queue.timeout]
        return self.timeout is None and not timed

    def submit_any(self):
        rng, order = self.random, (len(self.calls), math.inf)
        is_async = self.has_async and rng.random() < 0.6
        name, replicas = f"{rng.choice('ab')}{is_async:d}", self.everyone().replicas
        has_mesh = self.size % 2 == 0 and rng.random() < (0.05 if self.is_robust else 0.4)
        if has_mesh:
            replicas = [Replica((rank, rank + 1), rank + 1) for rank in range(0, self.size, 2)]
        if rng.random() < 0.6:
            policy = QueuePolicy(
                rng.choice([1, 2, 3]) if is_async else 1,
                rng.randint(self.is_robust, 2),
                rng.choice([None, 20, 20]),
                rng.random() < 0.5,
                "pairs" if has_mesh else None,
            )
            pieces = rng.sample(range(count := rng.randint(1, 6)), count)
            terms = Terms("", f"queue {name}", order, is_async, queue=policy)
            self.submit(terms, Work(replicas, pieces), rng.random() < 0.7)
        else:
            replay = rng.random() < (0.8 if self.is_robust else 0.3)
            if rng.random() < 0.15:
                name, replicas = f"zero {name}", [Replica((0,), 0)]
            terms = Terms("", f"{replay} {name}", order, is_async, replay)
            self.submit(terms, Work(replicas), rng.random() < 0.7)

    def everyone(self):
        return Work([Replica((rank,), rank) for rank in range(self.size)])

    def submit(self, terms, work, is_ready):
        self.calls.append(call := Call(terms, work, is_ready))
        self.wants_replacement |= call.outlives_a_worker
        if not is_ready:
            self.later.append((self.schedule.inputs_ready, call))
        self.report(self.schedule.submit, call, terms, work if is_ready else None)

    def happen(self, event):
        self.later.remove(event)
        if event[0] == self.schedule.planned:
            event[1].is_ready = True
        self.report(*event)

    def cancel(self, call):
        expected = call.is_unsent or (not call.has_ended and bool(call.to_retry))
        if not call.terms.queue and call.is_unsent and call.is_ready and self.is_catching_up():
            expected = self.schedule.running_ranks(call) == []  # It may be in every backlog.
        assert self.report(self.schedule.cancel, call, CANCELLED) == expected
        assert not expected or call.fault is CANCELLED
        self.seen["cancel"] += expected

    def finish(self, rank, message):
        draw, is_timed = self.random.random(), message.call.terms.queue or self.timeout
        if draw < self.trouble / 5 and is_timed:
            message.hangs = True
        elif draw < self.trouble * (0.22 if message.is_replay else 1):
            self.answer(rank, message, RAISED)
        else:
            self.answer(rank, message, None)

    def answer(self, rank, message, failure):
        call, number = message.call, message.address.number
        self.processes[rank].inbox.remove(message)
        if message.is_replay:
            self.may_break = failure is not None
        elif not call.terms.queue:
            call.answered.add(rank)
            call.has_raised |= failure is not None
        if failure and number not in self.failed and not message.is_replay:
            self.failed.add(number)
            self.failing[number] = set(self.tries[number])
            if call.terms.queue:
                call.charges[message.task] += 1
                call.alone.discard(message.task)
        if not message.is_replay:
            self.tries[number].discard(rank)
            self.failing.get(number, set()).discard(rank)
            self.failing = {n: ranks for n, ranks in self.failing.items() if ranks}
            for each in call.ranks if not self.tries[number] else ():
                self.losses[each] *= each != rank and bool(call.terms.queue)
        answer = None if failure else (call, message.task, message.address)
        for _ in range(self.random.choice([1, 1, 1, 2])):  # An interrupt can repeat an answer.
            self.report(
                self.schedule.answered, message.address, answer, failure, self.in_process_group
            )

    def notice_death(self, rank):
        process = self.processes[rank]
        is_replaced = self.is_replaceable(process)
        may_be_given_up = self.losses[rank] >= 3 and not process.pieces
        self.may_break = not is_replaced or may_be_given_up
        for message in self.random.sample(process.inbox, len(process.inbox)):
            self.report(self.schedule.answered, message.address, None, DIED, False)
        process.inbox = []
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
            self.assert_nothing_idles()
        return result

    # What the schedule does

    def plan(self, call):
        failure = (self.schedule.fail, call, Fault(ValueError("bad input")))
        is_bad = self.random.random() < self.trouble
        self.later.append(failure if is_bad else (self.schedule.planned, call, call.work))

    def send(self, call, task, address, envelope):
        assert not self.is_over and call.is_ready
        process = self.processes[address.rank]
        assert address.life == process.life
        is_replay = not call.terms.queue and address.rank in call.answered
        if call.terms.queue:
            self.check_piece(call, task, address, process)
        else:
            self.check_ordinary(call, task, address, process, is_replay)
        collectors = [replica.collector for replica in call.work.replicas]
        assert envelope.is_collected == (address.rank in collectors and not is_replay)
        process.inbox.append(Message(call, task, address, self.schedule.now, is_replay))

    def check_piece(self, call, task, address, process):
        assert not call.has_ended and task not in call.accepted and task not in call.fell_back
        assert not process.is_new and not process.to_replay
        assert self.has_room(process, call, task)
        if address.number not in self.tries:
            replica = next(each for each in call.work.replicas if address.rank in each.ranks)
            self.ranks_of[address.number] = set(replica.ranks)
            self.tries[address.number] = set(replica.ranks)
            loads = [len(self.processes[r.ranks[0]].inbox) for r in self.free(call, task)]
            assert len(process.inbox) == min(loads), "another worker has less to do"
            if task in call.given:
                call.to_retry.remove(task)
                return
            assert task == call.work.pieces[len(call.given)]
            call.given.add(task)
            ordinary = [each for each in self.calls if not each.terms.queue]
            earlier = [each for each in ordinary if each.terms.order < call.terms.order]
            assert not any(each.given for each in ordinary[len(earlier) :]), "it sees a later call"
            for each in earlier:
                if address.rank in each.ranks and (each.given or not each.has_ended):
                    assert each in process.seen or (process.life and address.rank in each.answered)

    def check_ordinary(self, call, task, address, process, is_replay):
        assert address.rank in call.work.replicas[task].ranks
        assert not process.is_new, "a replay is still under way"
        assert not process.seen or process.seen[-1].terms.order < call.terms.order
        process.seen.append(call)
        if is_replay:
            assert call is process.to_replay.pop(0)
            self.seen["replay"] += 1
            return
        assert all(call.terms.order < each.terms.order for each in process.to_replay)
        if not call.given:
            assert not call.has_ended
            assert not any(each.is_unsent and each.terms.queue for each in self.before(call))
            assert not self.failing or process.life, "its collectives could pair with others"
            self.ranks_of[address.number], self.tries[address.number] = call.ranks, call.ranks
        call.given.add(address.rank)

    def accept(self, call, task, answer):
        assert not call.has_ended and task not in call.accepted and answer[:2] == (call, task)
        if answer[2] is not None:
            number, rank, life = answer[2]
            assert life == self.processes[rank].life or call.terms.queue
            assert rank in [replica.collector for replica in call.work.replicas]
            assert not call.terms.queue or not (self.tries[number] or number in self.failed)
        call.accepted[task] = answer

    def retry(self, call, task):
        assert not call.has_ended and task not in call.to_retry
        assert call.charges[task] <= call.terms.queue.retries
        call.to_retry.add(task)
        self.seen["retry"] += 1

    def fall_back(self, call, fault):
        queue, task = call.terms.queue, fault.piece
        assert not call.has_ended and queue.has_fallback and task not in call.fell_back
        assert call.charges[task] == queue.retries + 1
        call.fell_back.add(task)
        self.later.append((self.schedule.fell_back, call, task, (call, task, None)))
        self.seen["fallback"] += 1

    def end(self, call, fault):
        assert not call.has_ended
        call.has_ended, call.fault = True, fault
        if fault is None:
            assert sorted(call.accepted) == list(range(len(call.work.pieces or call.work.replicas)))
            assert not call.has_raised and (call.terms.queue or call.answered == call.ranks)
            self.seen["success"] += 1
        elif fault.piece is not None:
            assert not call.terms.queue.has_fallback
            assert call.charges[fault.piece] == call.terms.queue.retries + 1
        elif not (self.is_over or fault is CANCELLED or isinstance(fault.error, ValueError)):
            assert call.has_raised or (self.is_expiring and self.failing)

    def replace(self, rank):
        old = self.processes[rank]
        assert self.is_replaceable(old)
        assert (self.is_expiring and self.is_overdue(old)) or (old.is_dead and not self.is_expiring)
        for message in old.pieces:
            message.call.alone.add(message.task)
            message.call.charges[message.task] += len(old.pieces) == 1
        last_calls = {
            call.terms.method: call
            for call in self.calls
            if call.terms.replay and rank in call.answered and not (call.has_raised or call.fault)
        }
        to_replay = sorted(last_calls.values(), key=lambda call: call.terms.order)
        self.processes[rank] = Process(old.life + 1, to_replay=to_replay)
        self.losses[rank] += not old.pieces
        self.seen["death" if old.is_dead else "hang"] += 1
        self.seen["death with several pieces"] += len(old.pieces) > 1
        self.seen["death during a replacement"] += old.is_new

    def dead_ranks(self):
        return [rank for rank, process in enumerate(self.processes) if process.is_dead]

    # The rules

    @property
    def is_over(self):
        return bool(self.schedule.broken_by or self.schedule.stopped_because)

    def is_catching_up(self):
        return any(process.is_new for process in self.processes)

    def before(self, call):
        return self.calls[: self.calls.index(call)]

    def is_replaceable(self, process):
        return not self.in_process_group and all(
            each.call.outlives_a_worker or (each.call.terms.replay and self.wants_replacement)
            for each in process.begun
        )

    def has_room(self, process, call, task):
        pieces = process.pieces
        if process.is_new or any(not each.call.terms.is_async for each in process.inbox):
            return False
        if pieces and (task in call.alone or any(e.task in e.call.alone for e in pieces)):
            return False
        same = sum(each.call.terms.method == call.terms.method for each in pieces)
        return same < call.terms.queue.slots

    def free(self, call, task):
        for replica in call.work.replicas:
            is_whole = len(replica.ranks) == 1 or not self.is_in_a_failed_attempt(replica)
            if is_whole and all(
                self.has_room(self.processes[r], call, task) for r in replica.ranks
            ):
                yield replica

    def is_in_a_failed_attempt(self, replica):
        return any(not self.ranks_of[number].isdisjoint(replica.ranks) for number in self.failing)

    def assert_nothing_idles(self):
        is_first, is_behind_ordinary = True, False
        for call in self.calls:
            if call.terms.queue and not call.has_ended:
                tasks = set(call.to_retry)
                if call.is_unsent and call.is_ready and not is_behind_ordinary:
                    tasks.add(call.work.pieces[len(call.given)])
                assert not any(next(self.free(call, task), None) for task in tasks), "one is free"
            elif call.is_unsent:
                if is_first and call.is_ready and not self.failing:
                    assert all(self.processes[rank].is_new for rank in call.ranks)
                is_behind_ordinary = True
            is_first &= not call.is_unsent

    def assert_every_rank_or_none(self):
        for call in self.calls:
            if not call.terms.queue and not self.is_over:
                assert call.given in (set(), call.ranks)
                assert call.answered == call.given

    def assert_nothing_is_left(self):
        schedule = self.schedule
        assert not (schedule._calls or schedule._attempts or schedule._retries)
        assert not schedule._stragglers and schedule.next_deadline() == math.inf
        assert not schedule._deadlines._heap
        line = vars(schedule._line).copy()
        assert not any(line.pop("_ready").values()) and not any(line.values())
        for worker in schedule._workers:
            assert not (worker.running or worker.blocking or worker.async_pieces.total())
            assert worker.backlog is None
        last_calls = {c.terms.method: c for c in self.calls if c.terms.replay and not c.fault}
        assert {state.call for state in schedule.replacement.replays} == set(last_calls.values())
