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


class Logger(ABC):
    """Takes one dict of reduced metrics a step. A subclass implements `write` and `close`."""

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        numbers = {}
        for key, value in metrics.items():
            try:
                numbers[key] = float(value)
            except (TypeError, ValueError) as error:
                raise DataProtoError(
                    f"Cannot log {key!r}: {value!r} is not one number. "
                    "Log the result of reduce_metrics() or flush()."
                ) from error
        if numbers.pop("step", step) != step:
            raise DataProtoError("The key 'step' is the step's own number. Rename that metric.")
        self.write(numbers, int(step))

    @abstractmethod
    def write(self, metrics: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class JsonlLogger(Logger):
    """Appends one strict-JSON object a step.

    JSON has no NaN or infinity, so they are the strings "NaN", "Infinity" and "-Infinity", which
    `float` reads. A line goes out in one write, so a killed run leaves whole lines.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        if self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")  # Keep the next line apart from one that a crash cut.

    def write(self, metrics: dict[str, float], step: int) -> None:
        strict = {k: v if math.isfinite(v) else json.dumps(v) for k, v in metrics.items()}
        line = json.dumps({"step": step, **strict}).encode() + b"\n"
        end = self._file.seek(0, os.SEEK_END)
        try:
            while line:  # A write is short only when the disk fills; the next one then raises.
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(end)
            raise

    def close(self) -> None:
        self._file.close()


class TensorBoardLogger(Logger):
    """Writes TensorBoard event files. Needs the extra `tensorboard`.

    With `purge_step`, TensorBoard hides what earlier files hold from that step on.
    """

    def __init__(self, directory: str | os.PathLike[str], purge_step: int | None = None) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.fspath(directory), purge_step=purge_step)

    def write(self, metrics: dict[str, float], step: int) -> None:
        now = time.time()
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step, walltime=now)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Logger):
    """Logs to a Weights & Biases run made by `wandb.init(**options)`. Needs the extra `wandb`."""

    def __init__(self, **options: Any) -> None:
        self._run = import_extra("wandb", "wandb").init(**options)
        # W&B's own step can only grow, and it drops a row that repeats one, as a resume may.
        self._run.define_metric("*", step_metric="step")

    def write(self, metrics: dict[str, float], step: int) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()
