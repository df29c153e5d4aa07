"""`CallSchedule`: the part of a schedule that sends calls, and ends them.

Its public methods are events. After any number of them, `advance` sends whatever may now be sent.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from concurrent.futures import CancelledError

from controller.control.graph import Node
from controller.scheduling import faults
from controller.scheduling.deadlines import Deadlines
from controller.scheduling.faults import Fault, Refusal
from controller.scheduling.records import (
    Answer,
    Attempt,
    CallState,
    Effects,
    Gate,
    GroupSpec,
    Piece,
    Replica,
    SessionState,
    Stage,
    Tasks,
)
from controller.scheduling.replays import ReplayLog
from controller.scheduling.routing import Router
from controller.scheduling.unsent import Unsent, insert
from controller.scheduling.workers import WorkerState
from controller.transport.messages import Cause, Envelope, Failure, Reply, returned_none
from dataproto import DataProtoError

# After one rank fails, its peers get this long. The error then names the lowest rank, and a death
# is not hidden by the errors that it causes in its peers.
GRACE_SECONDS = 0.5
PATIENCE_SECONDS = 300.0  # how long a retry waits for a worker that is likely to succeed
# Quick pieces of a plain method go to a worker in a bundle that it finishes in about this time.
BUNDLE_SECONDS = 0.01
# Above 100 kB, Ray moves a task's argument or result through its store, at the cost of a few tasks.
BUNDLE_BYTES, BUNDLE_SIZES = 90_000, (8, 64)


class CallSchedule(ABC):
    def __init__(self, group: GroupSpec, effects: Effects) -> None:
        self.now = 0.0  # in seconds; whoever reports an event sets it first
        self.refusal: Refusal | None = None  # Any thread may read this one.
        self.is_halted = False  # Nothing is sent.
        self.workers: list[WorkerState] = []
        self.replicas: list[Replica] = []  # Each is replaced as a whole: one rank, by default.
        self.calls: dict[CallState, None] = {}
        self.sessions: dict[SessionState, None] = {}
        self.unsent = Unsent()
        self.sent: dict[CallState, None] = {}  # the ordinary calls that have had their turn
        self.retries: list[Piece] = []
        self.stragglers: dict[Attempt, None] = {}  # attempts that have failed on only some ranks
        self.undeclared: str | None = None  # a method with no `replay` that has probably set state
        self.wants_replacement = group.wants_replacement or group.replicas is not None
        self._group, self._effects, self._replays = group, effects, ReplayLog()
        self._router = Router(group.name, self.workers, self.replicas, self.stragglers)
        self._numbers = itertools.count()
        self.attempts: dict[int, Attempt] = {}  # those under way, by number
        self._deadlines = Deadlines(self.attempts, group)

    # Events of calls

    def submit(self, state: CallState, tasks: Tasks | None) -> None:
        """A new call. Without its tasks, it waits for `inputs_ready`."""
        self.calls[state] = None
        self.unsent.add(state)
        for each in state.inputs:
            each.dependents += (state,) * (each.stage is not Stage.ENDED)
        if (session := state.session) is not None:
            session.calls[state] = None
        if tasks is not None:
            self._take_tasks(state, tasks)
        if self.refusal is not None and (self.is_halted or not state.is_nested):
            self._cut_short(state, ())
        elif session is not None and not (session.is_open and session.fault is None):
            closed = DataProtoError(f"The session of {state.rules.method} is closed.")
            self._end(state, session.fault.anew() if session.fault else Fault(closed))
        elif state.outlives_a_worker:
            self.wants_replacement = True

    def inputs_ready(self, state: CallState) -> None:
        if state.stage is Stage.AWAITING_INPUTS:
            self.unsent.move(state, Stage.AWAITING_PLAN)

    def planned(self, state: CallState, tasks: Tasks) -> None:
        if state.stage is Stage.PLANNING:
            self._take_tasks(state, tasks)

    def fell_back(self, piece: Piece, answer: Answer) -> None:
        self._finish_piece(piece, answer)

    def fail(self, state: CallState, fault: Fault) -> None:
        self._end(state, fault)

    def cancel(self, state: CallState, running: bool = False, fault: Fault | None = None) -> bool:
        """End the call if some of it has yet to start, or with `running` if it is a queue's.

        A piece on several ranks is not interrupted, since they could stop in different collectives.
        """
        if state.recipient.is_done:
            return False
        if state.stage is Stage.SENT:
            has_retries = any(piece.state is state for piece in self.retries)
            if not ((running or has_retries) if state.rules.slots else self._withdraw(state)):
                return False
        self._end(state, fault or _cancelled(state))
        for attempt in state.attempts if running and state.rules.is_async else ():
            if len(attempt.tasks) == 1 and not attempt.is_given_up:
                attempt.is_given_up = True  # Its failure will be nobody's fault.
                self._effects.interrupt(min(attempt.tasks), attempt.number)
        return True

    def answered(self, rank: int, number: int, answer: Answer) -> None:
        worker, attempt = self.workers[rank], self.attempts.get(number)
        if attempt is None or attempt not in worker.running or self.is_halted:
            return
        state, reply = attempt.state, answer.reply
        worker.end(attempt)
        worker.is_irreplaceable |= reply.has_stepped
        worker.is_irreplaceable |= reply.in_process_group and self._group.replicas is None
        attempt.waiting.remove(rank)
        if isinstance(reply.result, Failure):
            attempt.failures[rank] = reply.result
            worker.failed.append(attempt)
            if reply.result.wrote_to_store:
                state.recipient.spoil_inputs()
        elif rank in attempt.collectors:
            self._collect(attempt, rank, answer)
        if not attempt.waiting:
            self._conclude(attempt)
        elif attempt.failures and attempt not in self.stragglers:
            self.stragglers[attempt] = None
            self._deadlines.set(attempt, self.now + GRACE_SECONDS)
        if state.bundled and worker.running and (first := next(iter(worker.running))).is_bundled:
            worker.running[first] = self.now  # The next piece of the bundle has begun.
            self._deadlines.start(first, self.now)
            self._unbundle(first)
        self._send_held(rank)

    def handed_back(self, rank: int, numbers: Iterable[int]) -> None:
        """A piece of the worker's bundle has been slow, so it will not begin these."""
        for attempt in reversed([self.attempts[each] for each in numbers if not self.is_halted]):
            self.workers[rank].end(attempt)
            self._put_back(attempt)
        self._send_held(rank)

    # Events of sessions

    def open_session(self, session: SessionState) -> None:
        self.sessions[session], self.wants_replacement = None, True
        self.unsent.add(session)
        session.rank = self._router.rank_for(session.mesh or self.replicas)
        self.workers[session.rank].sessions[session] = None

    def close_session(self, session: SessionState) -> None:
        session.is_open = False
        if not session.calls and session in self.sessions:
            del self.sessions[session]
            self._router.remove(session)
            self.unsent.remove(session)
            session.node.finish()

    def add_gate(self, gate: Gate) -> None:
        insert(self.unsent.gates, gate)

    def remove_gate(self, node: Node) -> None:
        self.unsent.gates = [each for each in self.unsent.gates if each.node is not node]

    # Sending

    def advance(self) -> None:
        """Start all that may start."""
        while not self.is_halted:
            if state := self.unsent.next_to_plan():
                self.unsent.move(state, Stage.PLANNING)
                state.recipient.start_planning()
            elif not (
                self._send_a_retry() or self._send_an_ordinary_call() or self._send_a_piece()
            ):
                return

    def earlier_replay(self, state: CallState) -> CallState | None:
        """A call with a batch reaches every rank or none, so it awaits the outcome of a load."""
        earlier = self.sent if state.tasks.has_batch else ()
        return next((each for each in earlier if each.rules.replay), None)

    def _take_tasks(self, state: CallState, tasks: Tasks) -> None:
        state.inputs, rules = (), state.rules
        if rules.slots:  # Each piece has its message, which is freed as the piece finishes.
            state.unsent.extend([Piece(state, task, tasks.messages[task]) for task in tasks.pieces])
            state.unfinished, tasks = len(state.unsent), tasks._replace(messages=())
            pinned_to = state.session.rank if state.session and state.is_pinned else None
            state.room = rules.key, rules.slots, rules.mesh, rules.priority, pinned_to
        state.tasks = tasks
        self.unsent.move(state, Stage.READY)
        if not (state.unfinished or tasks.messages):
            self._end(state, None)

    def _objection(self, state: CallState) -> Fault | None:
        """Why a call whose turn has come must not run, if it must not."""
        rules, tasks = state.rules, state.tasks
        if rules.is_internal:
            return None
        if self.undeclared and state.outlives_a_worker:
            return faults.undeclared(self.undeclared)
        if self.wants_replacement and _is_undeclared(state) and tasks.tensors is not None:
            return faults.undeclared(rules.method)
        if rules.replay and tasks.world_size is not None:
            if not all(each.is_draining for each in self.workers[tasks.world_size :]):
                message = f"{rules.method} would not reach the replicas that are being added."
                return Fault(DataProtoError(f"{message} Call it again after resize() returns."))
        return self._replays.lacking_for(state) if rules.slots or tasks.has_batch else None

    def _send_an_ordinary_call(self) -> bool:
        if (state := self.unsent.next_ordinary()) is None:
            return False
        if state.fault is not None:
            self._replays.fail(state, state.fault)
            self._remove(state, state.fault)
            return True
        # Stragglers may be in a collective, which this call's would be paired with.
        is_stuck = self.stragglers and self._group.replicas is None
        start = self.workers[0].start
        if is_stuck or (start and start.is_of_the_group) or self.earlier_replay(state):
            return False
        if fault := self._objection(state):
            self._end(state, fault)
            return True
        self.unsent.move(state, Stage.SENT)
        if state.is_doomed:
            self._end(state, _cancelled(state))
        else:
            self._deal_out(state)
        return True

    def _deal_out(self, state: CallState) -> None:
        """Each rank holds the call until its turn. A `replay` call ends without newcomers."""
        tasks, is_repeated = state.tasks_by_rank(), state.rules.replay is True
        if is_repeated and state.tasks.is_by_rank:
            tasks = {r: task for r, task in tasks.items() if not self.workers[r].start} or tasks
        state.number, self.sent[state] = next(self._numbers), None
        if state.rules.replay:
            self._replays.add(state)
        collectors = {replica.collector for replica in state.tasks.replicas}
        attempts = [self._attempt(state, each, set(collectors)) for each in self._peers(tasks)]
        state.unfinished = len(attempts)
        for replica in self.replicas if is_repeated else ():
            attempts += () if replica.ranks[0] in tasks else self._repeats(state, replica.ranks)
        state.recipient.was_sent()
        for attempt in attempts:
            self._hold(attempt, attempt.tasks)
        for rank in range(len(self.workers)):
            self._send_held(rank)

    def _peers(self, tasks: dict[int, int]) -> list[dict[int, int]]:
        """The tasks by rank, in a dict for each set of ranks that may share a collective."""
        if self._group.replicas is None:
            return [tasks] if tasks else []
        by_replica = itertools.groupby(tasks.items(), lambda item: item[0] // self._group.size)
        return [dict(items) for _, items in by_replica]

    def _repeats(self, state: CallState, ranks: Iterable[int]) -> list[Attempt]:
        own = state.tasks_by_rank()
        tasks = {r: own.get(r, 0) for r in ranks if r in own or state.tasks.is_for_all}
        return [self._attempt(state, each, set(), is_repeat=True) for each in self._peers(tasks)]

    def _attempt(
        self,
        state: CallState,
        tasks: dict[int, int],
        collectors: set[int | None],
        piece: Piece | None = None,
        is_repeat: bool = False,
    ) -> Attempt:
        number = next(self._numbers)
        attempt = Attempt(number, state, tasks, collectors, set(tasks), 0, piece, is_repeat)
        self.attempts[number], state.attempts[attempt] = attempt, None
        return attempt

    def _hold(self, attempt: Attempt, ranks: Iterable[int]) -> None:
        for rank in ranks:
            attempt.held += 1
            self.workers[rank].held.append(attempt)

    def _send_held(self, rank: int) -> None:
        worker = self.workers[rank]
        if self.is_halted or (worker.start and not worker.start.has_processes):
            return
        while worker.held and not worker.in_the_way(worker.held[0]):
            attempt = worker.held.popleft()
            attempt.held -= 1
            if not (
                attempt.held or attempt.failures
            ):  # Until now it may have waited for this rank.
                self._deadlines.start(attempt, self.now)
            self._send(attempt, rank)

    def _send_a_retry(self) -> bool:
        for piece in self.retries:
            if fault := self._objection(piece.state):
                self._end(piece.state, fault)
                return True
            if replica := self._router.replica_for(piece, self.now):
                self.retries.remove(piece)
                self._give_out(piece, replica)
                return True
        return False

    def _send_a_piece(self) -> bool:
        for state in self.unsent.next_queued():
            if fault := self._objection(state):
                self._end(state, fault)
                return True
            if state.unsent and (replica := self._router.replica_for(state.unsent[0], self.now)):
                attempt = self._give_out(state.unsent.popleft(), replica)
                for _ in range(self._followers(attempt) if state.unsent else 0):
                    self._give_out(state.unsent.popleft(), replica, is_bundled=True)
                self._note_if_sent(state)
                return True
        return False

    def _followers(self, first: Attempt) -> int:
        """How many more pieces wait behind this one on its worker, to share its message."""
        state = first.state
        if not self._group.takes_bundles or len(first.tasks) > 1 or state.session or first.is_trial:
            return 0
        share = len(state.unsent) // (2 * len(self.replicas))  # The last ones go singly.
        return min(share, state.bundle_size - 1)

    def _give_out(self, piece: Piece, replica: Replica, is_bundled: bool = False) -> Attempt:
        state, tasks = piece.state, dict.fromkeys(replica.ranks, piece.task)
        attempt = self._attempt(state, tasks, {replica.collector}, piece)
        attempt.is_alone = piece.runs_alone
        if is_bundled:
            attempt.is_bundled, state.bundled = True, state.bundled + 1
        else:
            self._deadlines.start(attempt, self.now)
        if state.session is not None:
            state.session.pieces_sent += 1
        for rank in tasks:
            worker = self.workers[rank]
            worker.last_piece = attempt.number
            attempt.is_trial |= self._router.is_a_trial(worker)
            self._send(attempt, rank)
        return attempt

    def _send(self, attempt: Attempt, rank: int) -> None:
        state, piece = attempt.state, attempt.piece
        self.workers[rank].begin(attempt, self.now)
        message = piece.message if piece else state.tasks.messages[attempt.tasks[rank]]
        envelope = Envelope(
            attempt.number, rank in attempt.collectors, piece.failures if piece else 0
        )
        self._effects.send(rank, envelope, message, state.rules)

    def _note_if_sent(self, state: CallState) -> None:
        """A bundled piece may come back, so later ordinary calls wait until it has begun."""
        if state.stage is Stage.READY and not (state.unsent or state.bundled):
            self.unsent.move(state, Stage.SENT)
            state.recipient.was_sent()

    def _unbundle(self, attempt: Attempt) -> None:
        attempt.is_bundled = False
        attempt.state.bundled -= 1
        self._note_if_sent(attempt.state)

    def _put_back(self, attempt: Attempt) -> None:
        """A piece has not begun, so it goes elsewhere at no cost."""
        state, piece = attempt.state, attempt.piece
        assert piece is not None
        if state.session is not None:
            state.session.pieces_sent -= 1
        if attempt.is_bundled and state.stage is not Stage.ENDED:
            state.unsent.appendleft(piece)
            state.bundle_size = 1
        elif not attempt.is_given_up:
            self._run_again(piece)
        self._forget(attempt)

    # Ending

    def _collect(self, attempt: Attempt, rank: int, answer: Answer) -> None:
        state, reply = attempt.state, answer.reply
        attempt.collectors.remove(rank)
        if attempt.piece is not None:
            attempt.answer = answer
            state.bundle_size = _bundle_size(state.tasks, reply) if state.unsent else 1
        elif state.stage is not Stage.ENDED:
            state.has_value |= not returned_none(reply)
            state.recipient.accept(attempt.tasks[rank], answer, 0)

    def _conclude(self, attempt: Attempt) -> None:
        """Every rank has answered."""
        state, piece = attempt.state, attempt.piece
        if attempt.failures:
            self.stragglers.pop(attempt, None)
            attempt.deadline = None
            self._give_up(attempt)
            return
        self._forget(attempt)
        for rank in () if attempt.is_repeat else attempt.tasks:
            self.workers[rank].losses = 0
        if attempt.is_repeat:
            self._serve_if_caught_up(attempt.tasks)
        elif piece is not None and attempt.answer is not None:
            self._finish_piece(piece, attempt.answer)
            if not state.rules.is_internal:
                self._replace_broken(self._router.record_success(attempt, piece), state)
        else:
            state.unfinished -= 1
            state.has_succeeded |= bool(attempt.tasks)
            if not state.unfinished:
                self._end(state, None)
            elif state.rules.replay:
                self._judge_replay(state)

    def _give_up(self, attempt: Attempt) -> None:
        """It has failed, and its other ranks have answered or have had their grace."""
        state, piece, is_new = attempt.state, attempt.piece, not attempt.is_given_up
        attempt.is_given_up, fault = True, faults.failed(state.rules.method, attempt.failures)
        if fault.failure is not None and fault.failure.cause is Cause.INTERRUPTED:
            faults.blame(fault.error).note_known(self.now)  # The user has had the Ctrl-C.
        if attempt.is_repeat:
            self._repeat_failed(attempt, fault)
        elif state.rules.replay is True and self._group.replicas and state in self.sent:
            self._judge_replay(state)
        else:
            if is_new and piece is not None:
                piece.runs_alone = False
                if not state.rules.is_internal:
                    self._router.record_failure(attempt, piece)
                self._charge(piece, fault)
            elif is_new:
                self._end(state, fault)
            if not attempt.waiting:
                self._forget(attempt)

    def _forget(self, attempt: Attempt) -> None:
        if self.attempts.pop(attempt.number, None) is None:
            return
        del attempt.state.attempts[attempt]
        self.stragglers.pop(attempt, None)
        if attempt.is_bundled:
            self._unbundle(attempt)
        for rank in attempt.failures:
            if attempt in self.workers[rank].failed:
                self.workers[rank].failed.remove(attempt)
                self._send_held(rank)

    def _withdraw(self, state: CallState) -> bool:
        """Take back an ordinary call that has had its turn, unless some rank has begun it."""
        if state.has_succeeded or any(each.has_begun for each in state.attempts):
            return False
        self._replays.remove(state)
        self._drop_held(list(state.attempts))
        state.number = -1
        return True

    def _drop_held(self, attempts: Collection[Attempt]) -> None:
        for attempt in attempts:
            self._forget(attempt)
            for rank in attempt.tasks:
                self.workers[rank].held.remove(attempt)
        for attempt in attempts:
            self._serve_if_caught_up(attempt.tasks)
            for rank in attempt.tasks:
                self._send_held(rank)

    def _charge(self, piece: Piece, fault: Fault) -> None:
        """The piece has used up a try."""
        state, fault = piece.state, fault._replace(piece=piece.task)
        piece.failures += 1
        if piece.failures <= state.rules.retries and not state.is_pinned:
            piece.retries += 1
            self._run_again(piece)
        elif not state.rules.has_fallback:
            self._end(state, fault)
        elif state.stage is not Stage.ENDED:
            state.recipient.fall_back(piece, piece.message, fault)

    def _run_again(self, piece: Piece) -> None:
        if piece.state.stage is not Stage.ENDED:
            piece.patient_until = self.now + PATIENCE_SECONDS
            self.retries.append(piece)

    def _finish_piece(self, piece: Piece, answer: Answer) -> None:
        if (state := piece.state).stage is not Stage.ENDED:
            state.recipient.accept(piece.task, answer, piece.retries)
            state.unfinished -= 1
            if not state.unfinished:
                self._end(state, None)

    def _end(self, state: CallState, fault: Fault | None) -> None:
        if state.stage is Stage.ENDED:
            return
        if state.rules.replay and fault and not isinstance(fault.error, CancelledError):
            faults.blame(fault.error)
            if state.stage is not Stage.SENT:  # The workers lack its state from its turn on.
                state.fault = state.fault or fault.anew()
                self.unsent.move(state, Stage.READY)
                state.recipient.end(fault)
                return
            self._replays.fail(state, fault)
        elif state.number >= 0 and _is_undeclared(state):
            if state.tasks.tensors is not None or not (fault or state.has_value):
                self.undeclared = state.rules.method
                if self.wants_replacement:
                    fault = fault or faults.undeclared(self.undeclared)
        self._remove(state, fault)

    def _remove(self, state: CallState, fault: Fault | None) -> None:
        self.unsent.move(state, Stage.ENDED)
        del self.calls[state]
        state.inputs = state.dependents = ()
        state.unsent.clear()
        if self.retries:
            self.retries = [piece for piece in self.retries if piece.state is not state]
        if (session := state.session) is not None:
            del session.calls[state]
            if not session.is_open:
                self.close_session(session)
        if state in self.sent:
            del self.sent[state]
            self._prune_replays()
        state.recipient.end(fault or (_cancelled(state) if state.is_doomed else None))

    def _prune_replays(self) -> None:
        """Newcomers skip the repeats that have failed, or that later ones have covered."""
        held = {each: None for worker in self.workers for each in worker.held}
        # A call with `overlap` may run for good, and a successor does not run it again.
        owed = [e for e in self.sent if not e.rules.overlap] + [e.state for e in held]
        self._replays.prune([each.number for each in owed if not each.rules.replay])
        needed = set(self._replays.repeatable())
        repeats = (each for each in held if each.is_repeat and not each.has_begun)
        self._drop_held([each for each in repeats if each.state not in needed])

    def _cut_short(self, state: CallState, spoiled: Collection[Attempt]) -> None:
        """End a call of a group that refuses calls.

        A `replay` call is still made after a restart, or the new workers would have an older state
        than the driver has sent. One that is among the `spoiled` may be what broke the group.
        """
        assert self.refusal is not None
        fault = self.refusal.of(state.rules.method)
        own = [each for each in state.attempts if each.is_ordinary]
        if state.rules.replay is not True or any(a in spoiled or a.failures for a in own):
            self._end(state, fault)
        elif state.stage is Stage.SENT:
            self._remove(state, fault)
        else:
            state.recipient.end(fault)

    # What becomes of workers, which `Schedule` decides

    @abstractmethod
    def _serve_if_caught_up(self, ranks: Iterable[int]) -> None: ...

    @abstractmethod
    def _repeat_failed(self, attempt: Attempt, fault: Fault) -> None: ...

    @abstractmethod
    def _judge_replay(self, state: CallState) -> None: ...

    @abstractmethod
    def _replace_broken(self, ranks: Iterable[int], refuted_by: CallState) -> None: ...


def _bundle_size(tasks: Tasks, reply: Reply) -> int:
    if tasks.piece_bytes is None or reply.small_body is None:
        return 1
    fewest, most = BUNDLE_SIZES
    by_bytes = BUNDLE_BYTES // max(tasks.piece_bytes, len(reply.small_body), 1)
    return max(min(int(BUNDLE_SECONDS / (reply.seconds + 1e-9)), max(by_bytes, fewest), most), 1)


def _cancelled(state: CallState) -> Fault:
    return Fault(CancelledError(f"{state.rules.method} was cancelled."))


def _is_undeclared(state: CallState) -> bool:
    """Whether it is of the kind that may set state, and its method does not say if it does."""
    rules = state.rules
    return rules.replay is None and not (rules.slots or rules.is_internal or state.tasks.has_batch)
