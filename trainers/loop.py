"""The loop around a training step: logging, validation, checkpoints and recovery."""

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
from tqdm import tqdm

from controller import WorkerDiedError, WorkerTimeoutError
from dataproto import (
    BestTracker,
    DataProto,
    DataProtoError,
    JsonlLogger,
    Logger,
    MetricAccumulator,
    Metrics,
    TensorBoardLogger,
    WandbLogger,
)
from trainers.config import Config
from trainers.gpus import check_gpus
from trainers.ppo import Trainer
from trainers.run_folder import METRICS, SAMPLES, RunFolder
from trainers.task import Task

BEST_KEY = "val/reward/mean"
_SAMPLES = 4


def train(config: Config, folder: RunFolder) -> None:
    task = Task(config, say)
    _check_resumable(config, task, folder)
    check_gpus(config)
    if config.patience is not None and not (task.held_out and config.validate_every):
        say("Nothing is validated, so patience has no effect. Give validation_prompts.")
    held_out = f"{len(task.held_out)} held out" if task.held_out else "no validation"
    with ExitStack() as stack:
        stack.callback(folder.release)
        folder.claim()
        if folder.last_state() is None:  # Otherwise, once the checkpoint has been taken up.
            folder.write_settings(config)
        say(f"Training on {len(task.training)} prompts ({held_out}) in {folder.path}")
        loggers = [stack.enter_context(logger) for logger in _dashboards(config, folder)]
        for restarts_left in range(config.max_restarts, -1, -1):
            run = Run(config, task, folder, loggers)
            try:
                run.run()
                break
            except (WorkerDiedError, WorkerTimeoutError) as error:
                if not restarts_left:
                    raise
                say(f"{str(error).splitlines()[0]}\nRestarting from the last checkpoint.")
            finally:
                run.trainer.close()
    _show_result(run)


def _check_resumable(config: Config, task: Task, folder: RunFolder) -> None:
    state = folder.last_state()
    if state is None:
        logged = max((record["step"] for record in folder.read_log(METRICS)), default=0)
        if logged and logged > folder.settings()["checkpoint_every"]:
            raise DataProtoError(
                f"Cannot resume: the run has logged step {logged}, but its checkpoints are gone. "
                "Put them back, or start a new run."
            )
    elif state["prompts"] != task.fingerprint:
        raise DataProtoError(
            "Cannot resume: the prompts, or which of them are held out, are not as in the run. "
            "Give the same files, and do not change validate_every to or from 0."
        )
    elif state["step"] > config.steps:
        raise DataProtoError(f"The run is at step {state['step']}, past --steps {config.steps}.")
    elif state["best_step"] and state.get("reward") not in (None, task.reward_fingerprint):
        say(f"The reward has changed. The best step, {state['best_step']}, keeps its old score.")


class Run:
    """One try at training, from the last checkpoint to the end."""

    def __init__(
        self, config: Config, task: Task, folder: RunFolder, loggers: list[Logger]
    ) -> None:
        self.config, self.task, self.folder, self._loggers = config, task, folder, loggers
        self.trainer = Trainer(config)
        self.interval = MetricAccumulator(counters=["tokens"])
        self.tracker = BestTracker(BEST_KEY, "max", config.patience)
        self.step = self._logged_step = 0
        self.best_step: int | None = None
        self._samples: list[dict[str, Any]] = []

    def run(self) -> None:
        self._restore()
        config = self.config
        with (
            JsonlLogger(self.folder.path / METRICS) as self._log,
            tqdm(
                total=config.steps, initial=self.step, unit="step", dynamic_ncols=True
            ) as self._bar,
        ):
            while not self._is_over():
                self.step += 1
                with (timing := Metrics()).timer("time/step"):
                    result = self.trainer.step(self.task.batch(self.step))
                self.interval.add(timing.merge(result.metrics).merge(_by_rank(result.metrics)))
                self._samples, validation = _samples(self.step, result), self._validate()
                if validation or self.step % config.log_every == 0:
                    self._flush(validation)
                is_due = self.step % config.checkpoint_every == 0
                if is_due or self.best_step == self.step or self._is_over():
                    self._save()
                self._bar.update()
            # After the checkpoint, so that a longer run takes this interval up where it stopped.
            if self._logged_step < self.step:
                self._flush({})
        for role in self.trainer.learners.values():
            role.finish()

    def _is_over(self) -> bool:
        return self.step >= self.config.steps or self.tracker.should_stop

    def _validate(self) -> dict[str, float]:
        every = self.config.validate_every
        if not self.task.held_out or not every or self.step % every:
            return {}
        validation = self.trainer.validate(self.task.validation_batch())
        if self.tracker.update(validation):
            self.best_step = self.step
        return validation | {"val/best_step": self.best_step or 0}

    def _flush(self, validation: dict[str, float]) -> None:
        reduced = self.interval.flush() | validation
        for logger in (self._log, *self._loggers):
            logger.log(reduced, self.step)
        self.folder.append_log(SAMPLES, self._samples)
        self._logged_step = self.step
        shown = {"reward": "reward/mean", "kl": "actor/kl", "tokens/s": "tokens/per_second"}
        self._bar.set_postfix({name: reduced[key] for name, key in shown.items()}, refresh=False)

    def _save(self) -> None:
        state = {
            "step": self.step,
            "logged_step": self._logged_step,
            "best_step": self.best_step,
            "samples": self._samples,
            "prompts": self.task.fingerprint,
            "reward": self.task.reward_fingerprint,
            "reference": self._reference,
            "interval": self.interval.state_dict(),
            "tracker": self.tracker.state_dict(),
        }
        self.folder.save(state, {name: role.save for name, role in self.trainer.learners.items()})

    def _restore(self) -> None:
        state = self.folder.last_state()
        self.trainer.start(self.task.reward)
        self._reference = self.trainer.probe_reference() if self.config.model else []
        self.interval.flush()  # Starting up is no part of the first interval's time.
        if state is not None:
            self._take_up(state)
        if dropped := self.folder.rewind_logs(self._logged_step):
            say(f"Going on from step {self.step}, so {dropped} logged steps are run again.")

    def _take_up(self, state: dict[str, Any]) -> None:
        if "reference" in state:
            is_same = np.allclose(state["reference"], self._reference, atol=2e-3)
        else:  # Version 1 may lack the probe, and then the model's name has to match.
            is_same = self.config.model == self.folder.settings()["model"]
        if not is_same:
            raise DataProtoError(
                f"Cannot resume: {self.config.model} is not the model that the run began with, "
                "and KL is measured against that one. Give it with --model."
            )
        self.step, self._logged_step = state["step"], state["logged_step"]
        self.best_step, self._samples = state["best_step"], state.get("samples", [])
        for name, role in self.trainer.learners.items():
            role.load(self.folder.role_files(self.step, name))
        self.interval.load_state_dict(state["interval"])
        self.tracker.load_state_dict(state["tracker"])
        self.folder.write_settings(self.config)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def _dashboards(config: Config, folder: RunFolder) -> list[Logger]:
    loggers: list[Logger] = []
    if config.tensorboard:
        next_step = (folder.last_state() or {}).get("logged_step", 0) + 1
        loggers.append(TensorBoardLogger(folder.path / "tensorboard", purge_step=next_step))
    if config.wandb_project:
        loggers.append(
            WandbLogger(project=config.wandb_project, dir=folder.path, config=vars(config))
        )
    return loggers


def _by_rank(metrics: Metrics) -> dict[str, float]:
    """Each phase's seconds on each rank, and how far the slowest lagged behind the fastest."""
    found = {}
    for key in metrics:
        if key.startswith("time/"):
            phase, seconds = key.removeprefix("time/"), metrics.by_rank(key)
            found[f"lag/{phase}"] = max(seconds.values()) - min(seconds.values())
            found |= {f"rank_time/{phase}/{rank}": value for rank, value in seconds.items()}
    return found


def _samples(step: int, result: DataProto) -> list[dict[str, Any]]:
    rows = result[:: max(len(result) // _SAMPLES, 1)][:_SAMPLES]
    scores = rows.batch["scores"].tolist()
    return [{"step": step, **row.non_tensor_batch, "reward": s} for row, s in zip(rows, scores)]


def _show_result(run: Run) -> None:
    if run.tracker.should_stop:
        print(f"Stopped early at step {run.step}: the validation reward no longer improves.")
    print("Sample responses:")
    for sample in run.folder.read_log(SAMPLES)[-_SAMPLES:]:
        print(f"  {sample['reward']:.3f}  {sample['prompt'][-100:]!r} -> {sample['response']!r}")
    print(f"Last model: {run.folder.checkpoint(run.step) / 'actor'}")
    if run.best_step is not None:
        best = run.folder.checkpoint(run.best_step) / "actor"
        print(f"Best model: {best} (validation reward {run.tracker.best:.3f})")
