"""Places to send reduced metrics, behind one interface."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from dataproto.errors import DataProtoError, import_extra
from dataproto.metrics import distribution
from dataproto.metrics.distribution import Median
from dataproto.metrics.stats import Stats


class Logger(ABC):
    """A place to send reduced metrics. A subclass implements `write` and `close`.

    As a context manager, a logger closes when its block ends.
    """

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Log the result of `reduce_metrics` or `flush`, or any dict of numbers, at `step`.

        A distribution's histogram, of up to 64 equal bins, rides on the value of `KEY/p50`, which
        is a subclass of `float`. So it survives renaming and filtering the dict. `float()` drops
        it, as `yaml.safe_dump` and `torch.load(weights_only=True)` need.
        """
        numbers, distributions = {}, {}
        for key, value in metrics.items():
            try:
                numbers[key] = float(value)
            except (TypeError, ValueError) as error:
                raise DataProtoError(
                    f"Cannot log {key!r}: {value!r} is not one number. "
                    "Log the result of reduce_metrics() or flush()."
                ) from error
            if isinstance(value, Median):
                name = key.removesuffix(f"/{distribution.MEDIAN}")
                name = f"{name}/histogram" if name in metrics or name == "step" else name
                distributions[name] = value.distribution
        if numbers.pop("step", step) != step:
            raise DataProtoError("The key 'step' is the step's own number. Rename that metric.")
        self.write(numbers, int(step))
        if distributions:
            self._write_distributions(distributions, int(step))

    @abstractmethod
    def write(self, metrics: dict[str, float], step: int) -> None:
        """Send one step's numbers, which `log` has checked, to their destination."""

    @abstractmethod
    def close(self) -> None:
        """Finish writing, and release what the logger holds."""

    def _write_distributions(self, distributions: dict[str, Stats], step: int) -> None:
        """For a destination that draws histograms."""
        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class JsonlLogger(Logger):
    """Appends one strict-JSON object a step.

    JSON has no NaN or infinity, so they are the strings "NaN", "Infinity" and "-Infinity", which
    `float` reads. A line goes out in one write, so a killed run leaves whole lines.

    As a part of `Checkpoints`, it gives a resumed run a log that has each step once.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        self._cut_at: int | None = None  # the size to go back to before the next line
        if self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")  # Keep the next line apart from one that a crash cut.

    def write(self, metrics: dict[str, float], step: int) -> None:
        """Append one line."""
        strict = {k: v if math.isfinite(v) else json.dumps(v) for k, v in metrics.items()}
        line = json.dumps({"step": step, **strict}).encode() + b"\n"
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)
            self._cut_at = None
        end = self._file.seek(0, os.SEEK_END)
        try:
            while line:  # A write is short only when the disk fills; the next one then raises.
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(end)
            raise

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def state_dict(self) -> dict[str, Any]:
        """Where the log ends, as plain data. Its lines are then on disk."""
        os.fsync(self._file.fileno())
        lines = [line.strip() for line in self._content()[: self._cut_at].splitlines()]
        last = next((line for line in reversed(lines) if _step_of(line) is not None), None)
        return {"last_line": last and last.decode(), "times": lines.count(last) if last else 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state_dict()`: the next `log` replaces the lines that came after it.

        Until then they stay, so a program that resumes only to evaluate loses none.
        """
        if not isinstance(state, Mapping) or state.keys() != {"last_line", "times"}:
            raise DataProtoError(f"{state!r:.80} is not the state of a JsonlLogger.")
        lines = self._content().splitlines(keepends=True)
        last = (state["last_line"] or "").encode()
        if last and (ends := [n for n, line in enumerate(lines, 1) if line.strip() == last]):
            kept = ends[: state["times"]][-1]
        else:  # It had no line, or has been edited since. Then the steps tell where to cut.
            last_step, steps = _step_of(last), enumerate(map(_step_of, lines))
            later = (n for n, s in steps if s is not None and (last_step is None or s > last_step))
            kept = next(later, len(lines))
        self._cut_at = sum(map(len, lines[:kept]))

    def _content(self) -> bytes:
        self._file.seek(0)
        return self._file.readall()


def _step_of(line: bytes) -> int | None:
    """None for any other line, such as one that a crash has cut."""
    try:
        return int(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return None


class TensorBoardLogger(Logger):
    """Writes TensorBoard event files, with a histogram for each distribution.

    It needs the extra `tensorboard`.

    With `purge_step`, TensorBoard hides what earlier files hold from that step on.
    """

    def __init__(self, directory: str | os.PathLike[str], purge_step: int | None = None) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.fspath(directory), purge_step=purge_step)

    def write(self, metrics: dict[str, float], step: int) -> None:
        """Write a scalar for each key."""
        now = time.time()
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step, walltime=now)
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()

    def _write_distributions(self, distributions: dict[str, Stats], step: int) -> None:
        for key, pooled in distributions.items():
            counts, edges = distribution.even_histogram(pooled)
            if len(counts):
                squares = pooled.spread + pooled.total * pooled.mean
                extremes = max(edges[0], pooled.low), min(edges[-1], pooled.high)
                summary = *extremes, sum(counts), pooled.total, squares
                self._writer.add_histogram_raw(key, *summary, edges[1:], counts, step)
        self._writer.flush()


class WandbLogger(Logger):
    """Logs to Weights & Biases, with a histogram for each distribution. Needs the extra `wandb`.

    The logger starts a run with `wandb.init(**options)`, and finishes it on `close`. If a run is
    open already, a logger with no options writes to that one and leaves it open. To start a second
    run beside it, pass `reinit="create_new"`.
    """

    def __init__(self, **options: Any) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._owns_run = self._wandb.run is None or options.get("reinit") == "create_new"
        if options and not self._owns_run:
            raise DataProtoError(
                f"A W&B run is open already, so {list(options)} cannot apply. To write to that "
                'run, pass no options. For a second run, pass reinit="create_new".'
            )
        self._run = self._wandb.init(**options) if self._owns_run else self._wandb.run
        self._defined = {"step"}
        if self._owns_run:
            # W&B's own step can only grow, and it drops a row that repeats one, as a resume may.
            self._run.define_metric("*", step_metric="step")

    def write(self, metrics: dict[str, float], step: int) -> None:
        """Log one row, whose charts have `step` as their x axis."""
        self._log(metrics, step)

    def close(self) -> None:
        """Finish the run, if this logger started it."""
        if self._owns_run:
            self._run.finish()

    def _write_distributions(self, distributions: dict[str, Stats], step: int) -> None:
        binned = {key: distribution.even_histogram(each) for key, each in distributions.items()}
        draw = self._wandb.Histogram
        self._log({key: draw(np_histogram=bins) for key, bins in binned.items() if bins[0]}, step)

    def _log(self, row: Mapping[str, Any], step: int) -> None:
        if not self._owns_run:  # The axes of the user's own charts stay as they are.
            for key in row.keys() - self._defined:
                self._run.define_metric(key, step_metric="step")
            self._defined.update(row)
        self._run.log({"step": step, **row})
