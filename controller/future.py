"""`DataProtoFuture`: the result of a call, whose rows stay in the object store until asked for."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import functools
import logging
import weakref
from collections.abc import (
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from torch import Tensor

from controller.call.call import Call, abandon, cancel
from controller.call.spec import FutureArgument
from controller.call.submit import noted
from controller.control import waiting
from controller.control.caller import CALLER, calling
from controller.control.graph import are_done, when_done
from controller.control.order import FIRST, LAST
from controller.control.pool import POOL, Kind
from controller.control.thread import CONTROL
from controller.control.waiting import EPISODES, Wait
from controller.errors import WorkerTimeoutError
from controller.scheduling.blockers import running_ranks
from controller.transport.batch import StoredBatch
from controller.transport.packet import pickling
from controller.transport.store import PROCESS_STORE, Store
from controller.transport.values import Result
from dataproto import DataProto, DataProtoError, Metrics, transit
from dataproto.transit import Key, key_list, whole_number

T = TypeVar("T", covariant=True)
Future = TypeVar("Future", bound="DataProtoFuture[Any]")

_log = logging.getLogger("controller")

if TYPE_CHECKING:

    class NotOnAFuture:
        """What a checker finds for a name that futures lack, such as `batch`. Call `get` first."""

    # A future may stand for any argument of a method, and no annotation can add it to each
    # parameter of another function. But a class that derives from `Any` is accepted everywhere.
    class _AnyArgument(Any):
        def __getattr__(self, name: str) -> NotOnAFuture: ...
else:
    _AnyArgument = object


class DataProtoFuture(FutureArgument, Awaitable[T], _AnyArgument):
    """What `group.method.submit(...)` returns. Pass it to any group in place of its value.

    The future of a batch has the batch's row operations. Each returns a new future, without
    waiting and without fetching a row.

    ```python
    responses = generator.generate.submit(prompts.repeat(4))
    scored = responses.union(verifier.score.submit(responses))
    rewards = scored.select(["scores"], []).get()  # Only this column reaches the driver.
    ```

    A finished result outlives the worker that made it, but not that worker's node. A column on both
    sides of a `union` is compared when it is read. To plan `balance`, `together` or `totals`, the
    driver may read one value for each row.
    """

    def __init__(
        self,
        source: Call | Result | Callable[..., Result],
        inputs: Sequence[DataProtoFuture[Any]] = (),
        store: Store = PROCESS_STORE,
    ) -> None:
        """Futures are made by `submit`, and by the operations of other futures."""
        self._call = source if isinstance(source, Call) else None
        self._known = source if isinstance(source, Result) else None
        # A derived future's result is a step on its inputs' batches, taken when it is needed.
        self._derivation = (source, inputs) if callable(source) else None
        if self._call is not None:
            self._calls = [self._call]
        self._store: Store = self._call.scheduler.backend.store if self._call else store

    # Waiting

    def done(self) -> bool:
        """Whether `get` would return, or raise, without waiting for a worker."""
        return are_done(self._calls)

    def get(self, timeout: float | None = None) -> T:
        """What the blocking call would return.

        After `timeout` seconds this raises `WorkerTimeoutError`. The call goes on, but closing its
        group no longer waits for it.
        """
        return self._result(timeout).fetch()

    def get_metrics(self, timeout: float | None = None) -> Metrics:
        """The result's metrics. No row is fetched."""
        return self._result(timeout).metrics().copy()

    def as_completed(self) -> Iterator[tuple[np.ndarray, DataProtoFuture[Any]]]:
        """Yield `(rows, part)` for each shard or piece of the call as it finishes.

        `rows` are its positions in the input, and `part` is a finished future of its result. If
        the call splits no rows, `rows` holds the rank. A derived future is one part.

        ```python
        for rows, part in verifier.score.submit(batch).as_completed():
            scores[rows] = part.get().batch["scores"]
        ```
        """
        if (call := self._call) is None:
            self._result()
            yield np.arange(length_of(self)), self
            return
        given = 0
        while not call.is_done or given < len(call.finished):
            if given < len(call.finished):
                rows, result = call.part(call.finished[given])
                given += 1
                yield rows, DataProtoFuture(result, store=self._store)
                continue
            waiting.refuse_to_block("as_completed()")
            news = call.news()
            if given == len(call.finished) and not call.is_done:
                Wait([[news]], about=lambda: [[call]]).block()
        if call.has_failed:
            self._result()

    def add_done_callback(self: Future, fn: Callable[[Future], object]) -> None:
        """Call `fn(future)` when it is done, has failed or is cancelled; at once if it already is.

        Callbacks run one after another, on a thread of the library's. What they raise is logged.
        """

        def run() -> None:
            try:
                with calling(is_callback=True):
                    fn(self)
            except Exception:
                _log.exception("A callback of %r raised.", self)

        if self.done():
            run()
        else:
            when_done(self._calls, lambda: POOL.run(run, Kind.CALLBACK, LAST))

    def cancel(self, running: bool = False) -> bool:
        """Drop what has not been sent, and return whether there was any.

        That is all of a call, or the remaining pieces of a queue call. `get` then raises
        `concurrent.futures.CancelledError`. A derived future cancels the calls that it is made of,
        but for those that another pending call needs.

        With `running`, a queue call is cancelled even if all its pieces have been sent. An async
        piece that is running on one worker gets `asyncio.CancelledError`, so an engine can abort
        it. Anything else runs to its end. Cancelling an `await` of the future does the same.
        """
        return cancel(self._calls, running, spares=self._call is None)

    def __await__(self) -> Generator[Any, None, T]:
        return self._get_async().__await__()

    # Operations on the future of a batch

    def select(
        self,
        batch_keys: Iterable[Key] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
    ) -> DataProtoFuture[T]:
        """The future of `DataProto.select` of this one's batch."""
        given = batch_keys, non_tensor_batch_keys, meta_info_keys
        tensors, arrays, settings = (None if each is None else key_list(each) for each in given)
        return self._narrowed(lambda batch: batch.select(tensors, arrays, settings))

    def union(self, other: DataProtoFuture[Any] | DataProto) -> DataProtoFuture[T]:
        """The future of `DataProto.union` of the two batches. This one does not change.

        A batch is stored as it is now, once for all the calls that the new future feeds.
        """
        inputs = [self, as_future(other, self._store, "union")]
        return DataProtoFuture(StoredBatch.union, inputs, self._store)

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray | Tensor) -> DataProtoFuture[T]:
        """The future of some rows: a slice, positions or a mask."""
        if not isinstance(rows, slice) and not np.ndim(rows):
            raise DataProtoError(
                f"A future's rows are chosen by a slice, positions or a mask, not by {rows!r}. For "
                "one row write future[[i]], and for columns future.select([...])."
            )
        index = rows.clone() if isinstance(rows, Tensor) else copy.copy(rows)
        return self._narrowed(lambda batch: batch.take(transit.resolve(index, batch.length)))

    __iter__ = None  # Python would otherwise iterate by `__getitem__`.

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> DataProtoFuture[T]:
        """The future of `DataProto.repeat`: rows a, b become a, a, b, b, or else a, b, a, b."""
        times = whole_number("repeat_times", repeat_times, 0)
        spread = np.repeat if interleave else np.tile
        return self._narrowed(lambda batch: batch.take(spread(np.arange(batch.length), times)))

    def chunk(self, chunks: int) -> list[DataProtoFuture[T]]:
        """The futures of `DataProto.chunk`: parts whose sizes differ by at most one."""
        count = whole_number("chunks", chunks, 1)
        slices = functools.cache(transit.even_slices)

        def part(number: int) -> DataProtoFuture[T]:
            return DataProtoFuture(
                lambda batch: batch.take(slices(batch.length, count)[number]), [self], self._store
            )

        parts = [part(number) for number in range(count)]
        self._derive_when_done(parts)
        return parts

    def without_metrics(self) -> DataProtoFuture[T]:
        """The future of the same batch with no metrics, as a replay buffer needs.

        Dropping rows drops no measurement, so a buffer would otherwise keep those of every step.

        ```python
        buffer = DataProtoFuture.concat([buffer, new.without_metrics()])[-256:]
        ```
        """
        return self._narrowed(StoredBatch.without_metrics)

    @staticmethod
    def concat(
        parts: Iterable[DataProtoFuture[Any] | DataProto],
        pad_values: Mapping[Key, Any] | None = None,
    ) -> DataProtoFuture[DataProto]:
        """The future of `DataProto.concat`. A part that is a batch is stored as it is now."""
        if isinstance(parts, DataProtoFuture) or transit.is_batch(parts):
            raise DataProtoError("concat takes a list: DataProtoFuture.concat([a, b]).")
        given, padding = list(parts), dict(pad_values or {})
        stores = (part._store for part in given if isinstance(part, DataProtoFuture))
        store = next(stores, PROCESS_STORE)
        inputs = [as_future(part, store, "concat") for part in given]
        return DataProtoFuture(
            lambda *b: StoredBatch.concat(dict(enumerate(b)), padding), inputs, store
        )

    def __reduce__(self) -> NoReturn:
        raise DataProtoError(
            "A future can be an argument of a call, but not a part of one. Pass it by itself, "
            "or pass its get()."
        )

    def __del__(self) -> None:
        if self._call is not None:
            self._call.has_future = False

    def __repr__(self) -> str:
        methods = ", ".join(dict.fromkeys(call.spec.method for call in self._calls))
        state = "done" if self.done() else "running"
        return f"<DataProtoFuture of {methods}: {state}>" if methods else "<DataProtoFuture: done>"

    # Private

    @functools.cached_property
    def _calls(self) -> Sequence[Call]:  # type: ignore[override]
        """The calls that it waits for. Listing them at each step of a chain would be quadratic."""
        calls: list[Call] = []
        pending: list[DataProtoFuture[Any]] = [self]
        seen = set()
        while pending:
            if (future := pending.pop()) in seen:
                continue
            seen.add(future)
            if "_calls" in vars(future):
                calls += future._calls
            elif (derivation := future._derivation) is not None:
                pending += reversed(derivation[1])
        return [call for call in dict.fromkeys(calls) if call.has_failed or not call.is_done]

    async def _get_async(self) -> T:
        calls, is_an_episodes = self._calls, EPISODES.is_current()
        try:
            if not are_done(calls):
                if is_an_episodes or all(call.scheduler.group.has_processes for call in calls):
                    await Wait([calls]).suspend()
                else:  # Local workers need a thread. For an episode, the driver lends its own.
                    return await asyncio.to_thread(self.get)
        except asyncio.CancelledError:
            # An episode that is ending decides for itself which of its calls to cancel.
            if (episode := CALLER.get().episode) is None or not episode.is_ending:
                abandon(calls)
            raise
        if any(call.has_failed for call in calls) or (self._call and self._call.is_quick_to_read()):
            return self._read().fetch()
        read = functools.partial(contextvars.copy_context().run, self.get)
        return await asyncio.wrap_future(POOL.submit(read, Kind.OWN, FIRST))

    def _result(self, timeout: float | None = None) -> Result:
        """Wait for it, on a user's behalf."""
        calls = self._calls
        if EPISODES.is_current():  # Even if it is done, or timing would decide this.
            waiting.refuse_to_block("get()")
        if not are_done(calls):
            waiting.refuse_to_block("waiting for a future")
            Wait([calls]).block(timeout)
            if not are_done(calls):
                abandon(calls, cancels=False)
                raise CONTROL.ask(_still_running, calls, timeout or 0)
        return self._read()

    def _read(self) -> Result:
        try:
            return self._finished_result()
        except Exception as error:
            for call in self._calls:  # Of several that have failed, the first stands for all.
                if call.has_failed:
                    call.claim()
            noted(error)
            raise

    def _finished_result(self) -> Result:
        for call in self._calls:
            call.raise_if_failed()
        result = self._derive(_batch)
        assert result is not None
        return result

    def _derive(self, as_batch: Callable[[Result], StoredBatch]) -> Result | None:
        """Take the steps that lead to the result, and let go of what they began with."""
        pending: list[DataProtoFuture[Any]] = [self]  # No recursion: a chain may be of any length.
        while pending:
            future = pending.pop()
            if future._call is not None:
                future._known = future._call.result()
            elif (derivation := future._derivation) is not None:
                step, inputs = derivation
                if unknown := [each for each in inputs if each._known is None]:
                    pending += [future, *unknown]
                else:
                    future._known = step(*(as_batch(each._known) for each in inputs))  # type: ignore[arg-type]
                    future._derivation, future._calls = None, ()
        return self._known

    def _narrowed(self, step: Callable[[StoredBatch], StoredBatch]) -> DataProtoFuture[T]:
        """A future of less than this one, which frees the rest as soon as it can."""
        future: DataProtoFuture[T] = DataProtoFuture(step, [self], self._store)
        self._derive_when_done([future])
        return future

    def _derive_when_done(self, parts: Iterable[DataProtoFuture[Any]]) -> None:
        """Have futures that are made of this one alone let go of it, once its calls have ended."""
        references = [*map(weakref.ref, parts)]

        def tidy() -> None:
            for reference in references:
                _tidy(reference)

        if self.done():
            tidy()
        else:
            when_done(self._calls, lambda: POOL.run(tidy))


def wait(
    futures: Iterable[Future], count: int = 1, timeout: float | None = None
) -> tuple[list[Future], list[Future]]:
    """Wait until `count` of the futures are done, or for `timeout` seconds.

    Returns all that are done and all that are not, each in the order given. A future that has
    failed or was cancelled is done.

    ```python
    done, pending = wait(rollouts, count=8)
    ```
    """
    given, count = list(futures), whole_number("count", count, 0)
    if not all(isinstance(future, DataProtoFuture) for future in given):
        raise DataProtoError("wait takes futures, such as group.method.submit(...) returns.")
    if given and count > len(given):
        raise DataProtoError(f"Cannot wait for {count} of {len(given)} futures.")
    if given and sum(future.done() for future in given) < count and timeout != 0:
        waiting.refuse_to_block("waiting for a future")
        # With a timeout it ends by itself, whatever the calls wait for.
        with calling(holds=CALLER.get().holds if timeout is None else ()):
            Wait([future._calls for future in given], count).block(timeout)
    states = [(future, future.done()) for future in given]
    return [f for f, is_done in states if is_done], [f for f, is_done in states if not is_done]


def length_of(future: DataProtoFuture[Any]) -> int:
    """The number of rows with columns in a finished future's batch. It fetches none."""
    batch = _batch(future._finished_result())
    return batch.length if batch.has_columns else 0


def as_future(value: Any, store: Store, verb: str) -> DataProtoFuture[Any]:
    if isinstance(value, DataProtoFuture):
        return value
    if not transit.is_batch(value):
        raise DataProtoError(f"Cannot {verb} a future with a {type(value).__name__}.")
    with pickling(f"An argument of {verb}"):
        return DataProtoFuture(StoredBatch.of(value).snapshot(store), store=store)


def _batch(result: Result) -> StoredBatch:
    if isinstance(result, StoredBatch):
        return result
    if not transit.is_batch(value := result.fetch()):
        raise DataProtoError(f"This needs the future of a batch, not of a {type(value).__name__}.")
    return StoredBatch.of(value)


def _tidy(reference: weakref.ref[DataProtoFuture[Any]]) -> None:
    def only_if_stored(result: Result) -> StoredBatch:
        if not isinstance(result, StoredBatch):
            raise DataProtoError("It takes a fetch, or a user's function.")
        return result

    if (future := reference()) is not None and not any(call.has_failed for call in future._calls):
        with contextlib.suppress(Exception):  # Whoever reads the future meets it again.
            future._derive(only_if_stored)


def _still_running(calls: Sequence[Call], seconds: float) -> WorkerTimeoutError:
    call = next((each for each in calls if not each.is_done), calls[0])
    ranks = running_ranks(call.scheduler.schedule, call.state) if call.state else []
    message = (
        f"After {seconds:g} s, {call.spec.method} {call.blockers().state}. The call goes on, and "
        "get() can be tried again."
    )
    return WorkerTimeoutError(message, ranks, call.spec.method)
