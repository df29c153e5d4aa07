"""What a call is waiting for: a schedule's edges in the graph of waits."""

from collections.abc import Iterable

from controller.control.graph import Blockers, Node
from controller.errors import name_ranges
from controller.scheduling.records import Attempt, CallState, Stage
from controller.scheduling.schedule import Schedule
from controller.scheduling.unsent import Ahead
from controller.scheduling.workers import WorkerState, is_blocking


def blockers(schedule: Schedule, state: CallState) -> Blockers:
    ranks, (awaited, nodes) = running_ranks(schedule, state), waits_for(schedule, state)
    words = [f"is on {name_ranges(ranks)}"] * bool(ranks) + [f"waits for {awaited}"] * bool(awaited)
    return Blockers(" and ".join(words) or "has ended", nodes)


def running_ranks(schedule: Schedule, state: CallState) -> list[int]:
    ranks = {(rank, each) for each in state.attempts for rank in each.waiting}
    return sorted({rank for rank, each in ranks if each in schedule.workers[rank].running})


def waits_for(schedule: Schedule, state: CallState) -> Blockers:
    """What the part of the call that has not begun waits for. With none, the words are empty."""
    if state.stage is Stage.ENDED:
        return Blockers("")
    if state.stage is Stage.SENT:
        return _after_its_turn(schedule, state)
    ahead = _nodes(schedule.unsent.ahead_of(state))
    if inputs := [each.recipient for each in state.inputs if not each.recipient.is_done]:
        names = ", ".join(dict.fromkeys(each.name for each in inputs))
        return Blockers(f"the result of {names}", [*inputs, *ahead])
    if state.stage is not Stage.READY:
        if planning := _nodes(schedule.unsent.planning_before(state)):
            return Blockers(f"the arguments of {planning[0].name} to be split", planning + ahead)
        return Blockers("its arguments to be split, on the driver", ahead)
    if ahead:
        is_a_call = isinstance(next(schedule.unsent.ahead_of(state)), CallState)
        return Blockers("an earlier call of " * is_a_call + ahead[0].name, ahead)
    if state.rules.slots:
        return _for_room(schedule, state, "a free slot")
    if load := schedule.earlier_replay(state):
        return Blockers(f"an earlier call of {load.recipient.name}", [load.recipient])
    if ranks := sorted({rank for each in schedule.stragglers for rank in each.waiting}):
        return Blockers(f"{name_ranges(ranks)} to leave a call that has failed")
    return Blockers("the workers to start")


def _after_its_turn(schedule: Schedule, state: CallState) -> Blockers:
    if any(piece.state is state for piece in schedule.retries):
        return _for_room(schedule, state, "a worker for a retry")
    for attempt in state.attempts:
        for rank in sorted(attempt.waiting) if attempt.held and attempt.is_ordinary else ():
            if attempt in (worker := schedule.workers[rank]).held:
                return _on_a_worker(rank, worker, attempt)
    if any(each.waiting for each in state.attempts if not each.is_repeat):
        return Blockers("")
    return Blockers("its fallback, on the driver")


def _for_room(schedule: Schedule, state: CallState, words: str) -> Blockers:
    ranks = range(len(schedule.workers))
    if state.session is not None and state.is_pinned:
        ranks = ranks[state.session.rank :][:1]
        words += f" on rank {ranks[0]}"
    for rank in ranks:
        worker = schedule.workers[rank]
        if not (worker.start or worker.held or any(map(_is_ordinary_and_blocking, worker.running))):
            oldest = [each.state.recipient for each in worker.running if each.state is not state]
            return Blockers(words, oldest[:1])
    return _on_a_worker(ranks[0], schedule.workers[ranks[0]], None)


def _on_a_worker(rank: int, worker: WorkerState, held: Attempt | None) -> Blockers:
    """What keeps a `held` call, or else a piece, from starting there."""
    if worker.start:
        return Blockers(f"rank {rank} to start")
    first = worker.held[0] if worker.held else next(filter(is_blocking, worker.running))
    other = (worker.in_the_way(first) if first is held else first) or first
    rules, node = other.state.rules, other.state.recipient
    if other in worker.failed:
        words = f"the other ranks of {node.name}, which has failed on rank {rank}"
    elif other.piece is not None:
        words = f"earlier pieces of {node.name} on rank {rank}"
        words += ". If they are paused until it has run, give it priority=1" * rules.is_async
    else:
        words = f"an earlier call of {node.name} on rank {rank}"
        if rules.is_async and not rules.replay and other in worker.running:
            words += ". If later work may run beside that method, register it with overlap=True"
    return Blockers(words, [node])


def _is_ordinary_and_blocking(attempt: Attempt) -> bool:
    return attempt.piece is None and is_blocking(attempt)


def _nodes(entries: Iterable[Ahead]) -> list[Node]:
    return [each.recipient if isinstance(each, CallState) else each.node for each in entries]
