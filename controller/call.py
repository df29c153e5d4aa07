"""One call on a group, from its arguments to its result."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from controller import plan
from controller.backend import Handle
from controller.balance import row_costs
from controller.collect import Answers, Value
from controller.crew import Crew, Flight, packed_argument
from controller.custom import CustomSplit
from controller.dispatch import Execute, Options, Send
from controller.future import DataProtoFuture, Job, Outcome, wait
from controller.messages import Place
from controller.outbox import ByRank, Kept, Outbox
from controller.packet import unpack
from controller.sources import Source, check_splittable, common_length, is_batch
from controller.worker import Worker
from dataproto import DataProto, DataProtoError
from dataproto.columns import Key

Arguments = dict[Place, Any]


class Call:
    def __init__(
        self, group: Any, crew: Crew, role: str, method: str, options: Options, arguments: Arguments
    ) -> None:
        crew.check(method)
        self._group, self._crew, self._role, self._method = group, crew, role, method
        self._options, self._arguments = options, arguments
        self._futures = [f for value in arguments.values() for f in self._futures_in(value)]
        self._lazy = [p for p, value in arguments.items() if isinstance(value, DataProtoFuture)]
        self._messages: dict[int, list[Handle]] | None = None
        self._flight: Flight | None = None
        self._custom: CustomSplit | None = None

    def run(self) -> Any:
        self._turn = self._crew.take_turn()
        try:
            self._launch(lazy=False)
            answers = self._land()
        except KeyboardInterrupt:  # It may come between the two.
            if self._flight is not None:
                self._crew.stop_watching(self._flight)
            raise
        if self._options.dispatch._concat and self._options.execute is Execute.ALL:
            return answers.joined()
        return self._collect(answers)

    def submit(self) -> DataProtoFuture:
        job = Job(self._method, self._crew)
        self._turn = self._crew.take_turn()
        try:
            # Whatever happens to the arguments from here on must not reach the workers.
            if self._futures or self._mesh_places() is None:
                self._arguments = {p: self._snapshot(v) for p, v in self._arguments.items()}
            else:
                self._prepare(lazy=True)
                if self._crew.is_next(self._turn):
                    self._launch(lazy=True)
                    job.flight = self._flight
        except BaseException:
            self._crew.end_turn(self._turn)
            raise
        if self._crew.backend.runs_inline:
            self._complete(job)
        else:
            threading.Thread(target=self._complete, args=(job,), daemon=True).start()
        return DataProtoFuture(lambda outcome: outcome, job)

    # Sending

    def _launch(self, lazy: bool) -> None:
        try:
            if self._messages is None:
                self._resolve_futures()
                self._prepare(lazy)
            self._crew.await_turn(self._turn, self._method)
            self._flight = self._crew.launch(self._method, self._messages or {}, self._inputs)
        finally:
            self._crew.end_turn(self._turn)
            self._messages = None

    def _futures_in(self, value: Any) -> list[DataProtoFuture]:
        items = value if self._may_be_by_rank(value) else [value]
        return [item for item in items if isinstance(item, DataProtoFuture)]

    def _may_be_by_rank(self, value: Any) -> bool:
        by_rank = self._options.send in (Send.ITEMS, Send.ITEMS_OR_SAME, Send.CUSTOM)
        return by_rank and type(value) in (list, tuple)

    def _snapshot(self, value: Any, is_item: bool = False) -> Any:
        backend, options = self._crew.backend, self._options
        if isinstance(value, DataProtoFuture):
            return value
        if is_batch(value):
            wanted = [*options.columns, options.balance or ""] if options.columns else None
            return self._crew.store(self._method, value, wanted)
        if self._may_be_by_rank(value) and not is_item:
            return type(value)(self._snapshot(item, is_item=True) for item in value)
        packed = packed_argument(self._method, value)
        needed_here = is_item or options.send not in (Send.ROWS, Send.SAME)
        return unpack(packed) if needed_here else Kept(backend.put(packed))

    def _resolve_futures(self) -> None:
        while self._futures and wait(self._futures, self._crew.poll_seconds):
            self._crew.check(self._method)
        with self._crew.ahead_of(self._turn):  # A future's collect_fn may call this group.
            self._arguments = {p: self._resolved(v) for p, v in self._arguments.items()}

    def _resolved(self, value: Any, is_item: bool = False) -> Any:
        if isinstance(value, DataProtoFuture):
            value = value._result()
        if isinstance(value, Value) or (is_item and isinstance(value, Source)):
            return value.fetch()
        if self._may_be_by_rank(value) and not is_item:
            return type(value)(self._resolved(item, is_item=True) for item in value)
        return value

    def _prepare(self, lazy: bool) -> None:
        options, crew = self._options, self._crew
        arguments = _with_sources(self._arguments)
        sources = [value for value in arguments.values() if isinstance(value, Source)]
        if options.send is Send.ROWS:
            check_splittable(self._method, arguments.values())
        split = self._plan(sources) if options.send in (Send.ROWS, Send.CUSTOM) else None
        if options.send in (Send.ITEMS, Send.ITEMS_OR_SAME):
            arguments = self._by_rank(arguments)
        arguments = self._only_columns(arguments)
        if options.send is Send.CUSTOM:
            self._custom, split = CustomSplit(self._group, self._method, options, split), None
            with crew.ahead_of(self._turn):  # dispatch_fn may ask the workers something.
                arguments = self._by_rank(self._custom.dispatch(arguments))
        ranks = [0] if options.execute is Execute.RANK_ZERO else range(crew.size)
        outbox = Outbox(crew.backend, self._method, arguments, ranks, split)
        self._messages = outbox.messages(
            self._role,
            self._method,
            borrow=not options.copy,
            wants_template=lazy,
            as_futures=() if options.materialize_futures else self._lazy,
        )
        self._heads, self._split = outbox.heads, split
        self._heads.may_be_stale |= lazy
        self._inputs = [pieces for source in sources for pieces in source.stored]
        self._arguments, self._futures = {}, []

    def _by_rank(self, arguments: Arguments) -> Arguments:
        send, size = self._options.send, self._crew.size
        kinds = (list, tuple) if send is Send.ITEMS else (list,)
        unfit = [p for p, v in arguments.items() if not (isinstance(v, kinds) and len(v) == size)]
        if not unfit:
            return {place: ByRank(items) for place, items in arguments.items()}
        if send is Send.ITEMS:
            raise DataProtoError(
                f"Argument {unfit[0]!r} of {self._method} must be a list of {size}, one a rank. "
                "To send all ranks the same, use Dispatch.ONE_TO_ALL."
            )
        return _with_sources(arguments)

    def _only_columns(self, arguments: Arguments) -> Arguments:
        keys = self._options.columns
        if keys is None:
            return arguments
        narrowed, seen = dict(arguments), []
        for place, value in arguments.items():
            if isinstance(value, Source):
                narrowed[place] = value.only(keys)
                seen.append(value)
            elif isinstance(value, ByRank):
                seen += [Source.of(item) for item in value.items if is_batch(item)]
                items = [Source.of(i).only(keys).fetch() if is_batch(i) else i for i in value.items]
                narrowed[place] = ByRank(items)
        for key in keys if seen else ():
            self._holder(seen, key, "columns")
        return narrowed

    def _holder(self, sources: list[Source], key: Key, option: str) -> Source:
        for source in sources:
            if source.has(key):
                return source
        raise DataProtoError(
            f"{self._method} is registered with {key!r} in {option}=, but no batch that it was "
            "given has that column."
        )

    def _plan(self, sources: list[Source]) -> plan.Plan | None:
        options = self._options
        pad = options.pad or any(source.outline.is_padding_enabled() for source in sources)
        if options.send is Send.CUSTOM and not pad and options.balance is None:
            return None
        length, costs = common_length(self._method, sources), None
        if options.balance is not None:
            source = self._holder(sources, options.balance, "balance").only([options.balance])
            costs = self._costs(source, options.balance)
        return plan.split(length, self._mesh(), pad and bool(sources), costs)

    def _costs(self, source: Source, key: Key) -> np.ndarray:
        source = replace(source.select(None, None, []), is_bare=False)
        if not source.stored:
            return row_costs(source.fetch(), key)
        # The workers sum the column, so that the driver fetches no piece.
        even = plan.split(source.length, plan.Mesh.flat(self._crew.size))
        answers = self._ask(_sum_rows, {0: source, 1: key}, even)
        for answer in answers:
            if isinstance(answer, DataProtoError):
                raise answer
        return np.concatenate(answers)

    def _mesh_places(self) -> list[Any] | None:
        """Each rank's place in the method's mesh, or None until all are known."""
        name = self._options.dispatch._mesh
        if name is None or self._options.send is not Send.ROWS:
            return []
        places = [meshes.get(name) for meshes in self._crew.meshes[self._role]]
        return None if None in places else places

    def _mesh(self) -> plan.Mesh:
        name = self._options.dispatch._mesh
        if name is None:
            return plan.Mesh.flat(self._crew.size)
        if self._mesh_places() is None:  # It may have been declared since the workers were built.
            self._crew.meshes[self._role] = self._ask(_meshes, {}, None)
        return plan.Mesh.declared(name, [m.get(name) for m in self._crew.meshes[self._role]])

    def _ask(
        self, function: Callable[..., Any], arguments: Mapping[Place, Any], split: plan.Plan | None
    ) -> list[Any]:
        """Run a function on every worker, in this call's turn."""
        crew = self._crew
        outbox = Outbox(crew.backend, self._method, arguments, range(crew.size), split)
        messages = outbox.messages(self._role, function, borrow=True)
        crew.await_turn(self._turn, self._method)
        flight = crew.launch(self._method, messages)
        crew.land(flight)
        return Answers(crew.backend, flight, outbox.heads, split).each()

    # Receiving

    def _land(self) -> Answers:
        flight = self._flight
        assert flight is not None
        self._crew.land(flight)
        while self._inputs:  # The future of this call must not keep them alive.
            self._inputs.pop().check()
        return Answers(self._crew.backend, flight, self._heads, self._split)

    def _collect(self, answers: Answers) -> Any:
        if self._options.execute is Execute.RANK_ZERO:
            return answers.each()[0]
        return answers.each() if self._custom is None else self._custom.collect(answers.each())

    def _outcome(self, answers: Answers) -> Outcome:
        if self._options.execute is Execute.RANK_ZERO:
            is_one_batch = answers.are_batches
        else:
            is_one_batch = self._options.dispatch._concat
        if is_one_batch:
            return answers.stored() or Value(lambda: None)
        # Only a custom collect_fn knows which ranks' metrics count.
        return Value(lambda: self._collect(answers), None if self._custom else answers.metrics)

    def _complete(self, job: Job) -> None:
        try:
            if self._flight is None:
                self._launch(lazy=True)
                job.flight = self._flight
            job.set_result(self._outcome(self._land()))
        except Exception as error:
            job.fail(error)


def _with_sources(arguments: Arguments) -> Arguments:
    return {p: Source.of(v) if is_batch(v) else v for p, v in arguments.items()}


def _meshes(worker: Worker) -> dict[str, tuple[int, bool]]:
    return worker._meshes


def _sum_rows(worker: Worker, batch: DataProto, key: Key) -> np.ndarray | DataProtoError:
    try:
        return row_costs(batch, key)
    except DataProtoError as error:  # The caller's mistake, not this worker's failure.
        return error
