"""Which worker gets a piece or a session, and the circuit breaker that spares a sick one.

A worker whose last three tries have failed is *sick*. It gets a piece or a session only as a
*trial*, after ever more successes of its peers, and one success makes it healthy again. It is
*broken* once other workers have finished the pieces of several trials that it failed. So neither
bad pieces nor an outage of all workers break one.
"""

import itertools
import logging
from collections.abc import Collection, Iterable, Sequence

from controller.scheduling.records import Attempt, Breaker, Piece, Replica, SessionState
from controller.scheduling.workers import WorkerState

_log = logging.getLogger("controller")
SICK_AFTER = 3  # failed tries in a row
BROKEN_AFTER = 5  # refuted trials
_LONGEST_PAUSE = 1024  # successes of its peers, between two trials


def is_sick(worker: WorkerState) -> bool:
    return worker.breaker.failures >= SICK_AFTER


class Router:
    """The collections are the schedule's own, and change under it."""

    def __init__(
        self,
        name: str,
        workers: Sequence[WorkerState],
        replicas: Sequence[Replica],
        stragglers: Collection[Attempt],
    ) -> None:
        self._name, self._workers, self._replicas = name, workers, replicas
        self._stragglers = stragglers
        self._successes, self._sessions = 0, itertools.count()

    # Choosing

    def replica_for(self, piece: Piece, now: float) -> Replica | None:
        """The replica to send the piece to, or None if it must wait."""
        replicas, session = piece.state.tasks.replicas or self._replicas, piece.state.session
        if session is not None:
            home = _replica_with(session.rank, replicas)
            is_kept = session.is_stateful or self._may_stay(session, piece, home)
            if is_kept and self._has_room(home, piece):
                return home
            if session.is_stateful:
                return None
        if not (free := self._staying([r for r in replicas if self._has_room(r, piece)])):
            return None
        if not piece.failed_on:
            free = self._fit_for_new_work(free, replicas)
        elif now < piece.patient_until:
            least = min(self._doubts(each, piece) for each in self._staying(replicas))
            free = [each for each in free if self._doubts(each, piece) == least]
        if not free:
            return None
        chosen = min(free, key=self._load)
        if not piece.failed_on:
            self._note_new_work(chosen)
        if session is not None:
            self._move(session, chosen.ranks[0])
        return chosen

    def rank_for(self, replicas: Sequence[Replica]) -> int:
        """For a session: of the healthy replicas that serve, the one with the fewest sessions."""

        def load(replica: Replica) -> tuple[int, ...]:
            first = self._workers[replica.ranks[0]]
            newness = 1 + first.is_joining if first.start else 0
            return newness, len(first.sessions), first.breaker.failures > 0, first.last_session

        replicas = self._staying(replicas)
        chosen = min(self._fit_for_new_work(replicas, replicas) or replicas, key=load)
        self._note_new_work(chosen)
        self._workers[chosen.ranks[0]].last_session = next(self._sessions)
        return chosen.ranks[0]

    # Learning from tries. A stateful session is one try, or its `open` would hide a broken `step`.

    def is_a_trial(self, worker: WorkerState) -> bool:
        return worker.breaker.trials > 0 and not all(map(is_sick, self._workers))

    def record_failure(self, attempt: Attempt, piece: Piece) -> None:
        session = piece.state.session
        if session is not None and session.is_stateful:
            if session.has_failed:
                return
            session.has_failed = True
        for rank in attempt.failures:
            breaker = self._workers[rank].breaker
            breaker.failures += 1
            breaker.next_trial = max(breaker.next_trial, self._successes + 1)
            piece.failed_on += (breaker,)
            piece.failed_trials += (breaker,) * attempt.is_trial
        is_placed = session is not None and session in self._workers[session.rank].sessions
        if session is not None and is_placed and not session.is_stateful:
            replicas = self._staying(session.mesh or self._replicas)
            others = [each for each in replicas if attempt.failures.keys().isdisjoint(each.ranks)]
            if healthy := [each for each in others if not self._is_sick(each)]:
                self._move(session, self.rank_for(healthy))

    def record_success(self, attempt: Attempt, piece: Piece) -> list[int]:
        """Returns the ranks that this shows to be broken."""
        if piece.state.is_pinned:
            return []
        self._succeed(attempt.tasks)
        if not piece.failed_trials:
            return []
        for breaker in piece.failed_trials:
            breaker.refuted += 1
        ranks = enumerate(self._workers)
        return [rank for rank, worker in ranks if worker.breaker.refuted >= BROKEN_AFTER]

    def remove(self, session: SessionState) -> None:
        if session.fault is None:  # Otherwise it was lost with its worker.
            del self._workers[session.rank].sessions[session]
            if session.is_stateful and session.pieces_sent and not session.has_failed:
                self._succeed(_replica_with(session.rank, session.mesh or self._replicas).ranks)

    # Private

    def _succeed(self, ranks: Iterable[int]) -> None:
        self._successes += 1
        for worker in map(self._workers.__getitem__, ranks):
            if worker.breaker.failures:
                worker.breaker = Breaker()

    def _move(self, session: SessionState, rank: int) -> None:
        del self._workers[session.rank].sessions[session]
        self._workers[rank].sessions[session] = None
        session.rank = rank

    def _staying(self, replicas: Sequence[Replica]) -> Sequence[Replica]:
        if not self._workers[-1].is_draining:
            return replicas
        return [each for each in replicas if not self._workers[each.ranks[0]].is_draining]

    def _has_room(self, replica: Replica, piece: Piece) -> bool:
        ranks = replica.ranks
        if len(ranks) == 1:
            return self._workers[ranks[0]].has_room(piece)
        has_room = all(self._workers[rank].has_room(piece) for rank in ranks)
        # Its ranks may be in a collective of a call that has failed.
        return has_room and all(each.tasks.keys().isdisjoint(ranks) for each in self._stragglers)

    def _load(self, replica: Replica) -> tuple[int, int]:
        """The work under way. A tie goes to the worker that has waited longest for a piece."""
        first = self._workers[replica.ranks[0]]
        return len(first.running), first.last_piece

    def _may_stay(self, session: SessionState, piece: Piece, home: Replica) -> bool:
        # A session that was opened on a sick worker is that worker's trial.
        return not piece.failed_on and not (session.pieces_sent and self._is_sick(home))

    def _is_sick(self, replica: Replica) -> bool:
        return any(is_sick(self._workers[rank]) for rank in replica.ranks)

    def _is_absent(self, replica: Replica) -> bool:
        """Whether it is starting, or still in a call that has failed on other ranks."""
        is_stuck = any(not each.waiting.isdisjoint(replica.ranks) for each in self._stragglers)
        return is_stuck or self._workers[replica.ranks[0]].start is not None

    def _fit_for_new_work(
        self, free: Sequence[Replica], replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """A sick worker is left out until its next trial, unless no healthy one is left."""
        fit = [each for each in free if not self._rests(each)]
        if len(fit) == len(free):
            return free
        staying = self._staying(replicas)
        return free if all(self._is_sick(r) or self._is_absent(r) for r in staying) else fit

    def _rests(self, replica: Replica) -> bool:
        for rank in replica.ranks:
            breaker = self._workers[rank].breaker
            if breaker.failures >= SICK_AFTER and self._successes < breaker.next_trial:
                return True
        return False

    def _note_new_work(self, replica: Replica) -> None:
        for rank in replica.ranks:
            breaker = self._workers[rank].breaker
            if breaker.failures >= SICK_AFTER and self._successes >= breaker.next_trial:
                breaker.trials += 1
                breaker.next_trial = self._successes + min(2**breaker.trials, _LONGEST_PAUSE)
                if breaker.trials == 2:  # By now it has failed once more after a peer's success.
                    _log.warning(
                        "Rank %d of %s has failed its last %d tries, while others succeed. It gets "
                        "ever fewer pieces and sessions, until one succeeds.",
                        *(rank, self._name, breaker.failures),
                    )

    def _doubts(self, replica: Replica, piece: Piece) -> tuple[bool, ...]:
        """Reasons not to send a retry there, the weightiest first."""
        breakers = [self._workers[rank].breaker for rank in replica.ranks]
        has_failed_it = any(each in piece.failed_on for each in breakers)
        has_just_failed = any(each.failures for each in breakers)
        return self._is_absent(replica), has_just_failed, self._is_sick(replica), has_failed_it


def _replica_with(rank: int, replicas: Sequence[Replica]) -> Replica:
    guess = rank // len(replicas[0].ranks)  # With no mesh, it is always right.
    if guess < len(replicas) and rank in replicas[guess].ranks:
        return replicas[guess]
    return next(each for each in replicas if rank in each.ranks)
