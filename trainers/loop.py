"""The loop around a training step: logging, validation, checkpoints and recovery."""

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
from tqdm import tqdm

from controller import WorkerDiedError, WorkerTimeoutError, trace
from dataproto import BestTracker, DataProto, DataProtoError, MetricAccumulator, Metrics
from trainers.config import Config
from trainers.gpus import check_gpus
from trainers.loggers import open_loggers
from trainers.ppo import Trainer
from trainers.resume import check_resumable
from trainers.rollouts import Rollouts
from trainers.run_folder import SAMPLES, TRACE, RunFolder
from trainers.scoring import Scoring
from trainers.task import Task

BEST_KEY = "val/reward/mean"
_SAMPLES = 4
_IDLE_STEPS = 3


def train(config: Config, folder: RunFolder) -> None:
    task = Task(config, say)
    if config.patience is not None and not (task.held_out and config.validate_every):
        say("Nothing is validated, so patience has no effect. Give validation_prompts.")
    if config.reward_timeout and config.backend == "local":
        say("The local backend cannot end a call, so reward_timeout has no effect.")
    held_out = f"{len(task.held_out)} held out" if task.held_out else "no validation"
    check_gpus(config)
    with ExitStack() as stack:
        stack.callback(folder.release)
        folder.claim()
        state = folder.last_state()
        check_resumable(config, task, folder, state, say)
        if state is None:  # Otherwise, once the checkpoint has been taken up.
            folder.write_settings(config)
        say(f"Training on {len(task.training)} prompts ({held_out}) in {folder.path}")
        for restarts_left in range(config.max_restarts, -1, -1):
            run = Run(config, task, folder)
            try:
                run.run(state)
                break
            except (WorkerDiedError, WorkerTimeoutError) as error:
                if not restarts_left:
                    raise
                say(f"{str(error).splitlines()[0]}\nRestarting from the last checkpoint.")
            finally:
                run.rollouts.close()
                run.trainer.close()
            state = folder.last_state()
    _show_result(run)


class Run:
    """One try at training, from the last checkpoint to the end."""

    def __init__(self, config: Config, task: Task, folder: RunFolder) -> None:
        self.config, self.task, self.folder = config, task, folder
        self.trainer = Trainer(config)
        self.rollouts = Rollouts(config, task, self.trainer.rollout)
        self.interval = MetricAccumulator(counters=["tokens"])
        self.tracker = BestTracker(BEST_KEY, "max", config.patience)
        self.step = self._logged_step = self._idle_steps = 0
        self.best_step: int | None = None
        self._samples: list[dict[str, Any]] = []

    def run(self, state: dict[str, Any] | None) -> None:
        self._restore(state)
        config = self.config
        with (
            open_loggers(config, self.folder, self._logged_step) as self._loggers,
            tqdm(
                total=config.steps, initial=self.step, unit="step", dynamic_ncols=True
            ) as self._bar,
        ):
            self._log_if_due()  # for a run that had ended at this step, and now goes on
            if not self._is_over():
                # All that overlaps the middle one of these steps begins and ends among them.
                with self.folder.replacing(TRACE) as path, trace(path):
                    self._train_until(self.step + 2 * config.ahead + 3)
            self._train_until(config.steps)
            # A longer run would neither validate here nor end its interval. So both come after the
            # checkpoint, and a resume undoes them.
            if self._logged_step < self.step:
                self._flush(self._validate())
        self.trainer.finish()

    def _train_until(self, step: int) -> None:
        config = self.config
        while self.step < step and not self._is_over():
            self._train_one_step()
            is_due = config.validate_every and self.step % config.validate_every == 0
            if is_due and (validation := self._validate()):
                self._flush(validation)
            self._log_if_due()
            is_due = self.step % config.checkpoint_every == 0
            if is_due or self.best_step == self.step or self._is_over():
                self._save()
            self._bar.update()

    def _train_one_step(self) -> None:
        self.step += 1
        with (timing := Metrics()).timer("time/step"):
            result = self.trainer.step(next(self.rollouts))
        result.metrics.add("staleness/mean", result.batch["staleness"], reduce="mean")
        result.metrics.add("staleness/max", result.batch["staleness"], reduce="max")
        self.interval.add(timing.merge(result.metrics).merge(_by_rank(result.metrics)))
        self._samples = _samples(self.step, result)
        self._remark_on(result)

    def _remark_on(self, result: DataProto) -> None:
        """Point out a reward that is not working, since the run would go on as if it were."""
        self._idle_steps = 0 if any(result.metrics["advantages/nonzero"]) else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS:
            say(
                f"Every advantage has been zero for {_IDLE_STEPS} steps, so the reward teaches "
                f"nothing: it gives the responses the same score, or fails. See {SAMPLES}."
            )

    def _is_over(self) -> bool:
        return self.step >= self.config.steps or self.tracker.should_stop

    def _validate(self) -> dict[str, float]:
        if not self.task.held_out or not self.config.validate_every:
            return {}
        validation = self.trainer.validate(self.task.validation_batch())
        if self.tracker.update(validation):
            self.best_step = self.step
        return validation | {"val/best_step": self.best_step or 0}

    def _log_if_due(self) -> None:
        is_due = self.step % self.config.log_every == 0 and self._logged_step < self.step
        if is_due and not self._is_over():
            self._flush({})

    def _flush(self, validation: dict[str, float]) -> None:
        reduced = self.interval.flush() | validation
        for logger in self._loggers:
            logger.log(reduced, self.step)
        self.folder.append_log(SAMPLES, self._samples)
        self._logged_step = self.step
        shown = {"reward": "reward/mean", "kl": "actor/kl", "tokens/s": "tokens/per_second"}
        self._bar.set_postfix({name: reduced[key] for name, key in shown.items()}, refresh=False)

    def _save(self) -> None:
        self.rollouts.raise_if_failed()
        if self.trainer.last_load is not None:
            self.trainer.last_load.get()
        state = {
            "step": self.step,
            "logged_step": self._logged_step,
            "best_step": self.best_step,
            "samples": self._samples,
            "log_lengths": self.folder.log_lengths(),
            **self.task.fingerprints,
            "reference": self._reference,
            "interval": self.interval.state_dict(),
            "tracker": self.tracker.state_dict(),
        }
        roles = {name: role.save for name, role in self.trainer.learners.items()}
        self.folder.save(state, roles, self.rollouts.save)

    def _restore(self, state: dict[str, Any] | None) -> None:
        self.trainer.start(Scoring(self.config, self.task.reward, self.task.reward_by, say))
        self._reference = self.trainer.probe_reference() if self.config.model else []
        self.interval.flush()  # Starting up is no part of the first interval's time.
        if state is not None:
            self._take_up(state)
        if dropped := sum(step > self.step for step in self.folder.rewind_logs(self._logged_step)):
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
        self.trainer.share_weights()
        self.rollouts.resume(self.folder, state)
        self.interval.load_state_dict(state["interval"])
        self.tracker.load_state_dict(state["tracker"])
        self.folder.write_settings(self.config)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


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
    texts = (rows.non_tensor_batch[key] for key in ("prompt", "response", "reward_texts"))
    return [
        {"step": step, "prompt": prompt, "response": response, "reward": score, **extras}
        for prompt, response, extras, score in zip(*texts, rows.batch["scores"].tolist())
    ]


def _show_result(run: Run) -> None:
    if run.step < run.config.steps:
        print(f"Stopped early at step {run.step}: the validation reward no longer improves.")
    print("Sample responses:")
    for sample in run.folder.read_log(SAMPLES)[-_SAMPLES:]:
        print(f"  {sample['reward']:.3f}  {sample['prompt'][-100:]!r} -> {sample['response']!r}")
    print(f"Last model: {run.folder.checkpoint(run.step) / 'actor'}")
    if run.best_step is not None and run.folder.checkpoint(run.best_step).is_dir():
        best = run.folder.checkpoint(run.best_step) / "actor"
        print(f"Best model: {best} (validation reward {run.tracker.best:.3f})")
