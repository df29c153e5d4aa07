"""`Stream`: batches for a learner, from producers that are kept busy while it trains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from controller.future import DataProtoFuture, length_of, wait
from dataproto import DataProto, DataProtoError, Metrics
from dataproto.transit import Key, whole_number

_STATE_VERSION = 1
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


@dataclass
class _Unit:
    future: DataProtoFuture[DataProto]
    started: int  # how many batches had been handed out by then
    is_kept: bool = False


class Stream:
    """An iterator of batches, each the future of `batch_size` units, such as prompts.

    A unit's *staleness* is the number of batches that were handed out between its start and its
    own batch. It never exceeds `max_staleness`, and no unit is dropped for being slow. A batch has
    the int64 columns `unit` and `staleness`. All three functions run inside `next()`.

    ```python
    with Stream(prompt_at, generator.generate.submit, batch_size=64, ahead=1) as stream:
        for batch in stream:
            actor.update(batch)
            generator.load.submit(actor.weights.submit())
    ```

    Args:
        source: `source(i)` is unit `i`, or None at the end. It may be asked for a unit again.
        produce: `produce(unit)` starts a unit's work, and returns the future of its rows.
        batch_size: The units in a batch. The last batch may have fewer.
        ahead: How many batches' units are under way beyond the next one's. 0 is synchronous.
        max_staleness: By default `ahead`, and then units come in source order, whatever their
            timing. With more, quick units overtake slow ones as far as the bound allows.
        keep: `keep(future)` sees each finished unit. One that it rejects is replaced.
        pad_values: As for `DataProto.concat`, for units of different widths.

    Attributes:
        metrics: What will ride on the next batch: the metrics of rejected units, the sum
            `stream/rejected` and the timer `stream/wait`. After the last batch they stay here.
    """

    def __init__(
        self,
        source: Callable[[int], DataProto | None],
        produce: Callable[[DataProto], DataProtoFuture[DataProto]],
        batch_size: int,
        *,
        ahead: int = 1,
        max_staleness: int | None = None,
        keep: Callable[[DataProtoFuture[DataProto]], bool] | None = None,
        pad_values: Mapping[Key, Any] | None = None,
    ) -> None:
        self._source, self._produce, self._keep = source, produce, keep
        self._pad_values = pad_values
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._ahead = whole_number("ahead", ahead, 0)
        bound = self._ahead if max_staleness is None else max_staleness
        self._max_staleness = whole_number("max_staleness", bound, self._ahead)
        self.metrics = Metrics()
        self._under_way: dict[int, _Unit] = {}  # by number
        self._to_restart: list[int] = []  # pending units that have no future, in order
        self._started = self._delivered = self._rejected = self._batches = 0
        self._rejected_in_a_row = 0
        self._is_exhausted = self._is_closed = False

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
        """The next batch. If a unit's failure is raised here, the next call starts it afresh."""
        if self._is_closed:
            raise StopIteration
        with self.metrics.timer("stream/wait"):
            self._top_up()
            kept = sum(unit.is_kept for unit in self._under_way.values())
            while kept < self._batch_size and (candidates := self._candidates(kept)):
                kept += self._judge(self._first_finished(candidates))
        if not kept:
            raise StopIteration
        return self._hand_out()

    def close(self) -> None:
        """Cancel the work on pending units. They stay pending in `state_dict()`."""
        self._is_closed = True
        self._abandon_units()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self, wait: bool = False) -> dict[str, Any]:
        """Where the stream is, as plain JSON data. A stream that loads it restarts pending units.

        With `wait`, this waits for those units and adds their batches under `results`, by number.
        A stream that loads these goes on exactly as this one does. A unit that has failed has no
        result, and is listed under `failed`.
        """
        state: dict[str, Any] = {
            "version": _STATE_VERSION,
            "settings": self._settings(),
            "batches": self._batches,
            "started": self._started,
            "delivered": self._delivered,
            "rejected": self._rejected,
            "rejected_in_a_row": self._rejected_in_a_row,
            "pending": sorted([*self._under_way, *self._to_restart]),
        }
        if wait:
            state |= {"results": {}, "staleness": [], "failed": []}
            for number, unit in sorted(self._under_way.items()):
                try:
                    state["results"][number] = unit.future.get()
                    state["staleness"].append([number, self._batches - unit.started])
                except Exception:  # The `next()` that needs the unit raises it.
                    state["failed"].append(number)
            # A `next()` that raised may have left the metrics of rejected units.
            if state["results"] and self.metrics:
                first = state["results"][min(state["results"])]
                first.metrics = first.metrics.copy().merge(self.metrics)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Whatever this stream had under way is cancelled."""
        try:
            if state["version"] != _STATE_VERSION:
                raise ValueError(f"its version is {state['version']}, not {_STATE_VERSION}")
            names = "batches", "started", "delivered", "rejected", "rejected_in_a_row"
            batches, *counts = (int(state[name]) for name in names)
            staleness = dict(state.get("staleness", ()))
            finished = {
                int(number): _Unit(
                    DataProtoFuture.concat([batch]), batches - staleness[int(number)]
                )
                for number, batch in state.get("results", {}).items()
            }
            to_restart = sorted(set(state["pending"]) - finished.keys())
            saved_with = state["settings"]
            started, delivered, rejected, _ = counts
            if started != delivered + rejected + len(finished) + len(to_restart):
                raise ValueError("its counts do not add up")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataProtoError(
                f"Cannot load this as a Stream's state_dict(): {error!r}."
            ) from error
        if finished and saved_with != self._settings():
            raise DataProtoError(
                f"These results were made with {saved_with}, and could be too stale for "
                f"{self._settings()}. Use the same settings, or drop the key 'results'."
            )
        self._abandon_units()
        self._under_way, self._to_restart, self._batches = finished, to_restart, batches
        self._started, self._delivered, self._rejected, self._rejected_in_a_row = counts
        self._is_exhausted = self._is_closed = False
        self.metrics = Metrics()

    def _settings(self) -> dict[str, int]:
        return {
            "batch_size": self._batch_size,
            "ahead": self._ahead,
            "max_staleness": self._max_staleness,
        }

    def _abandon_units(self) -> None:
        for number in sorted(self._under_way, reverse=True):
            self._under_way[number].future.cancel()
        self._under_way, self._to_restart = {}, sorted([*self._to_restart, *self._under_way])

    def _top_up(self) -> None:
        while len(self._under_way) < (self._ahead + 1) * self._batch_size:
            is_new = not self._to_restart
            if is_new and self._is_exhausted:
                return
            number = self._started if is_new else self._to_restart[0]
            if (unit := self._source(number)) is None:
                if not is_new:
                    raise DataProtoError(
                        f"source({number}) gave a unit before, and now gives None."
                    )
                self._is_exhausted = True
                return
            if not isinstance(future := self._produce(unit), DataProtoFuture):
                raise DataProtoError(
                    f"produce must return a future, not a {type(future).__name__}. "
                    "Call group.method.submit(unit)."
                )
            self._under_way[number] = _Unit(future, self._batches)
            self._started, self._to_restart = self._started + is_new, self._to_restart[1:]

    def _candidates(self, kept: int) -> list[int]:
        """The units that may take the batch's next place, the oldest first."""
        units = {n: unit for n, unit in self._under_way.items() if not unit.is_kept}
        if self._max_staleness == self._ahead:
            return [min(units)] if units else []
        # A quick unit may be taken only if that leaves room for all that fall due before it.
        by_start, older = Counter(unit.started for unit in units.values()), 0
        for started in sorted(by_start):
            older += by_start[started]
            batches_left = started + self._max_staleness - self._batches + 1
            if older >= batches_left * self._batch_size - kept:
                return sorted(n for n, unit in units.items() if unit.started <= started)
        return sorted(units)

    def _first_finished(self, candidates: list[int]) -> int:
        futures = {self._under_way[number].future: number for number in candidates}
        finished = next((future for future in futures if future.done()), None)
        return futures[finished or wait(futures)[0][0]]

    def _judge(self, number: int) -> bool:
        """Keep a finished unit, or reject and replace it."""
        unit = self._under_way[number]
        try:
            length_of(unit.future)
        except Exception:
            unit.future.cancel()  # It may be made of other calls, which nobody will read now.
            del self._under_way[number]
            self._to_restart = sorted([*self._to_restart, number])
            raise
        if self._keep is None or self._keep(unit.future):
            unit.is_kept, self._rejected_in_a_row = True, 0
            return True
        self.metrics.merge(unit.future.get_metrics())
        self.metrics.add("stream/rejected", 1, reduce="sum")
        del self._under_way[number]
        self._rejected += 1
        self._rejected_in_a_row += 1
        if (count := self._rejected_in_a_row) >= _REJECTED_BATCHES * self._batch_size:
            self._rejected_in_a_row = 0
            raise DataProtoError(
                f"keep has rejected {count} units in a row, so no batch can be filled. Loosen it, "
                "or give the stream units that it can keep."
            )
        self._top_up()
        return False

    def _hand_out(self) -> DataProtoFuture[DataProto]:
        units = {n: unit for n, unit in sorted(self._under_way.items()) if unit.is_kept}
        futures = [unit.future for unit in units.values()]
        lengths = [length_of(future) for future in futures]
        columns = {
            "unit": list(units),
            "staleness": [self._batches - u.started for u in units.values()],
        }
        labels = DataProto(
            {
                name: torch.from_numpy(np.repeat(values, lengths))
                for name, values in columns.items()
            },
            metrics=self.metrics,
        )
        labels.metrics.add("stream/rejected", 0, reduce="sum")
        batch = DataProtoFuture.concat(futures, self._pad_values).union(labels)
        for number in units:
            del self._under_way[number]
        self._delivered += len(units)
        self._batches += 1
        self.metrics = Metrics()
        return batch
