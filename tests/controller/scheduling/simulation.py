"""A world for `Schedule` with no thread and no clock, which checks each thing that is done to it.

It keeps books of its own, from what it submits and what it is sent, and asserts the manual's rules
against those. Only `assert_nothing_is_left` looks at what the schedule keeps.
"""

import functools
import math
import random
from collections import Counter, defaultdict
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from controller import WorkerDiedError
from controller.control.graph import Node
from controller.control.order import just_before
from controller.dispatch.mode import each_rank
from controller.scheduling.blockers import blockers
from controller.scheduling.faults import Fault, outage_of
from controller.scheduling.records import Gate, GroupSpec, Replica, Rules, Tasks
from controller.scheduling.schedule import Schedule
from tests.controller.scheduling import made_up
from tests.controller.scheduling.made_up import RAISED, MadeUpCall, next_place


class Call(MadeUpCall):
    def __init__(self, world, rules, tasks, order=None, session=None):
        super().__init__(rules, tasks, order, session)
        self.world, self.session, self.is_queue = world, session, rules.slots > 0
        self.is_void = False
        self.is_ready = self.had_its_turn = self.has_raised = self.was_cut_short = False
        self.given, self.accepted, self.fell_back = set(), set(), set()
        self.failures, self.runs = Counter(), Counter()

    @property
    def is_cancelled(self):
        return self.fault is not None and isinstance(self.fault.error, CancelledError)

    @property
    def is_pinned(self):
        return bool(self.session and self.session.is_stateful)

    @property
    def outlives_a_worker(self):
        rules = self.rules
        return bool((rules.retries or rules.has_fallback or self.session) and not rules.mesh)

    def sets(self, rank):
        """The parts of a worker's state that it sets."""
        if (
            not self.rules.replay
            or rank >= (self.tasks.world_size or math.inf)
            or (rank and len(self.tasks.replicas) == 1 and not self.tasks.is_for_all)
        ):
            return []
        return [(self.rules.method, name) for name in self.tasks.tensors or [None]]

    def start_planning(self):
        self.world.plan(self)

    def was_sent(self):
        self.world.had_its_turn(self)

    def accept(self, task, answer, retries):
        self.world.accept(self, task, answer)

    def fall_back(self, piece, message, fault):
        self.world.fall_back(self, piece, message)

    def end(self, fault):
        if not self.is_done:
            super().end(fault)
            self.world.end(self, fault)


@dataclass(eq=False)
class Message:
    call: Call
    task: int
    number: int
    sent_at: float
    has_begun: bool
    hangs: bool = False
    is_interrupted: bool = False

    @property
    def blocks(self):
        rules = self.call.rules
        return not (rules.is_async if self.call.is_queue else rules.overlap)


@dataclass(eq=False)
class Process:
    is_up: bool = False
    is_dead: bool = False
    has_dead_engine: bool = False  # It lives, and fails every piece.
    has_stepped: bool = False
    has_raised: bool = False
    inbox: list = field(default_factory=list)  # unanswered
    last_ordinary: Call | None = None
    state: dict = field(default_factory=dict)  # the call that has set each part; None if it failed
    sessions: set = field(default_factory=set)  # the stateful ones that have begun a piece here

    @property
    def running(self):
        """The pieces of a bundle wait for the first."""
        first = next((each for each in self.inbox if each.blocks), None)
        return [each for each in self.inbox if each is first or not each.blocks]


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.replicas = rng.choice([None, None, None, 1, 2, 3])
        self.size = rng.choice([1, 2] if self.replicas else [1, 2, 3, 4])
        self.width, self.timeout = self.size if self.replicas else 1, rng.choice([None, 50])
        self.has_async, self.is_robust = rng.random() < 0.5, rng.random() < 0.7
        self.has_sessions, self.has_priorities = rng.random() < 0.4, rng.random() < 0.3
        self.in_process_group = rng.random() < (0.5 if self.replicas else 0.05)
        self.trouble, self.slowness = rng.choice([0, 0.03, 0.1, 0.3]), rng.choice([0, 0, 0.1])
        self.is_careless = rng.random() < 0.1  # Some state is undeclared, or cannot be repeated.
        group = GroupSpec("world", self.size, self.replicas, self.timeout, 600)
        self.schedule = Schedule(group._replace(takes_bundles=not self.has_async), self)
        self.world_size = self.size * (self.replicas or 1)
        self.processes, self.calls, self.sessions, self.gates = {}, [], [], []
        self.later, self.seen, self.changes = [], Counter(), {}
        self.is_closed = self.has_trouble = self.is_restarting = False
        self.tries = defaultdict(set)  # the ranks that have yet to answer, by attempt
        trouble, self.trouble = self.trouble, 0
        self.restart()
        while self.step():
            pass
        self.trouble = trouble
        if len(self.processes) > self.width and trouble < 0.1 and rng.random() < 0.3:
            self.processes[0].has_dead_engine = True

    # What the driver does

    def run(self):
        rng = self.random
        for _ in range(rng.randint(5, 120)):
            draw = rng.random()
            if draw < 0.2:
                self.submit_any()
            elif draw < 0.22 and self.calls:
                self.cancel(rng.choice(self.calls), running=rng.random() < 0.5)
            elif draw < 0.22 + self.trouble / 6 and self.processes:
                rng.choice(list(self.processes.values())).is_dead = True
            elif 0.5 < draw < 0.502 and not self.is_closed:
                self.close()
            elif 0.6 < draw < (0.8 if self.schedule.is_halted else 0.605) and not self.is_closed:
                self.restart()
            elif 0.8 < draw < 0.83 and self.replicas:
                self.resize()
            elif draw > 0.92 and self.has_sessions:
                self.hold() if draw > 0.95 else self.release()
            else:
                self.step()
        for _ in range(10_000):
            if not (self.step() or self.release()):
                break
        assert all(call.is_done for call in self.calls), "a call never ended"
        assert not self.changes, f"{self.changes} never ended"
        self.assert_nothing_is_left()

    def submit_any(self):
        rng, size = self.random, self.world_size
        is_async = self.has_async and rng.random() < 0.6
        how = {"is_async": is_async, "priority": rng.choice([0, 0, 1]) * self.has_priorities}
        name, session = f"{rng.choice('ab')}{is_async:d}", None
        has_mesh = (
            not self.replicas and size % 2 == 0 and rng.random() < (0.4, 0.05)[self.is_robust]
        )
        pairs = [Replica((rank, rank + 1), rank + 1) for rank in range(0, size, 2)]
        if rng.random() < 0.6:
            rules = Rules(
                f"queue {name}",
                slots=rng.choice([1, 2, 3]) if is_async else 1,
                retries=rng.randint(self.is_robust, 2),
                timeout=rng.choice([None, 20, 20]),
                has_fallback=rng.random() < 0.5,
                mesh="pairs" if has_mesh else None,
                **how,
            )
            count = rng.randint(1, rng.choice([6, 6, 30]))
            tasks = made_up.pieces(rng.sample(range(count), count), piece_bytes=100)
            tasks = tasks._replace(replicas=pairs if has_mesh else ())
            session = (
                None if has_mesh else rng.choice([None, *(s for s in self.sessions if s.is_open)])
            )
        elif rng.random() < (0.7 if self.is_robust else 0.3):
            tasks, kind = (
                made_up.for_all(size),
                rng.choice(["load"] * 3 + ["buckets"] * 2 + ["zero"]),
            )
            if kind == "buckets":
                tasks = tasks._replace(tensors=frozenset(rng.sample("xyz", rng.randint(1, 3))))
            elif kind == "zero":
                tasks = Tasks([0], each_rank(1))
            if self.is_careless and kind == "load" and rng.random() < 0.3:
                rules, tasks = (
                    Rules("never", replay="never", **how),
                    tasks._replace(world_size=size),
                )
            else:
                rules = Rules(f"{kind} {name}", replay=True, **how)
        else:
            replay = None if self.is_careless else False
            rules = Rules(
                f"other {name}", replay=replay, overlap=is_async and rng.random() < 0.3, **how
            )
            tasks = made_up.for_all(size)
            if rng.random() < 0.5:
                replicas = pairs if has_mesh else each_rank(size, self.width)
                tasks = Tasks(range(len(replicas)), replicas, has_batch=True)
        order = just_before(session.order) if session else next_place()
        self.calls.append(call := Call(self, rules, tasks, order, session))
        self.calls.sort(key=lambda each: each.order)
        call.is_ready = rng.random() < 0.7
        if not call.is_ready:
            self.later.append((self.schedule.inputs_ready, call.state))
        self.report(self.schedule.submit, call.state, tasks if call.is_ready else None)

    def cancel(self, call, running):
        had_begun = not call.is_queue and bool(call.given)
        is_unsent = not (call.had_its_turn or call.is_done)
        was_cancelled = self.report(self.schedule.cancel, call.state, running)
        assert was_cancelled or not is_unsent
        assert call.is_cancelled or not was_cancelled
        assert not (was_cancelled and had_begun and not self.has_trouble), "a rank has had it"
        self.seen["cancel"] += was_cancelled

    def hold(self):
        if self.random.random() < 0.2:
            self.gates.append(gate := Gate(order := next_place(), Node(order), holds_all=False))
            self.report(self.schedule.add_gate, gate)
        else:
            self.sessions.append(
                session := made_up.session_at(next_place(), self.random.random() < 0.6)
            )
            self.report(self.schedule.open_session, session)
            self.seen["session"] += 1

    def release(self):
        if self.gates:
            self.report(self.schedule.remove_gate, self.gates.pop().node)
        elif still_open := [each for each in self.sessions if each.is_open]:
            session = self.random.choice(still_open)
            unfinished = [
                call for call in self.calls if call.session is session and not call.is_done
            ]
            self.report(self.schedule.close_session, session)
            assert not any(call.is_cancelled for call in unfinished), "closing cancels nothing"
        else:
            return False
        return True

    def restart(self):
        constructor = made_up.constructor(self.world_size, functools.partial(Call, self))
        self.seen["restart"] += bool(self.processes)
        self.is_restarting, self.has_trouble = True, bool(self.processes)  # It cuts calls short.
        self.report(self.schedule.restart, constructor.state, self.change("restart"))
        self.is_restarting = False

    def resize(self):
        if "resize" in self.changes.values() or self.is_closed:
            return
        before, size = self.world_size, self.random.randint(1, 4) * self.size
        self.world_size, ended = min(before, size), self.change("resize")

        def done(fault):
            ended(fault)
            if fault is None and not self.is_closed:
                self.world_size = size
                assert sorted(self.processes) == list(range(size))
                assert all(self.processes[rank].state for rank in range(before, size))
                self.seen["grown" if size > before else "shrunk"] += size != before
            self.seen["could not grow"] += fault is not None and size > before

        self.report(self.schedule.resize, size // self.size, done)

    def close(self):
        self.is_closed, ended, is_abrupt = True, self.change("close"), self.random.random() < 0.3
        is_abrupt |= self.schedule.is_halted
        unfinished = [call for call in self.calls if not call.is_done]
        awaited = [c for c in unfinished if c.is_pinned or not (c.is_queue or c.rules.overlap)]

        def done(fault):
            ended(fault)
            assert not self.processes
            if not (fault or is_abrupt):
                assert not any(
                    c.fault and "is closed" in str(c.fault.error)
                    for c in awaited
                    if not self.has_trouble
                )
                self.seen["work finished by close"] += bool(awaited)

        self.report(self.schedule.close, 600, is_abrupt, done)
        assert all(call.is_done for call in unfinished if call.is_queue and not call.is_pinned)

    def change(self, kind):
        self.changes[key := object()] = kind
        return lambda fault: self.changes.pop(key)

    # What happens by itself

    def step(self):
        """Let one thing happen that is due. If nothing is, time passes until a deadline."""
        rng, choices = self.random, [(self.happen, each) for each in self.later]
        for rank, process in self.processes.items():
            if process.is_dead:
                choices += [(self.notice_death, rank)] * bool(process.inbox)
            elif not any(each.hangs for each in process.inbox):
                choices += [(self.finish, rank, each) for each in process.running]
            if (
                len(process.running) < len(process.inbox)
                and not process.is_dead
                and rng.random() < 0.3
            ):
                choices.append((self.hand_back, rank))
        deadline = self.schedule.next_deadline()
        hung = [each for p in self.processes.values() for each in p.inbox if each.hangs]
        if choices:
            choices += [(self.report, self.schedule.expire)] * (deadline <= self.schedule.now)
            action, *args = rng.choice(choices)
            self.schedule.now += 15 if rng.random() < self.slowness else rng.choice([0, 0.001, 0.3])
            self.has_trouble |= self.slowness > 0
            action(*args)
        elif deadline < math.inf and not (hung and rng.random() < 0.05):
            self.schedule.now = max(self.schedule.now, deadline)
            self.report(self.schedule.expire)
        elif hung:
            hung[0].hangs = False
        else:
            return False
        return True

    def happen(self, event):
        self.later.remove(event)
        if event[0] == self.schedule.planned:
            event[1].recipient.is_ready = True
        self.report(*event)

    def finish(self, rank, message):
        draw, call, process = self.random.random(), message.call, self.processes[rank]
        if draw < self.trouble / 5 and (call.rules.timeout or self.timeout):
            message.hangs = self.has_trouble = True
            return
        fails = draw < self.trouble * (1 if call.is_queue else 0.5)
        fails |= message.is_interrupted or (call.is_queue and process.has_dead_engine)
        process.inbox.remove(message)
        for each in process.running:
            each.has_begun = True
        process.state |= dict.fromkeys(call.sets(rank), None if fails else call)
        process.has_stepped |= self.is_careless and call.tasks.has_batch and draw > 0.7
        process.has_raised |= fails
        call.has_raised |= fails
        self.has_trouble |= fails
        self.tries[message.number].discard(rank)
        if fails and not message.is_interrupted:
            call.failures[message.task] += 1
        answer = made_up.answer(
            (call, message.task, rank),
            RAISED if fails else None,
            is_none=call.rules.method.startswith("other a"),
            in_process_group=self.in_process_group,
            has_stepped=process.has_stepped,
            seconds=0.001,
        )
        for _ in range(self.random.choice([1, 1, 1, 2])):  # An interrupt can repeat an answer.
            if self.processes.get(rank) is process:
                self.report(self.schedule.answered, rank, message.number, answer)

    def hand_back(self, rank):
        process = self.processes[rank]
        waiting, process.inbox = (
            [m for m in process.inbox if m not in process.running],
            process.running,
        )
        for message in waiting:
            message.call.runs[message.task] -= 1
        self.seen["handed back"] += 1
        self.report(self.schedule.handed_back, rank, [each.number for each in waiting])

    def notice_death(self, rank):
        process, self.has_trouble = self.processes[rank], True
        begun, process.inbox = (
            [each.number for each in process.inbox if each.has_begun],
            process.inbox,
        )
        self.report(self.schedule.died, [rank], begun, "died")
        assert (
            self.schedule.is_halted
            or self.processes.get(rank) is not process
            or self.is_leaving(rank)
        )
        process.inbox = []

    def report(self, event, *args):
        was_halted = self.schedule.is_halted
        result = event(*args)
        if self.random.random() < 0.9 or not self.later:  # Several events may come before it.
            self.schedule.advance()
            self.assert_nothing_idles()
        else:
            self.later.append((lambda: None,))
        if self.schedule.is_halted:
            assert all(call.is_done for call in self.calls)
            assert was_halted or self.is_closed or self.has_trouble, "it broke for no reason"
            self.seen["broken"] += not (was_halted or self.is_closed)
        if self.calls and not (call := self.random.choice(self.calls)).is_done:
            assert blockers(self.schedule, call.state).state != "has ended"
        return result

    # What the schedule does

    def plan(self, call):
        if self.random.random() < self.trouble / 2:
            self.has_trouble = True
            call.is_void = bool(call.tasks.tensors)  # Nobody can tell which bucket it was.
            self.later.append((self.schedule.fail, call.state, Fault(ValueError("bad input"))))
        else:
            self.later.append((self.schedule.planned, call.state, call.tasks))

    def had_its_turn(self, call):
        call.had_its_turn = True
        assert call.is_queue or not any(self.ahead_of(call)), "it overtakes"
        self.seen["overtaking"] += any(
            self.is_unsent(e) for e in self.calls if e.order < call.order
        )

    def send(self, rank, envelope, task, rules):
        process = self.processes[rank]
        attempt = self.schedule.attempts[envelope.number]
        call = attempt.state.recipient
        assert process.is_up and not self.schedule.is_halted
        assert rules.is_internal or ("__init__", None) in process.state, "it is not built"
        blocking = [each for each in process.inbox if each.blocks]
        if call.is_queue:
            assert all(each.call is call and not self.has_async for each in blocking)
            self.check_piece(call, task, rank, envelope.number)
            self.seen["bundled"] += bool(blocking)
        else:
            assert not blocking, "an ordinary call ends before any later one starts"
            self.check_ordinary(call, rank, process)
        has_begun = not (process.is_dead or blocking)
        process.inbox.append(Message(call, task, envelope.number, self.schedule.now, has_begun))
        self.tries[envelope.number].add(rank)

    def check_piece(self, call, task, rank, number):
        process = self.processes[rank]
        assert not call.is_done and task not in call.accepted | call.fell_back
        if call.rules.is_async:
            assert (
                sum(m.call.rules.method == call.rules.method for m in process.inbox)
                < call.rules.slots
            )
        if not self.tries[number]:
            call.runs[task] += 1
            self.seen["retry"] += call.runs[task] > 1
        if call.is_pinned:
            holders = [each for each in self.processes.values() if call.session in each.sessions]
            assert process in holders or len(holders) < self.width, "its state is elsewhere"
            process.sessions |= set() if process.is_dead else {call.session}
        self.check_state(call, rank, is_first_try=task not in call.given or not self.has_trouble)
        call.given.add(task)

    def check_ordinary(self, call, rank, process):
        assert call.is_ready or call.rules.is_internal
        if not call.rules.is_internal:
            assert process.last_ordinary is None or process.last_ordinary.order < call.order
            process.last_ordinary = call
        if call.rules.replay:
            earlier = [m.call for m in process.inbox if m.call.is_queue]
            assert all(each.rules.priority < call.rules.priority for each in earlier), (
                "mixed weights"
            )
            self.seen["repeat"] += call.is_done
        elif call.tasks.has_batch or not self.has_trouble:
            self.check_state(call, rank, is_first_try=True)
        call.given.add(rank)

    def check_state(self, call, rank, is_first_try):
        """It sees the state that its place in the order gives it."""
        least = min(call.rules.priority, 0) if call.session else call.rules.priority
        expected, later = {}, defaultdict(list)
        for each in self.calls:
            for part in () if each.is_cancelled or each.is_void else each.sets(rank):
                if each.order < call.order:
                    expected[part] = each
                elif not is_first_try or (call.is_queue and each.rules.priority > least):
                    later[part].append(each)
        for part, load in expected.items():
            found = self.processes[rank].state.get(part)
            if part[0] == "never" and not call.is_queue and not call.tasks.has_batch:
                continue  # After a restart, this may be the call that prepares for it.
            assert found is load or found in later[part], f"it lacks the state of {part}"
            if found is load and load.fault and not load.was_cut_short and not later[part]:
                assert not is_first_try, "a failed load was passed over"
            self.seen["piece after an async load"] += load.rules.is_async

    def interrupt(self, rank, number):
        for message in self.processes[rank].inbox:
            if message.number == number:
                assert message.call.rules.is_async and message.call.is_cancelled
                assert len(self.tries[number]) == 1
                message.is_interrupted = True
                self.seen["interrupt"] += 1

    def examine(self, ranks, then):
        self.later.append((then, ""))

    def start(self, ranks, seconds, then):
        old = [self.processes[rank] for rank in ranks if rank in self.processes]
        if old and not self.is_restarting:
            self.check_replacement(ranks, old)
        new = {rank: Process() for rank in ranks}
        self.processes |= new
        fails = self.random.random() < self.trouble / 4

        def started():
            self.has_trouble |= fails
            for process in new.values():
                process.is_up = not fails
            then(WorkerDiedError("It did not start.") if fails else None)

        self.later.append((started,))

    def check_replacement(self, ranks, old):
        assert len(ranks) == self.width and self.has_trouble
        assert not any(each.has_stepped for each in old), "an optimizer's state is lost"
        assert not any(part[0] == "never" and call for p in old for part, call in p.state.items())
        inbox = [message for process in old for message in process.inbox]
        if not self.replicas:
            assert not (self.in_process_group and old[0].state)
            assert all(m.call.outlives_a_worker or m.call.rules.replay is True for m in inbox)
        is_late = any(self.schedule.now - message.sent_at > 19 for message in inbox)
        is_down = any(each.is_dead or not each.is_up for each in old)
        assert is_down or is_late or any(each.has_raised for each in old), "it was sound"
        kind = "death" if is_down else "hang" if is_late else "replaced after errors"
        self.seen[kind] += 1
        self.seen["death during a start"] += is_down and not all(each.state for each in old)

    def stop(self, ranks, seconds, kills_busy, then):
        old = [self.processes.pop(rank) for rank in ranks]
        if not (self.is_closed or self.is_restarting):
            work = [m.call for process in old for m in process.inbox if not process.is_dead]
            assert all(each.rules.replay or each.rules.overlap for each in work), "it was busy"
        self.later.append((then, []))

    def accept(self, call, task, answer):
        if call.is_done:  # It is being made after a restart.
            return
        made_for, its_task, rank = answer.body
        assert task not in call.accepted and made_for is call and its_task == task
        assert rank is None or rank in [
            each.collector for each in call.tasks.replicas or each_rank(99, self.width)
        ]
        call.accepted.add(task)

    def fall_back(self, call, piece, task):
        assert not call.is_done and call.rules.has_fallback and task not in call.fell_back
        assert call.runs[task] > (0 if call.is_pinned else call.rules.retries), "it had tries left"
        call.fell_back.add(task)
        self.later.append((self.schedule.fell_back, piece, made_up.answer((call, task, None))))
        self.seen["fallback"] += 1

    def end(self, call, fault):
        if fault is None:
            if call.is_queue:
                assert call.accepted == set(call.tasks.pieces)
            elif not (call.rules.replay or call.rules.overlap):
                assert len(call.accepted) == len(call.tasks.replicas) and not call.has_raised
            elif call.rules.replay:
                assert call.accepted or self.replicas
                self.seen["load without a newcomer"] += len(call.accepted) < len(
                    call.tasks.replicas
                )
                self.seen["load that succeeded on a successor"] += call.has_raised and bool(
                    self.replicas
                )
            self.seen["success"] += 1
        elif self.schedule.is_halted:
            call.was_cut_short = True
        elif fault.piece is not None:
            assert not call.rules.has_fallback
            assert call.runs[fault.piece] > (0 if call.is_pinned else call.rules.retries)
        elif not call.is_cancelled:
            restarted = self.seen["restart"] and any(c.rules.replay for c in self.calls)
            assert (
                self.has_trouble
                or self.is_careless
                or self.is_closed
                or restarted
                or call.is_pinned
            )
            self.seen["undeclared"] += "probably sets" in str(fault.error)
            self.seen["taken down by a load"] += (
                call.is_queue and outage_of(fault.error) is not None
            )
            self.seen["session lost"] += "state of this session" in str(fault.error)

    # The rules

    def is_unsent(self, call):
        return not (call.is_done or call.had_its_turn)

    def is_leaving(self, rank):
        return rank >= self.world_size

    def ahead_of(self, call):
        """What an ordinary call must wait for."""
        if call.rules.priority <= 0 and not self.is_closed:
            yield from (s for s in self.sessions if s.is_open and s.order < call.order)
            yield from (g for g in self.gates if call.rules.replay and g.order < call.order)
        for each in self.calls[: self.calls.index(call)]:
            if self.is_unsent(each) and (
                not each.is_queue or each.rules.priority >= call.rules.priority
            ):
                yield each

    def assert_nothing_idles(self):
        """While all is well, no ready piece waits beside an idle worker."""
        if self.has_trouble or self.changes or self.seen["restart"]:
            return
        for call in self.calls:
            if self.is_unsent(call) and not call.is_queue:
                return
            is_free_to_go = call.is_ready and not (call.is_pinned or call.rules.mesh)
            if self.is_unsent(call) and is_free_to_go and self.has_async and self.width == 1:
                assert all(process.inbox for process in self.processes.values()), "one is idle"

    def assert_nothing_is_left(self):
        schedule = self.schedule
        assert not (schedule.sessions or schedule.retries or schedule.stragglers or schedule.sent)
        assert schedule.next_deadline() == math.inf
        if schedule.is_halted:
            return
        assert not (schedule.calls or schedule.attempts)
        assert len(schedule.workers) == self.world_size == len(self.processes)
        for worker in schedule.workers:
            assert not (
                worker.running or worker.held or worker.failed or worker.sessions or worker.start
            )
            assert not (worker.blocking or worker.alone or worker.async_pieces.total())
        kept = [
            part for state in schedule._replays.repeatable() for part in state.recipient.sets(0)
        ]
        assert all(count <= 3 for count in Counter(kept).values()), "old weights are kept"
