"""`Stream`: batches for a learner, from producers that are kept busy while it trains."""

from __future__ import annotations

import functools
import heapq
import inspect
import logging
import os
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch

from controller import waiting
from controller.call import context
from controller.call.pending import Call
from controller.diagnosis import gathering, watchdog
from controller.errors import add_context
from controller.future import DataProtoFuture, acknowledge, check_backends, length_of
from controller.scheduling.order import LAST, next_order
from controller.scheduling.outages import Outage, outages_of
from controller.stream.episodes import LOOP, Episode, wait_for_cleanup
from controller.stream.selection import Selection
from controller.stream.state import STATE_VERSION, State, read_folder, write_folder
from controller.stream.units import Chain, Production, Unit
from dataproto import DataProto, DataProtoError, Metrics
from dataproto.transit import Key, whole_number

T = TypeVar("T")

_log = logging.getLogger("controller")
_REJECTED_BATCHES = 100  # this many batches' worth of rejections in a row raise


class StreamCounts(dict[str, int]):
    """How many units a stream has `started`: the sum of `delivered`, `rejected` and `pending`.

    Each is a key, and an attribute too.
    """

    @property
    def started(self) -> int:
        return self["started"]

    @property
    def delivered(self) -> int:
        return self["delivered"]

    @property
    def rejected(self) -> int:
        return self["rejected"]

    @property
    def pending(self) -> int:
        return self["pending"]


class _Finished:
    """Units as they finish, from any thread. It does not keep its stream alive."""

    def __init__(self) -> None:
        self.units: deque[tuple[int, int]] = deque()  # each number and serial
        self.news = waiting.Signal()

    def add(self, number: int, serial: int) -> None:
        self.units.append((number, serial))
        self.news.set()


class Stream:
    """An iterator of batches, each the future of `batch_size` units, such as prompts.

    A unit's *staleness* is the number of batches that were handed out between its start and its
    own batch. It never exceeds `max_staleness`, and no unit is dropped for being slow. A batch has
    the int64 columns `unit` and `staleness`. The three functions are called inside `next()`.

    ```python
    with Stream(prompt_at, generator.generate.submit, batch_size=64, ahead=1) as stream:
        for batch in stream:
            actor.update(batch)
            generator.load.submit(actor.weights.submit())
    ```

    Args:
        source: `source(i)` is unit `i`, or None at the end. It may be asked for a unit again.
        produce: `produce(unit)` starts a unit's work, and returns the future of its rows. Or
            it is an `async def`, an *episode*, that returns a batch or the future of one.
        batch_size: The units in a batch. The last batch may have fewer.
        ahead: How many batches' units are under way beyond the next one's. 0 is synchronous.
        max_staleness: By default `ahead`, and then units come in source order, whatever their
            timing. With more, quick units overtake slow ones as far as the bound allows.
        keep: `keep(future)` sees each finished unit. One that it rejects is replaced.
        pad_values: As for `DataProto.concat`, for units of different widths.
        retries: How many times a unit that fails starts afresh.
        on_error: What then becomes of it. With "raise", `next()` raises its error, whose `unit` is
            its number. With "skip" it is logged, and replaced as a rejected unit is.

    Attributes:
        metrics: What will ride on the next batch: the metrics of rejected units, the timer
            `stream/wait`, and the sums `stream/rejected`, `stream/retries` and `stream/failed`.
            After the last batch they stay here.
    """

    def __init__(
        self,
        source: Callable[[int], Any],
        produce: Callable[[Any], Awaitable[Any]],
        batch_size: int,
        *,
        ahead: int = 1,
        max_staleness: int | None = None,
        keep: Callable[[DataProtoFuture[DataProto]], bool] | None = None,
        pad_values: Mapping[Key, Any] | None = None,
        retries: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        self._source, self._produce, self._keep = source, produce, keep
        self._pad_values = pad_values
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._ahead = whole_number("ahead", ahead, 0)
        bound = self._ahead if max_staleness is None else max_staleness
        self._max_staleness = whole_number("max_staleness", bound, self._ahead)
        self._retries, self._on_error = whole_number("retries", retries, 0), on_error
        if on_error not in ("raise", "skip"):
            raise DataProtoError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
        self.metrics = Metrics()
        # A pending unit is under way, or to be restarted. Of the former, `_selection` has those
        # that have not been judged, and `_kept` the rest.
        self._under_way: dict[int, Unit] = {}
        self._to_restart: list[int] = []  # a heap
        self._kept: list[int] = []
        self._is_in_order = self._max_staleness == self._ahead
        self._selection = Selection(self._batch_size, self._max_staleness, self._is_in_order)
        self._finished = _Finished()
        self._failures: dict[int, int] = {}  # the tries that pending units have used up
        self._started = self._delivered = self._rejected = self._batches = 0
        self._rejected_in_a_row = 0
        self._is_exhausted = self._is_closed = False
        caller = sys._getframe(1)
        self._made_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        gathering.streams[self] = None
        watchdog.start()

    @property
    def counts(self) -> StreamCounts:
        """The numbers of units: `started`, `delivered`, `rejected` and `pending`."""
        return StreamCounts(
            started=self._started,
            delivered=self._delivered,
            rejected=self._rejected,
            pending=len(self._under_way) + len(self._to_restart),
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataProtoFuture[DataProto]:
        """The next batch. If a failure is raised here, the next call starts its units afresh."""
        if self._is_closed:
            raise StopIteration
        waiting.refuse_to_block("next() of a stream")
        with self.metrics.timer("stream/wait"):
            self._top_up()
            while len(self._kept) < self._batch_size and self._selection:
                self._judge(self._next_finished())
                self._top_up()
        if not self._kept:
            raise StopIteration
        return self._hand_out()

    def close(self) -> None:
        """Cancel the work on pending units. They stay pending in `state_dict()`.

        Episodes are cancelled with their running pieces, and get 10 seconds for `finally` blocks.
        """
        self._is_closed = True
        self._restart_later(list(self._under_way.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Resuming

    def state_dict(self, wait: bool = False) -> dict[str, Any]:
        """Where the stream is, as plain JSON data. A stream that loads it restarts pending units.

        With `wait`, this waits for those units and adds their batches under `results`, by number.
        A stream that loads these goes on exactly as this one does. A unit that has failed has no
        result, and is listed under `failed`.
        """
        state: dict[str, Any] = {
            "version": STATE_VERSION,
            "settings": self._settings(),
            "batches": self._batches,
            "started": self._started,
            "delivered": self._delivered,
            "rejected": self._rejected,
            "rejected_in_a_row": self._rejected_in_a_row,
            "pending": sorted([*self._under_way, *self._to_restart]),
        }
        return state | self._results() if wait else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Whatever this stream had under way is cancelled."""
        settings, (batches, *counts), results, to_restart = State.of(state)
        if results and settings != self._settings():
            raise DataProtoError(
                f"These results were made with {settings}, and could be too stale for "
                f"{self._settings()}. Use the same settings, or drop the key 'results'."
            )
        units = [
            Unit(number, Chain(DataProtoFuture.concat([batch]), LAST), batches - staleness)
            for number, (batch, staleness) in results.items()
        ]
        self._restart_later(list(self._under_way.values()))
        self._to_restart, self._failures, self._batches = to_restart, {}, batches
        self._started, self._delivered, self._rejected, self._rejected_in_a_row = counts
        self._is_exhausted = self._is_closed = False
        self.metrics = Metrics()
        for unit in units:
            self._add(unit)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `state_dict(wait=True)` to a folder, whole or not at all.

        It replaces a stream that was saved there before, and leaves other files alone.
        """
        write_folder(folder, self.state_dict(wait=True))

    def load(self, folder: str | os.PathLike[str], allow_pickle: bool = False) -> None:
        """Go on from a `save`. `allow_pickle` lets the files run code: use it for your own only."""
        self.load_state_dict(read_folder(folder, allow_pickle))

    def _settings(self) -> dict[str, int]:
        return {
            "batch_size": self._batch_size,
            "ahead": self._ahead,
            "max_staleness": self._max_staleness,
        }

    def _results(self) -> dict[str, Any]:
        results, staleness, failed = {}, [], []
        for number, unit in sorted(self._under_way.items()):
            if not waiting.are_done(unit.production.parts):
                waiting.refuse_to_block("waiting for a stream")
                self._wait_for(unit)
            try:
                results[number] = unit.production.future()._finished_result().fetch()
                staleness.append([number, self._batches - unit.start])
            except Exception:  # The `next()` that needs the unit raises it.
                failed.append(number)
        # A `next()` that raised may have left the metrics of rejected units.
        if results and self.metrics:
            first = results[min(results)]
            first.metrics = first.metrics.copy().merge(self.metrics)
        return {"results": results, "staleness": staleness, "failed": failed}

    def _unfinished(self) -> list[Unit]:
        """The units that are at work, with the one that is due first. Any thread may ask."""
        units = self._under_way.copy().values()
        at_work = (unit for unit in units if not waiting.are_done(unit.production.parts))
        return sorted(at_work, key=lambda unit: (self._is_in_order or unit.start, unit.number))

    # Starting units

    def _top_up(self) -> None:
        episodes: list[Episode] = []
        try:
            while len(self._under_way) < (self._ahead + 1) * self._batch_size:
                if (unit := self._start_one()) is None:
                    break
                if isinstance(unit.production, Episode):
                    episodes.append(unit.production)
        finally:
            if episodes:
                LOOP.start(episodes, waiting.Wait(self._unfinished, "episodes to start"))

    def _start_one(self) -> Unit | None:
        is_new = not self._to_restart
        if is_new and self._is_exhausted:
            return None
        number = self._started if is_new else self._to_restart[0]
        if (given := _call("source", self._source, number)) is None:
            if not is_new:
                raise DataProtoError(f"source({number}) gave a unit before, and now gives None.")
            self._is_exhausted = True
            return None
        began = next_order()
        production: Production
        made = _call("produce", self._produce, given)
        if isinstance(made, DataProtoFuture):
            production = Chain(made, began)
        elif inspect.iscoroutine(made):
            production = Episode(number, made)
        else:
            raise DataProtoError(
                f"produce must return a future, not a {type(made).__name__}. "
                "Call group.method.submit(unit), or make it an `async def`."
            )
        self._add(unit := Unit(number, production, self._batches))
        self._started += is_new
        if not is_new:
            heapq.heappop(self._to_restart)
        return unit

    def _add(self, unit: Unit) -> None:
        self._under_way[unit.number] = unit
        self._selection.add(unit.number, unit.start)
        note = functools.partial(self._finished.add, unit.number, unit.serial)
        waiting.when_done(unit.production.parts, note)

    def _restart_later(self, units: list[Unit]) -> None:
        for unit in sorted(units, key=lambda unit: unit.serial, reverse=True):
            unit.production.cancel()
            self._remove(unit)
            heapq.heappush(self._to_restart, unit.number)
        productions = (unit.production for unit in units)
        wait_for_cleanup([each for each in productions if isinstance(each, Episode)])

    def _remove(self, unit: Unit) -> None:
        del self._under_way[unit.number]
        if unit.number in self._selection:
            self._selection.remove(unit.number)
        else:
            self._kept.remove(unit.number)

    # Judging them

    def _next_finished(self) -> Unit:
        finished, place = self._finished, (self._batches, len(self._kept))
        needed = functools.partial(self._candidates, *place)
        about = waiting.Wait(needed, "a stream")  # Another unit's end does not begin it anew.
        while True:
            finished.news = news = waiting.Signal()
            while finished.units:
                number, serial = finished.units[0]
                if number in self._selection and self._under_way[number].serial == serial:
                    self._selection.finish(number)
                finished.units.popleft()
            if (first := self._selection.next(*place)) is not None:
                return self._under_way[first]
            if self._is_in_order:  # Only one unit matters, so no other's end need wake this thread.
                [unit] = needed()
                self._wait_for(unit)
                return unit
            self._wait([news], about)

    def _candidates(self, batches: int, kept: int) -> list[Unit]:
        units = map(self._under_way.get, self._selection.candidates(batches, kept))
        return [unit for unit in units if unit is not None]  # The watchdog may ask too late.

    def _wait_for(self, unit: Unit) -> None:
        self._wait(unit.production.parts, waiting.Wait(lambda: [unit], f"unit {unit.number}"))

    def _wait(self, parts: Sequence[waiting.Watchable], about: waiting.Wait) -> None:
        """Wait for `parts`, which end when one of the awaited units may have."""
        if context.holds.get():
            context.refuse_deadlock([unit.production.calls() for unit in about.awaited()])
        check_backends(part for part in parts if isinstance(part, Call))
        waiting.wait_for([parts], 1, None, about=about)

    def _judge(self, unit: Unit) -> None:
        """Keep a finished unit, or drop it."""
        try:
            length_of(future := unit.production.future())
        except Exception as error:
            self._handle_failure(unit, error)
            return
        if self._keep is None or _call("keep", self._keep, future):
            self._selection.remove(unit.number)
            self._kept.append(unit.number)
            self._rejected_in_a_row = 0
        else:
            self._reject(unit, future.get_metrics())

    def _handle_failure(self, unit: Unit, error: Exception) -> None:
        number, outages = unit.number, outages_of(error)
        if outages:  # It is not the unit's own, and has taken others down too.
            is_news = not all(outage.is_dealt_with for outage in outages)
            acknowledge(error)
            others = (each for each in self._under_way.values() if each is not unit)
            self._restart_later([unit, *(each for each in others if _is_victim(each, outages))])
            if is_news:
                raise error
            return
        failures = self._failures.pop(number, 0) + 1
        if failures <= self._retries:
            self._failures[number] = failures
            self.metrics.add("stream/retries", 1, reduce="sum")
            self._restart_later([unit])
        elif self._on_error == "skip":
            _log.warning("Unit %d failed, and is skipped.", number, exc_info=error)
            unit.production.cancel()
            self.metrics.add("stream/failed", 1, reduce="sum")
            self._reject(unit, Metrics(), error)
        else:
            self._restart_later([unit])
            if getattr(error, "unit", None) is None:
                add_context(error, before=f"In unit {number}")
            vars(error)["unit"] = number
            raise error

    def _reject(self, unit: Unit, measured: Metrics, error: Exception | None = None) -> None:
        self._remove(unit)
        self._failures.pop(unit.number, None)
        self._rejected += 1
        self._rejected_in_a_row += 1
        self.metrics.add("stream/rejected", 1, reduce="sum")
        self.metrics.merge(measured)  # Only now, so that if it raises, it does so once.
        if (count := self._rejected_in_a_row) < _REJECTED_BATCHES * self._batch_size:
            return
        self._rejected_in_a_row = 0
        if error is not None:
            raise DataProtoError(
                f"{count} units in a row were skipped or rejected, so no batch can be filled. The "
                f"last, unit {unit.number}, failed: {error}"
            ) from error
        raise DataProtoError(
            f"keep has rejected {count} units in a row, so no batch can be filled. Loosen it, "
            "or give the stream units that it can keep."
        )

    def _hand_out(self) -> DataProtoFuture[DataProto]:
        units = [self._under_way[number] for number in sorted(self._kept)]
        futures = [unit.production.future() for unit in units]
        try:
            rows = DataProtoFuture.concat(futures, self._pad_values)
            length_of(rows)
        except DataProtoError as error:
            numbers = ", ".join(str(unit.number) for unit in units[:8]) + ", ..." * (len(units) > 8)
            add_context(error, before=f"In the batch of units [{numbers}]")
            raise
        lengths = [length_of(future) for future in futures]
        columns = {
            "unit": [unit.number for unit in units],
            "staleness": [self._batches - unit.start for unit in units],
        }
        labels = DataProto(
            {name: torch.from_numpy(np.repeat(each, lengths)) for name, each in columns.items()},
            metrics=self.metrics,
        )
        labels.metrics.add("stream/rejected", 0, reduce="sum")
        self.metrics = Metrics()  # If they cannot join the batch's, that is raised once.
        length_of(batch := rows.union(labels))
        for unit in units:
            del self._under_way[unit.number]
            self._failures.pop(unit.number, None)
        self._kept = []
        self._delivered += len(units)
        self._batches += 1
        return batch


def _call(name: str, function: Callable[[Any], T], argument: Any) -> T:
    try:
        return function(argument)
    except StopIteration as error:  # It would pass for the end of the stream.
        raise DataProtoError(
            f"The stream's {name} raised StopIteration. To end a stream, source returns None, as "
            "with next(loader, None)."
        ) from error


def _is_victim(unit: Unit, outages: Sequence[Outage]) -> bool:
    """Whether the unit has failed by one of these, or by one that has been dealt with."""
    if not any(part.has_failed for part in unit.production.parts):
        return False
    try:
        unit.production.future()._finished_result()
    except Exception as error:
        own = outages_of(error)
        return bool(own) and all(each in outages or each.is_dealt_with for each in own)
    return False
