"""PPO and GRPO. Calls return futures, so roles overlap and rows go from worker to worker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from controller import WorkerGroup
from dataproto import DataProto, MetricAccumulator
from trainers.advantages import gae, group_relative, whiten
from trainers.config import Config
from workers import Actor, Critic, ModelSpec, Reference, Reward, UpdateSettings


class Trainer:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.groups: dict[str, WorkerGroup] = {}

    def step(self, prompts: DataProto) -> DataProto:
        """Learn from one batch. Returns its prompts, responses and scores, and all the metrics."""
        config, (actor, reference, reward) = (
            self.config,
            self._roles("actor", "reference", "reward"),
        )

        rollout = actor.generate.submit(prompts).union(prompts)
        batch = rollout.union(reference.log_probs.submit(rollout)).union(
            reward.score.submit(rollout)
        )
        needed = ["scores", "response_mask", "group"]
        if critic := self.groups.get("critic"):
            batch, needed = batch.union(critic.values.submit(rollout)), [*needed, "values"]

        result = batch.select(needed, ["prompt", "response", "reward_texts"]).get()
        scores, mask = result.batch["scores"], result.batch["response_mask"]
        if critic:
            advantages, returns = gae(
                scores, result.batch["values"], mask, config.gamma, config.lam
            )
            targets = {"advantages": whiten(advantages, mask), "returns": returns}
        else:
            targets = {"advantages": group_relative(scores, result.batch["group"], mask)}
        batch = batch.union(DataProto(targets))
        result.metrics.add("advantages/nonzero", targets["advantages"] != 0, mask=mask)

        for _ in range(config.epochs):
            for update in [role.update.submit(batch) for role in self.learners.values()]:
                result.metrics.merge(update.get_metrics())
        return result

    def validate(self, prompts: DataProto) -> dict[str, float]:
        """Every row counts once, and every token, however the rows fall into batches and shards."""
        (actor, reward), pooled = self._roles("actor", "reward"), MetricAccumulator()
        for part in prompts.split(self.config.batch_size):
            rollout = actor.generate.submit(part).union(part)
            pooled.add(rollout.union(reward.score.submit(rollout)).get_metrics())
        return {f"val/{k}": v for k, v in pooled.flush().items() if not k.startswith("time/")}

    def probe_reference(self) -> list[float]:
        """Log-probabilities that tell this model from another, on any device and library."""
        tokens, mask = torch.arange(4)[None], torch.ones(1, 4, dtype=torch.bool)
        probe = DataProto(
            {"prompt_ids": tokens, "prompt_mask": mask, "responses": tokens, "response_mask": mask}
        )
        return self.groups["reference"].log_probs(probe).batch["ref_log_probs"][0].tolist()

    @property
    def learners(self) -> dict[str, WorkerGroup]:
        return {name: group for name, group in self.groups.items() if name in ("actor", "critic")}

    def start(self, reward: Callable[..., Any]) -> None:
        config = self.config
        spec = ModelSpec(config.model, config.seed, config.temperature)
        policy = UpdateSettings(
            config.lr, config.clip, config.kl_coef, config.entropy_coef, config.max_grad_norm
        )
        learners = config.workers if config.backend == "ray" else 1  # Local has no collectives.
        where = config.micro_batch_size, "cuda" if config.gpus else "cpu"
        self._add("reward", Reward, config.workers, 0, reward)
        self._add("actor", Actor, learners, config.gpus, spec, policy, *where)
        self._add("reference", Reference, config.workers, config.gpus, spec, *where)
        if config.algorithm == "ppo":
            value = replace(policy, lr=config.critic_lr, clip=config.value_clip)
            self._add("critic", Critic, learners, config.gpus, spec, value, *where)

    def finish(self) -> None:
        """End a run that went well. `close` follows, and also ends one that did not."""
        for role in self.learners.values():
            role.finish()

    def close(self) -> None:
        while self.groups:
            self.groups.popitem()[1].close()

    def _add(self, name: str, role: type, size: int, gpus: float, *args: Any) -> None:
        backend, timeout = self.config.backend, self.config.timeout
        self.groups[name] = WorkerGroup(
            role, size, args=args, backend=backend, gpus=gpus, timeout=timeout
        )

    def _roles(self, *names: str) -> list[WorkerGroup]:
        return [self.groups[name] for name in names]
