"""`Stream`: batches for a learner, from producers that are kept busy while it trains."""

from __future__ import annotations

import inspect
import logging
import math
import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch

from controller import waiting
from controller.call import context
from controller.call.pending import Call
from controller.diagnosis import gathering, watchdog
from controller.errors import WorkerError, add_context
from controller.future import DataProtoFuture, acknowledge, check_backends, length_of
from controller.scheduling.order import LAST, next_order
from controller.scheduling.outages import Outage, cause_of_outage, outages_of
from controller.stream.episodes import LOOP, Episode, wait_for_cleanup
from controller.stream.ledger import Ledger
from controller.stream.selection import Selection
from controller.stream.state import COUNTS, STATE_VERSION, State, read_folder, write_folder
from controller.stream.units import Chain, Failed, Production, Unit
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
        self._is_in_order = self._max_staleness == self._ahead
        self._ledger = self._new_ledger()
        self._is_exhausted = self._is_closed = False
        caller = sys._getframe(1)
        self._made_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        gathering.streams[self] = None
        watchdog.start()

    @property
    def counts(self) -> StreamCounts:
        """The numbers of units: `started`, `delivered`, `rejected` and `pending`."""
        ledger = self._ledger
        return StreamCounts(
            started=ledger.started,
            delivered=ledger.delivered,
            rejected=ledger.rejected,
            pending=len(ledger.under_way) + len(ledger.to_restart),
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
            while len(self._ledger.kept) < self._batch_size and self._ledger.has_unjudged:
                self._judge(self._next_finished())
                self._top_up()
        if not self._ledger.kept:
            raise StopIteration
        return self._hand_out()

    def close(self) -> None:
        """Cancel the work on pending units. They stay pending in `state_dict()`.

        Episodes are cancelled with their running pieces, and get 10 seconds for `finally` blocks.
        """
        self._is_closed = True
        self._restart_later(list(self._ledger.under_way.values()))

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
        ledger = self._ledger
        state: dict[str, Any] = {
            "version": STATE_VERSION,
            "settings": self._settings(),
            **{name: getattr(ledger, name) for name in COUNTS},
            "pending": sorted([*ledger.under_way, *ledger.to_restart]),
        }
        return state | self._results() if wait else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Whatever this stream had under way is cancelled."""
        saved, ledger = State.of(state), self._new_ledger()
        if saved.results and saved.settings != self._settings():
            raise DataProtoError(
                f"These results were made with {saved.settings}, and could be too stale for "
                f"{self._settings()}. Use the same settings, or drop the key 'results'."
            )
        vars(ledger).update(saved.counts)
        for number, (batch, staleness) in saved.results.items():
            chain = Chain(DataProtoFuture.concat([batch]), LAST)
            ledger.add(Unit(number, chain, ledger.batches - staleness))
        for number, (tries, problem) in saved.failures.items():
            # The unbroken stream would retry or skip it in its turn, and not start it now.
            if tries < self._retries or self._on_error == "skip":
                error = WorkerError(f"It had failed when its stream was saved: {problem}")
                ledger.failures[number] = tries
                ledger.add(Unit(number, Failed(error), ledger.batches))
        ledger.to_restart = sorted(saved.pending - ledger.under_way.keys())
        self._restart_later(list(self._ledger.under_way.values()))
        self._ledger, self.metrics = ledger, Metrics()
        self._is_exhausted = self._is_closed = False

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

    def _new_ledger(self) -> Ledger:
        return Ledger(Selection(self._batch_size, self._max_staleness, self._is_in_order))

    def _results(self) -> dict[str, Any]:
        ledger, results, staleness, failed, failures = self._ledger, {}, [], [], []
        self._begin_episodes()
        for number, unit in sorted(ledger.under_way.items()):
            if not waiting.are_done(unit.production.parts):
                waiting.refuse_to_block("waiting for a stream")
                self._wait_for(unit)
            try:
                results[number] = unit.production.future()._finished_result().fetch()
                staleness.append([number, ledger.batches - unit.start])
            except Exception as error:  # The `next()` that needs the unit deals with it.
                failed.append(number)
                if cause_of_outage(error) is None:
                    problem = str(error).partition("\n")[0]
                    failures.append([number, ledger.failures.get(number, 0), problem])
        # A `next()` that raised may have left the metrics of rejected units.
        if results and self.metrics:
            first = results[min(results)]
            first.metrics = first.metrics.copy().merge(self.metrics)
        state = {"results": results, "staleness": staleness, "failed": failed}
        return state | {"failures": failures} if failures else state

    def _unfinished(self) -> list[Unit]:
        """The units that are at work, with the one that is due first. Any thread may ask."""
        units = self._ledger.under_way.copy().values()
        at_work = (unit for unit in units if not waiting.are_done(unit.production.parts))
        return sorted(at_work, key=lambda unit: (self._is_in_order or unit.start, unit.number))

    # Starting units

    def _top_up(self) -> None:
        ledger = self._ledger
        try:
            while len(ledger.under_way) < (self._ahead + 1) * self._batch_size:
                if self._is_exhausted and not ledger.to_restart:
                    return
                number = ledger.next_to_start()
                if (given := _call("source", self._source, number)) is not None:
                    ledger.start(Unit(number, self._production(number, given), ledger.batches))
                elif ledger.to_restart:
                    raise DataProtoError(
                        f"source({number}) gave a unit before, and now gives None."
                    )
                else:
                    self._is_exhausted = True
        finally:
            self._begin_episodes()

    def _production(self, number: int, given: Any) -> Production:
        began = next_order()
        try:
            made = _call("produce", self._produce, given)
        except Exception as error:
            if cause_of_outage(error) is not None:
                raise
            if self._retries or self._on_error == "skip":
                return Failed(error)
            raise _naming(number, error)  # noqa: B904 (It is the same error.)
        if isinstance(made, DataProtoFuture):
            return Chain(made, began)
        if inspect.iscoroutine(made):
            return Episode(number, made)
        raise DataProtoError(
            f"produce must return a future, not a {type(made).__name__}. "
            "Call group.method.submit(unit), or make it an `async def`."
        )

    def _begin_episodes(self) -> None:
        if episodes := self._ledger.unbegun:
            LOOP.start(episodes.copy(), waiting.Wait(self._unfinished, "episodes to start"))
            episodes.clear()

    def _restart_later(self, units: list[Unit]) -> None:
        self._ledger.restart_later(units)
        productions = [unit.production for unit in sorted(units, key=lambda unit: -unit.serial)]
        for production in productions:
            production.cancel()
        wait_for_cleanup([each for each in productions if isinstance(each, Episode)])

    # Judging them

    def _next_finished(self) -> Unit:
        ledger = self._ledger
        about = waiting.Wait(ledger.candidates, "a stream")  # Another unit's end is no progress.
        while not isinstance(found := ledger.next_to_judge(), Unit):
            if self._is_in_order:  # Only one unit matters, so no other's end need wake this thread.
                [unit] = ledger.candidates()
                self._wait_for(unit)
                return unit
            self._wait([found], about)
        return found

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
            failure = error
        else:
            if self._keep is None or _call("keep", self._keep, future):
                self._ledger.keep(unit)
            else:
                self._reject(unit, future.get_metrics())
            return
        if (cause := cause_of_outage(failure)) is not None:
            self._recover(unit, cause)
        else:
            self._charge(unit, failure)

    def _recover(self, unit: Unit, error: BaseException) -> None:
        """The failure is not the unit's own, and may have taken others down too."""
        outages = outages_of(error)
        # A try that began after an outage was dealt with, and still meets it, would do so for ever.
        is_news = not all(unit.started_at < each.dealt_with_at < math.inf for each in outages)
        acknowledge(error)
        others = (each for each in self._ledger.under_way.values() if each is not unit)
        self._restart_later([unit, *(each for each in others if _is_victim(each, outages))])
        if is_news:
            raise error

    def _charge(self, unit: Unit, error: Exception) -> None:
        """The unit has used up a try."""
        failures = self._ledger.failures.pop(unit.number, 0) + 1
        if failures <= self._retries:
            self._ledger.failures[unit.number] = failures
            self.metrics.add("stream/retries", 1, reduce="sum")
            self._restart_later([unit])
        elif self._on_error == "skip":
            _log.warning("Unit %d failed, and is skipped.", unit.number, exc_info=error)
            unit.production.cancel()
            self.metrics.add("stream/failed", 1, reduce="sum")
            self._reject(unit, Metrics(), error)
        else:
            self._restart_later([unit])
            raise _naming(unit.number, error)

    def _reject(self, unit: Unit, measured: Metrics, error: Exception | None = None) -> None:
        self._ledger.reject(unit)
        self.metrics.add("stream/rejected", 1, reduce="sum")
        self.metrics.merge(measured)  # Only now, so that if it raises, it does so once.
        if (count := self._ledger.rejected_in_a_row) < _REJECTED_BATCHES * self._batch_size:
            return
        self._ledger.rejected_in_a_row = 0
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
        units = [unit for _, unit in sorted(self._ledger.kept.items())]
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
            "staleness": [self._ledger.batches - unit.start for unit in units],
        }
        labels = DataProto(
            {name: torch.from_numpy(np.repeat(each, lengths)) for name, each in columns.items()},
            metrics=self.metrics,
        )
        labels.metrics.add("stream/rejected", 0, reduce="sum")
        self.metrics = Metrics()  # If they cannot join the batch's, that is raised once.
        length_of(batch := rows.union(labels))
        self._ledger.deliver_kept()
        return batch


def _call(name: str, function: Callable[[Any], T], argument: Any) -> T:
    try:
        return function(argument)
    except StopIteration as error:  # It would pass for the end of the stream.
        raise DataProtoError(
            f"The stream's {name} raised StopIteration. To end a stream, source returns None, as "
            "with next(loader, None)."
        ) from error


def _naming(number: int, error: Exception) -> Exception:
    if getattr(error, "unit", None) is None:  # Units that share a future share its error.
        add_context(error, before=f"In unit {number}")
    vars(error)["unit"] = number
    return error


def _is_victim(unit: Unit, outages: Sequence[Outage]) -> bool:
    """Whether the unit has failed by one of these, or by one that has been dealt with."""
    if not any(part.has_failed for part in unit.production.parts):
        return False
    try:
        unit.production.future()._finished_result()
    except Exception as error:
        cause = cause_of_outage(error)
        return cause is not None and all(o in outages or o.is_dealt_with for o in outages_of(cause))
    return False
