"""Whether a run can go on as an unbroken one would, and what to say where it cannot."""

from collections.abc import Callable
from typing import Any

from dataproto import DataProtoError
from trainers.config import Config
from trainers.run_folder import METRICS, RunFolder
from trainers.task import Task


def check_resumable(
    config: Config,
    task: Task,
    folder: RunFolder,
    state: dict[str, Any] | None,
    say: Callable[[str], None],
) -> None:
    """`state` is the last checkpoint's. One of version 1 lacks some of the keys."""
    if state is None:
        logged = max((record["step"] for record in folder.read_log(METRICS)), default=0)
        if logged and logged > folder.settings().get("checkpoint_every", 0):
            raise DataProtoError(
                f"Cannot resume: the run has logged step {logged}, but its checkpoints are gone. "
                "Put them back, or start a new run."
            )
        return
    if state["step"] > config.steps:
        raise DataProtoError(f"The run is at step {state['step']}, past --steps {config.steps}.")
    _check_task(config, task, state, say)
    _check_logs(folder, state, say)
    if state["best_step"] and not folder.checkpoint(state["best_step"]).is_dir():
        say(f"The checkpoint of the best step, {state['best_step']}, is gone.")


def _check_task(
    config: Config, task: Task, state: dict[str, Any], say: Callable[[str], None]
) -> None:
    changed = {key for key, now in task.fingerprints.items() if state.get(key, now) != now}
    if "prompts" in changed:
        files = filter(None, (config.prompts, config.validation_prompts))
        # Version 1 kept the null fields of Parquet's structs, so its digest of such rows differs.
        if state["version"] > 1 or not any(file.lower().endswith(".parquet") for file in files):
            raise DataProtoError(
                "Cannot resume: the prompts, or which of them are held out, are not as in the run. "
                "Give the same files, and do not change validate_every to or from 0."
            )
        say("The Parquet rows differ from the run's, by dropped null fields or by an edit.")
    if "tokens" in changed:  # No refusal, since some templates print today's date.
        say(
            "The model is now shown other tokens for the same prompts: its tokenizer or chat "
            "template has changed, or the template prints the date."
        )
    if "reward" in changed:
        kept = f" The best step, {state['best_step']}, keeps its old score."
        say(f"The reward has changed.{kept if state['best_step'] else ''}")


def _check_logs(folder: RunFolder, state: dict[str, Any], say: Callable[[str], None]) -> None:
    last = state["logged_step"]
    for name, length in state.get("log_lengths", {METRICS: 0}).items():
        steps = [record["step"] for record in folder.read_log(name) if record["step"] <= last]
        if len(steps) < length or (last and last not in steps):
            say(f"{folder.path / name} has lost lines up to step {last}, which stay missing.")
