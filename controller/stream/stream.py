"""`Stream`: batches for a learner, from producers that are kept busy while it trains."""

from __future__ import annotations

import inspect
import logging
import math
import os
import sys
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch

from controller.call.submit import noted
from controller.control import waiting
from controller.control.caller import CALLER, calling
from controller.control.order import FIRST
from controller.control.waiting import EPISODES, Wait
from controller.diagnosis import survey, watchdog
from controller.errors import WorkerError, add_context
from controller.future import DataProtoFuture, length_of
from controller.scheduling.faults import Outage, outage_of
from controller.stream import episodes
from controller.stream.episodes import Episode
from controller.stream.ledger import Ledger
from controller.stream.selection import Selection
from controller.stream.state import COUNTS, STATE_VERSION, State, read_folder, write_folder
from controller.stream.tries import Future, Try
from dataproto import DataProto, DataProtoError, Metrics, transit
from dataproto.transit import Key, whole_number

T = TypeVar("T")

_log = logging.getLogger("controller")
_REJECTED_BATCHES = 100  # this many batches' worth of rejections in a row raise


class Stream:
    """An iterator of batches, each the future of `batch_size` units, such as prompts.

    A unit's *staleness* is the number of batches that were handed out between its start and its
    own batch. It never exceeds `max_staleness`, and no unit is dropped for being slow. A batch has
    the int64 columns `unit` and `staleness`. The functions are called inside `next()`.

    ```python
    def sync():
        return generator.load.submit(actor.weights.submit())

    with Stream(prompt_at, generator.generate.submit, batch_size=64, sync=sync) as stream:
        for batch in stream:
            actor.update(batch)
    ```

    `next()` raises after `100 * batch_size` rejections in a row, and if the source ends with every
    unit skipped. Units that cannot be joined raise, and stay pending.

    Without `sync`, an episode must hold no lock that episodes share while it awaits a call: a later
    one could hold it behind a load, which waits for an earlier one that needs it. A task that an
    episode starts has that episode's place in the order, so do not use such a task to make the
    calls of other episodes.

    Args:
        source: `source(i)` is unit `i`, or None at the end. It may be asked for a unit again.
            Each try gets its own copy of the unit's lists, dicts and sets.
        produce: `produce(unit)` starts a unit's work, and returns the future of its rows. Or
            it is an `async def`, an *episode*, that returns a batch or the future of one.
        batch_size: The units in a batch. The last batch may have fewer.
        ahead: How many batches' units are under way beyond the next one's. 0 is synchronous.
        max_staleness: By default `ahead`, and then units come in source order, whatever their
            timing. With more, quick units overtake slow ones as far as the bound allows.
        sync: `sync()` sends the learner's weights, and returns the future of their load. Every
            `next()` calls it before it starts any unit, so `staleness` is the age of a unit's
            weights. The stream does not wait for the load, and raises its failure. An episode's
            code starts once its load has been sent.
        keep: `keep(future)` sees each finished unit. One that it rejects is replaced.
        pad_values: As for `DataProto.concat`, for units of different widths.
        retries: How many times a unit that fails starts afresh.
        on_error: What then becomes of it. With "raise", `next()` raises its error, whose `unit` is
            its number. With "skip" it is logged, and replaced as a rejected unit is.
    """

    def __init__(
        self,
        source: Callable[[int], Any],
        produce: Callable[[Any], Awaitable[Any]],
        batch_size: int,
        *,
        ahead: int = 1,
        max_staleness: int | None = None,
        sync: Callable[[], DataProtoFuture[Any]] | None = None,
        keep: Callable[[DataProtoFuture[DataProto]], bool] | None = None,
        pad_values: Mapping[Key, Any] | None = None,
        retries: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        self._source, self._produce, self._keep = source, produce, keep
        self._sync, self._pad_values = sync, pad_values
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._ahead = whole_number("ahead", ahead, 0)
        bound = self._ahead if max_staleness is None else max_staleness
        self._max_staleness = whole_number("max_staleness", bound, self._ahead)
        self._retries, self._on_error = whole_number("retries", retries, 0), on_error
        if on_error not in ("raise", "skip"):
            raise DataProtoError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
        self._is_in_order = self._max_staleness == self._ahead
        self._ledger = self._new_ledger()
        self._loads: list[Future] = []  # from `sync`, until they are known to have succeeded
        self._load: Future | None = None  # the last
        self._last_skipped: Exception | None = None  # until the first batch
        self._is_exhausted = self._is_closed = False
        self._loop_user = object()  # The episodes' loop runs on between batches, until this leaves.
        weakref.finalize(self, EPISODES.release, self._loop_user).atexit = False
        caller = sys._getframe(1)
        self._made_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        survey.streams[self] = None
        watchdog.start()

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of units: `started` is the sum of `delivered`, `rejected` and `pending`."""
        ledger = self._ledger
        return {
            "started": ledger.started,
            "delivered": ledger.delivered,
            "rejected": ledger.rejected,
            "pending": len(ledger.under_way) + len(ledger.to_restart),
        }

    @property
    def metrics(self) -> Metrics:
        """What will ride on the next batch. After the last batch it stays here.

        That is the metrics of rejected units, the timer `stream/wait`, and the sums
        `stream/rejected`, `stream/retries` and `stream/failed`.
        """
        return self._ledger.metrics

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataProtoFuture[DataProto]:
        """The next batch. If a failure is raised here, the next call starts its units afresh."""
        if self._is_closed:
            raise StopIteration
        waiting.refuse_to_block("next() of a stream")
        ledger = self._ledger
        with ledger.metrics.timer("stream/wait"):
            self._synchronize()
            self._top_up()
            while len(ledger.kept) < self._batch_size and ledger.has_unjudged:
                finished = self._next_finished()
                if self._are_loads_sound():
                    self._judge(finished)
                self._top_up()
        if not ledger.kept:
            raise self._the_end()
        batch, after = self._joined(), ledger.after_delivery()
        try:
            self._ledger, self._last_skipped = after, None
            return batch
        except BaseException:  # Ctrl-C came between the two lines.
            self._ledger = ledger
            raise

    def close(self) -> None:
        """Cancel the work on pending units. They stay pending in `state_dict()`.

        Episodes are cancelled with their tasks and calls, but for the calls of stateful sessions.
        They get 10 seconds for their `finally` blocks.
        """
        self._is_closed, self._loads, self._load = True, [], None
        self._restart_later(list(self._ledger.under_way.values()))
        EPISODES.release(self._loop_user)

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

        `keep` is not called. A state with `results` loads only into a stream with the same
        `batch_size`, `ahead` and `max_staleness`. One without them holds no metrics.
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
            ledger.add(done := Try(number, ledger.batches - staleness, FIRST))
            done.follow(DataProtoFuture.concat([batch]))
        for number, (tries, problem) in saved.failures.items():
            # The unbroken stream would retry or skip it in its turn, and not start it now.
            if tries < self._retries or self._on_error == "skip":
                ledger.failures[number] = tries
                ledger.add(failed := Try(number, ledger.batches, FIRST))
                failed.fail(WorkerError(f"It had failed when its stream was saved: {problem}"))
        ledger.to_restart = sorted(saved.pending - ledger.under_way.keys())
        self._restart_later(list(self._ledger.under_way.values()))
        for call in (call for load in self._loads for call in load._calls):
            call.claim()  # The next `next()` loads the weights anew, whatever becomes of these.
        self._ledger, self._loads, self._load = ledger, [], None
        self._is_exhausted = self._is_closed = False

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `state_dict(wait=True)` to a folder, whole or not at all.

        It replaces a stream that was saved there before, and leaves other files alone. The folder
        has version 2: `stream.json`, with the state and SHA-256 checksums, and a subfolder of saved
        batches. Version 1 has no checksums, and still loads.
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
        for number, one in sorted(ledger.under_way.items()):
            if not one.is_done:
                waiting.refuse_to_block("waiting for a stream")
                Wait([[one]]).block()
            try:
                results[number] = one.rows()._finished_result().fetch()
                staleness.append([number, ledger.batches - one.start])
            except Exception as error:  # The `next()` that needs the unit deals with it.
                failed.append(number)
                if _cause_of_outage(error) is None:
                    problem = str(error).partition("\n")[0]
                    failures.append([number, ledger.failures.get(number, 0), problem])
        # A `next()` that raised may have left the metrics of rejected units.
        if results and self.metrics:
            first = results[min(results)]
            first.metrics = first.metrics.copy().merge(self.metrics)
        state = {"results": results, "staleness": staleness, "failed": failed}
        return state | {"failures": failures} if failures else state

    def _unfinished(self) -> list[Try]:
        """The tries that are at work, with the one that is due first. Any thread may ask."""
        at_work = (each for each in self._ledger.under_way.copy().values() if not each.is_done)
        return sorted(at_work, key=lambda each: (self._is_in_order or each.start, each.unit))

    # Starting units

    def _synchronize(self) -> None:
        self._load = None
        self._are_loads_sound()
        if self._sync is not None:
            if not isinstance(load := self._sync(), DataProtoFuture):
                raise DataProtoError(
                    f"sync must return the future of the load, not a {type(load).__name__}. "
                    "Write: return generators.load.submit(learner.weights.submit())."
                )
            self._loads.append(load)
            self._load = load

    def _are_loads_sound(self) -> bool:
        """If one has failed, its units start afresh, and its failure is raised if still unread."""
        for load in [each for each in self._loads if each.done()]:
            self._loads.remove(load)
            try:
                load._finished_result()
            except Exception as error:
                self._restart_later([e for e in self._ledger.under_way.values() if e.load is load])
                outage = outage_of(error)
                if load is self._load or not (outage and outage.is_known):
                    raise noted(error)  # noqa: B904 (It is the same error.)
                return False
        return True

    def _top_up(self) -> None:
        ledger = self._ledger
        try:
            while len(ledger.under_way) < (self._ahead + 1) * self._batch_size:
                if self._is_exhausted and not ledger.to_restart:
                    return
                number = ledger.next_to_start()
                if (given := _call("source", self._source, number)) is not None:
                    ledger.start(self._try(number, transit.unshared(given)))
                elif ledger.to_restart:
                    raise DataProtoError(
                        f"source({number}) gave a unit before, and now gives None."
                    )
                else:
                    self._is_exhausted = True
        finally:
            self._begin_episodes()

    def _try(self, number: int, unit: Any) -> Try:
        facts = number, self._ledger.batches, CALLER.get().next_place(), self._load
        try:
            made = _call("produce", self._produce, unit)
        except Exception as error:
            if _cause_of_outage(error) is not None:
                raise
            if not (self._retries or self._on_error == "skip"):
                raise _naming(number, error)  # noqa: B904 (It is the same error.)
            (one := Try(*facts)).fail(error)
            return one
        if inspect.iscoroutine(made):
            return Episode(*facts, made)
        if not isinstance(made, DataProtoFuture):
            raise DataProtoError(
                f"produce must return a future, not a {type(made).__name__}. "
                "Call group.method.submit(unit), or make it an `async def`."
            )
        (one := Try(*facts)).follow(made)
        return one

    def _begin_episodes(self) -> None:
        if unbegun := self._ledger.unbegun:
            EPISODES.keep(self._loop_user)
            episodes.start(unbegun.copy(), self._load)
            unbegun.clear()

    def _restart_later(self, tries: list[Try]) -> None:
        self._ledger.restart_later(tries)
        _cancel(tries)

    # Judging them

    def _next_finished(self) -> Try:
        ledger = self._ledger
        while not isinstance(found := ledger.next_to_judge(), Try):
            # Only the end of a unit that may take the place counts as progress.
            Wait(
                [[found]], name="a stream", about=lambda: [[e] for e in ledger.candidates()]
            ).block()
        if not found.is_done:
            Wait([[found]]).block()
        return found

    def _judge(self, one: Try) -> None:
        """Keep a finished unit, or drop it."""
        try:
            length_of(future := one.rows())
        except Exception as error:
            failure = error
        else:
            if self._keep is None or _call("keep", self._keep, future):
                self._ledger.keep(one)
            else:
                self._reject(one, future.get_metrics())
            return
        if (cause := _cause_of_outage(failure)) is not None:
            self._recover(one, cause)
        else:
            self._charge(one, failure)

    def _recover(self, one: Try, error: BaseException) -> None:
        """The failure is not the unit's own, and may have taken others down too."""
        outage = outage_of(error)
        assert outage is not None
        # A try that began after an outage was known, and still meets it, would do so for ever.
        is_news = not one.made_at < outage.known_since < math.inf
        noted(error)
        others = (each for each in self._ledger.under_way.values() if each is not one)
        self._restart_later([one, *(each for each in others if _is_victim(each, outage))])
        if is_news:
            raise error

    def _charge(self, one: Try, error: Exception) -> None:
        """The unit has used up a try."""
        if self._ledger.failures.get(one.unit, 0) < self._retries:
            self._ledger.retry(one)
            _cancel([one])
        elif self._on_error == "skip":
            _log.warning("Unit %d failed, and is skipped.", one.unit, exc_info=error)
            one.cancel()
            self._last_skipped = None if self._ledger.batches else error
            (failed := Metrics()).add("stream/failed", 1, reduce="sum")
            self._reject(one, failed, error)
        else:
            self._ledger.failures.pop(one.unit, None)
            self._restart_later([one])
            raise _naming(one.unit, error)

    def _reject(self, one: Try, measured: Metrics, error: Exception | None = None) -> None:
        self._ledger.reject(one, measured)
        if (count := self._ledger.rejected_in_a_row) < _REJECTED_BATCHES * self._batch_size:
            return
        self._ledger.rejected_in_a_row = 0
        if error is not None:
            raise DataProtoError(
                f"{count} units in a row were skipped or rejected, so no batch can be filled. The "
                f"last, unit {one.unit}, failed: {error}"
            ) from error
        raise DataProtoError(
            f"keep has rejected {count} units in a row, so no batch can be filled. Loosen it, "
            "or give the stream units that it can keep."
        )

    def _joined(self) -> DataProtoFuture[DataProto]:
        """The batch of the kept units."""
        ledger = self._ledger
        tries = [each for _, each in sorted(ledger.kept.items())]
        futures = [each.rows() for each in tries]
        try:
            rows = DataProtoFuture.concat(futures, self._pad_values)
            length_of(rows)
        except DataProtoError as error:
            numbers = ", ".join(str(each.unit) for each in tries[:8]) + ", ..." * (len(tries) > 8)
            add_context(error, before=f"In the batch of units [{numbers}]")
            raise
        lengths = [length_of(future) for future in futures]
        columns = {
            "unit": [each.unit for each in tries],
            "staleness": [ledger.batches - each.start for each in tries],
        }
        labels = DataProto(
            {name: torch.from_numpy(np.repeat(each, lengths)) for name, each in columns.items()},
            metrics=ledger.metrics,
        )
        labels.metrics.add("stream/rejected", 0, reduce="sum")
        try:
            length_of(batch := rows.union(labels))
        except DataProtoError:
            ledger.metrics = Metrics()  # If they cannot join the batch's, that is raised once.
            raise
        return batch

    def _the_end(self) -> Exception:
        EPISODES.release(self._loop_user)
        if (error := self._last_skipped) is None:
            return StopIteration()
        self._last_skipped = None
        ended = DataProtoError(
            f"The source has ended with no batch: all its {self._ledger.rejected} units were "
            f"skipped or rejected. The last to fail raised: {error}"
        )
        ended.__cause__ = error
        return ended


def _call(name: str, function: Callable[[Any], T], argument: Any) -> T:
    try:
        with calling(is_callback=True):  # Another call's failure must not pass for the unit's.
            return function(argument)
    except StopIteration as error:  # It would pass for the end of the stream.
        raise DataProtoError(
            f"The stream's {name} raised StopIteration. To end a stream, source returns None, as "
            "with next(loader, None)."
        ) from error


def _cancel(tries: list[Try]) -> None:
    for each in sorted(tries, key=lambda each: each.order, reverse=True):
        each.cancel()
    episodes.wait_for_cleanup([each for each in tries if isinstance(each, Episode)])


def _naming(number: int, error: Exception) -> Exception:
    if getattr(error, "unit", None) is None:  # Units that share a future share its error.
        add_context(error, before=f"In unit {number}")
    vars(error)["unit"] = number
    return error


def _cause_of_outage(error: BaseException) -> BaseException | None:
    """The error that names an outage: this one, or one that it wraps, as a `TaskGroup` does."""
    unvisited, seen = [error], set()
    while unvisited:
        if outage_of(each := unvisited.pop()):
            return each
        seen.add(id(each))
        wrapped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        causes = (*wrapped, each.__cause__)
        unvisited += [cause for cause in causes if cause is not None and id(cause) not in seen]
    return None


def _is_victim(one: Try, outage: Outage) -> bool:
    """Whether it has failed by this outage, or by one that is known."""
    try:
        if one.has_failed:
            one.rows()._finished_result()
    except Exception as error:
        its = outage_of(_cause_of_outage(error) or error)
        return its is not None and (its is outage or its.is_known)
    return False
