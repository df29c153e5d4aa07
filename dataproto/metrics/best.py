"""`BestTracker`: the best step so far, and when to stop."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal

from dataproto.errors import DataProtoError, MissingKeyError


class BestTracker:
    """Follows one reduced metric, to find the best step and to stop early.

    A value is a new best if it beats `best` by more than `min_delta`: downwards with
    `mode="min"`, and upwards with `mode="max"`. NaN is never a best.

    >>> tracker = BestTracker("loss", "min", patience=1)
    >>> [tracker.update({"loss": loss}) for loss in (3.0, 2.0, 2.5, 2.0)], tracker.should_stop
    ([True, True, False, False], True)
    """

    def __init__(
        self,
        key: str,
        mode: Literal["min", "max"],
        patience: int | None = None,
        min_delta: float = 0.0,
    ) -> None:
        if mode not in ("min", "max"):
            raise DataProtoError(f"mode must be 'min' or 'max', not {mode!r}.")
        for name, value in (("patience", patience or 0), ("min_delta", min_delta)):
            if not (isinstance(value, numbers.Real) and value >= 0):
                raise DataProtoError(f"{name} must be a number, and not negative; it is {value!r}.")
        self.key, self.mode, self.patience, self.min_delta = key, mode, patience, min_delta
        self.best: float | None = None
        self._since_best = 0

    def update(self, reduced: Mapping[str, float]) -> bool:
        """Take the result of `reduce_metrics` or `flush`. True if it is a new best."""
        if self.key not in reduced:
            raise MissingKeyError(
                f"There is no metric {self.key!r} to track. The keys are {list(reduced)}."
            )
        try:
            value = float(reduced[self.key])
        except (TypeError, ValueError) as error:
            raise DataProtoError(
                f"Metric {self.key!r} is {reduced[self.key]!r}, not one number. "
                "Pass the result of reduce_metrics() or flush()."
            ) from error
        if self.best is None:
            improved = not math.isnan(value)
        else:
            gain = self.best - value if self.mode == "min" else value - self.best
            improved = gain > self.min_delta
        if improved:
            self.best = value
        self._since_best = 0 if improved else self._since_best + 1
        return improved

    @property
    def should_stop(self) -> bool:
        """True after more than `patience` updates without a new best."""
        return self.patience is not None and self._since_best > self.patience

    def state_dict(self) -> dict[str, Any]:
        """The best value and the updates since, as plain data."""
        return {"key": self.key, "mode": self.mode, "best": self.best, "since": self._since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict()` of a tracker with the same key and mode."""
        fits = isinstance(state, Mapping) and state.keys() == self.state_dict().keys()
        if not fits or (state["key"], state["mode"]) != (self.key, self.mode):
            raise DataProtoError(
                f"{state!r} is not the state of a BestTracker({self.key!r}, {self.mode!r})."
            )
        self.best, self._since_best = state["best"], state["since"]
