"""The stream of scored responses that a run learns from, and its part of a checkpoint."""

from collections.abc import Callable
from typing import Any

from controller import DataProtoFuture, Stream
from dataproto import DataProto, DataProtoError
from trainers.advantages import are_equal
from trainers.config import Config
from trainers.run_folder import STREAM, RunFolder
from trainers.scoring import scored_rows
from trainers.task import Task

_HOPELESS_BATCHES = 20  # this many batches' worth of rejections in a row end the run


class Rollouts(Stream):
    def __init__(
        self, config: Config, task: Task, rollout: Callable[[DataProto], DataProtoFuture]
    ) -> None:
        super().__init__(
            task.unit,
            rollout,
            batch_size=config.prompts_per_step // config.prompts_per_unit,
            ahead=config.ahead,
            max_staleness=config.max_staleness,
            keep=_SignalFilter(config) if config.filter_groups else None,
            pad_values={"prompt_ids": 0, "prompt_mask": False},
        )

    def raise_if_failed(self) -> None:
        """A failed unit could only be made again with later weights, so a resume would differ."""
        while self.state_dict(wait=True)["failed"]:
            next(self)  # The one that needs the unit raises its failure.

    def resume(self, folder: RunFolder, checkpoint: dict[str, Any]) -> None:
        if checkpoint["version"] > 2:
            self.load(folder.checkpoint(checkpoint["step"]) / STREAM)
            return
        # Version 2 has the stream's state in the checkpoint's. Version 1 has none: each of its
        # steps was one unit, and none was left under way.
        counts = dict.fromkeys(["batches", "started", "delivered"], checkpoint["step"])
        state = checkpoint.get("stream", self.state_dict() | counts)
        units = folder.checkpoint(checkpoint["step"]) / "units"
        results = {
            n: DataProto.load_from_disk(units / f"{n}.safetensors") for n in state["pending"]
        }
        self.load_state_dict(state | {"results": results})


class _SignalFilter:
    """Keeps a group whose rewards differ, or else the extra `filter_key`. Fallbacks are neither."""

    def __init__(self, config: Config) -> None:
        self._config, self._limit = config, _HOPELESS_BATCHES * config.prompts_per_step
        self._column = f"reward/{config.filter_key}" if config.filter_key else "scores"
        self._in_a_row = 0
        self._failures: list[str] = []  # of the responses in those groups

    def __call__(self, future: DataProtoFuture) -> bool:
        group = future.select([self._column], ["reward_texts"]).get()
        scored = scored_rows(group)
        if not are_equal(group.batch[self._column][scored]):
            self._in_a_row, self._failures = 0, []
            return True
        self._in_a_row += 1
        failed = group.non_tensor_batch["reward_texts"][~scored.numpy()]
        self._failures += [texts["reward/failure"] for texts in failed]
        if self._in_a_row >= self._limit:
            raise DataProtoError(
                f"filter_groups has rejected {self._limit} groups in a row, since {self._cause()}"
            )
        return False

    def _cause(self) -> str:
        failed, responses = len(self._failures), self._limit * self._config.group_size
        if 2 * failed >= responses:
            return f"{failed} of their {responses} responses were not scored. {self._failures[-1]}"
        return (
            f"each one's {self._column} were all equal. The task is either learned or too hard: "
            "stop here, or start a run with other prompts or a larger group_size."
        )
