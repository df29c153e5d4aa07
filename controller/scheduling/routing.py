"""Which worker gets a piece or a session, and what each try tells of its worker's health."""

import itertools
import logging
from collections.abc import Collection, Iterable, Sequence

from controller.scheduling.health import SICK_AFTER, Try
from controller.scheduling.records import Attempt, Piece, Replica, SessionState
from controller.scheduling.workers import WorkerState

_log = logging.getLogger("controller")


class Router:
    """`workers` and `stragglers` are the schedule's own, and change under it."""

    def __init__(
        self, name: str, workers: Sequence[WorkerState], stragglers: Collection[Attempt]
    ) -> None:
        self._name, self._workers, self._stragglers = name, workers, stragglers
        self._successes, self._sessions = 0, itertools.count()

    # Choosing

    def replica_for(self, piece: Piece, now: float) -> Replica | None:
        """The replica to send the piece to, or None if it must wait."""
        state, replicas = piece.state, piece.state.replicas
        if (session := state.session) is not None:
            home = _replica_with(session.rank, replicas)
            is_kept = session.spec.is_stateful or self._may_stay(session, piece, home)
            if is_kept and self._has_room(home, piece):
                return home
            if session.spec.is_stateful:
                return None
        free: Sequence[Replica] = [each for each in replicas if self._has_room(each, piece)]
        if not free:
            return None
        if not piece.failed_on:
            free = self._fit_for_new_work(free, replicas)
        elif now < piece.choosy_until:
            least = min(self._doubts(each, piece) for each in replicas)
            free = [each for each in free if self._doubts(each, piece) == least]
        if not free:
            return None
        chosen = min(free, key=self._load)
        if not piece.failed_on:
            self._note_new_work(chosen)
        if session is not None:
            self._move(session, chosen.ranks[0])
        return chosen

    def rank_for(self, places: Sequence[Replica]) -> int:
        """Of the healthy replicas, the one with the fewest sessions."""

        def load(replica: Replica) -> tuple[int, ...]:
            first = self._workers[replica.ranks[0]]
            sessions = sum([len(self._workers[rank].sessions) for rank in replica.ranks])
            return first.is_new, sessions, first.health.failures > 0, first.last_session

        chosen = min(self._fit_for_new_work(places, places) or places, key=load)
        self._note_new_work(chosen)
        self._workers[chosen.ranks[0]].last_session = next(self._sessions)
        return chosen.ranks[0]

    # Learning from tries. A stateful session is one try, or its `open` would hide a broken `step`.

    def is_a_trial(self, rank: int) -> bool:
        """Whether it is sick, and a peer has succeeded since it last failed."""
        health = self._workers[rank].health
        return health.is_sick and self._successes > health.last_failure

    def record_failure(self, attempt: Attempt, piece: Piece) -> None:
        session = piece.state.session
        if session is not None and session.spec.is_stateful:
            if session.has_failed:
                return
            session.has_failed = True
        for rank in attempt.failures:
            health = self._workers[rank].health
            if_sick = Try.TRIAL if attempt.is_trial else Try.NOTHING
            piece.failed_on[health] = if_sick if health.is_sick else Try.FLUKE
            health.fail(self._successes)
        is_open = session is not None and session in self._workers[session.rank].sessions
        if session is not None and is_open and not session.spec.is_stateful:
            others = [r for r in session.spec.places if attempt.failures.keys().isdisjoint(r.ranks)]
            if healthy := [each for each in others if not self._is_sick(each)]:
                self._move(session, self.rank_for(healthy))

    def record_success(self, attempt: Attempt, piece: Piece) -> list[int]:
        """Returns the ranks that this shows to be broken."""
        if piece.state.is_pinned:
            return []
        self._succeed(attempt.tasks)
        if not piece.failed_on:
            return []
        for health, kind in piece.failed_on.items():
            health.flukes += kind is Try.FLUKE
            health.refuted += kind is Try.TRIAL and health.is_sick
        peers = [worker.health for worker in self._workers]
        suspects = [(rank, each) for rank, each in enumerate(peers) if each in piece.failed_on]
        return [rank for rank, health in suspects if health.is_broken(peers)]

    def close(self, session: SessionState) -> None:
        if session in (sessions := self._workers[session.rank].sessions):  # Else it was lost.
            del sessions[session]
            if session.spec.is_stateful and session.pieces_sent and not session.has_failed:
                self._succeed(_replica_with(session.rank, session.spec.places).ranks)

    # Private

    def _succeed(self, ranks: Iterable[int]) -> None:
        self._successes += 1
        for rank in ranks:
            self._workers[rank].health.succeed()

    def _move(self, session: SessionState, rank: int) -> None:
        del self._workers[session.rank].sessions[session]
        self._workers[rank].sessions[session] = None
        session.rank = rank

    def _has_room(self, replica: Replica, piece: Piece) -> bool:
        ranks = replica.ranks
        if len(ranks) == 1:
            return self._workers[ranks[0]].has_room(piece)
        # Its ranks may be in a collective of a call that has failed.
        return all(self._workers[rank].has_room(piece) for rank in ranks) and all(
            each.tasks.keys().isdisjoint(ranks) for each in self._stragglers
        )

    def _load(self, replica: Replica) -> tuple[int, int]:
        """The work under way. A tie goes to the worker that has waited longest for a piece."""
        first = self._workers[replica.ranks[0]]
        return len(first.running), first.last_piece

    def _may_stay(self, session: SessionState, piece: Piece, home: Replica) -> bool:
        # A session that was opened on a sick worker is that worker's trial.
        return not piece.failed_on and not (session.pieces_sent and self._is_sick(home))

    def _is_sick(self, replica: Replica) -> bool:
        return any(self._workers[rank].health.is_sick for rank in replica.ranks)

    def _is_stuck(self, replica: Replica) -> bool:
        return any(not each.waiting.isdisjoint(replica.ranks) for each in self._stragglers)

    def _fit_for_new_work(
        self, free: Sequence[Replica], replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """A sick worker is left out until its next trial, unless no healthy one is left."""
        fit = [each for each in free if not self._rests(each)]
        if len(fit) < len(free) and all(self._is_sick(r) or self._is_stuck(r) for r in replicas):
            return free
        return fit

    def _rests(self, replica: Replica) -> bool:
        for rank in replica.ranks:
            health = self._workers[rank].health
            if health.failures >= SICK_AFTER and self._successes < health.next_trial:
                return True
        return False

    def _note_new_work(self, replica: Replica) -> None:
        for rank in replica.ranks:
            health = self._workers[rank].health
            if health.is_sick and self._successes >= health.next_trial:
                health.begin_trial(self._successes)
                if health.trials == 2:  # By now it has failed once more after a peer's success.
                    _log.warning(
                        "Rank %d of %s has failed its last %d tries, while others succeed. It gets "
                        "ever fewer pieces and sessions, until one succeeds.",
                        *(rank, self._name, health.failures),
                    )

    def _doubts(self, replica: Replica, piece: Piece) -> tuple[bool, ...]:
        """Reasons to expect that a retry would fail there too, the weightiest first."""
        healths = [self._workers[rank].health for rank in replica.ranks]
        has_failed_it = any(each in piece.failed_on for each in healths)
        has_just_failed = any(each.failures for each in healths)
        is_sick = any(each.is_sick for each in healths)
        return self._is_stuck(replica), has_failed_it or has_just_failed, is_sick, has_failed_it


def _replica_with(rank: int, replicas: Sequence[Replica]) -> Replica:
    if rank < len(replicas) and rank in replicas[rank].ranks:  # With no mesh, it always is.
        return replicas[rank]
    return next(each for each in replicas if rank in each.ranks)
