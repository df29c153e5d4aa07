"""A run's loggers, each set to go on where it stopped."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from dataproto import DataProtoError, JsonlLogger, Logger, TensorBoardLogger, WandbLogger
from trainers.config import Config
from trainers.run_folder import METRICS, RunFolder


@contextmanager
def open_loggers(config: Config, folder: RunFolder, logged_step: int) -> Iterator[list[Logger]]:
    with ExitStack() as stack:
        loggers: list[Logger] = [stack.enter_context(JsonlLogger(folder.path / METRICS))]
        if config.wandb_project:
            loggers.append(stack.enter_context(_OneWandbRun(config, folder)))
        if config.tensorboard:
            board = TensorBoardLogger(folder.path / "tensorboard", purge_step=logged_step + 1)
            loggers.append(stack.enter_context(board))
        yield loggers


class _OneWandbRun(Logger):
    """W&B cannot forget a step, so one that is run again is not sent again."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder, note = folder, folder.read_note("wandb.json")
        if note.get("project") != config.wandb_project:
            note = {"project": config.wandb_project, "id": uuid.uuid4().hex[:16], "step": 0}
        self._note, run = note, {"project": note["project"], "id": note["id"], "resume": "allow"}
        try:
            self._logger = WandbLogger(
                **run, dir=folder.path, config=vars(config), allow_val_change=True
            )
        except Exception as error:  # not logged in, no network, a name that is not allowed
            raise DataProtoError(f"Cannot start the W&B run: {error}") from error
        folder.write_note("wandb.json", note)

    def write(self, metrics: dict[str, float], step: int) -> None:
        self.log(metrics, step)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if step > self._note["step"]:
            self._logger.log(metrics, step)  # `write` alone would send no histogram.
            self._note["step"] = step
            self._folder.write_note("wandb.json", self._note)

    def close(self) -> None:
        self._logger.close()
