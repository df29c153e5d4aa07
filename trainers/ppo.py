"""PPO and GRPO. Calls return futures, so roles overlap and rows go from worker to worker."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from controller import DataProtoFuture, WorkerGroup
from dataproto import DataProto, MetricAccumulator, Metrics
from trainers.advantages import advantages_of
from trainers.config import Config
from trainers.scoring import Scoring
from workers import Actor, Critic, Generator, ModelSpec, Reference, UpdateSettings

# The driver reads these columns of a batch, and no others.
_TENSORS = ["scores", "response_mask", "group", "staleness"]
_TEXTS = ["prompt", "response", "reward_texts"]


class Trainer:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.groups: dict[str, WorkerGroup] = {}
        self.last_load: DataProtoFuture | None = None  # If an earlier one fails, so do rollouts.

    def rollout(self, prompts: DataProto) -> DataProtoFuture:
        """Start to sample and score the responses to `prompts`."""
        responses = self._generate.submit(prompts).union(prompts)
        batch = responses.union(self._score(responses, len(prompts)))
        # A checkpoint may hold the result, and a user's `row` could only be saved as a pickle.
        return batch.select(non_tensor_batch_keys=_TEXTS)

    def step(self, rollouts: DataProtoFuture) -> DataProto:
        """Learn from a batch of rollouts. Returns its texts and scores, and all the metrics."""
        reference, critic = self.groups["reference"], self.groups.get("critic")

        batch = rollouts.union(reference.log_probs.submit(rollouts))
        if critic:
            batch = batch.union(critic.values.submit(rollouts))
        result = batch.select([*_TENSORS, "values"] if critic else _TENSORS, _TEXTS).get()
        advantages = advantages_of(result, self.config)
        result.metrics.merge(self._update(batch.union(advantages)))
        self.share_weights()
        return result.union(advantages)

    def _update(self, batch: DataProtoFuture) -> Metrics:
        """The actor and the critic train side by side."""
        metrics = Metrics()
        for _ in range(self.config.epochs):
            for update in [role.update.submit(batch) for role in self.learners.values()]:
                metrics.merge(update.get_metrics())
        return metrics

    def share_weights(self) -> None:
        """Later rollouts are sampled with the actor's weights as they are now. Nobody waits."""
        if generator := self.groups.get("generator"):
            weights = self.groups["actor"].share_weights.submit()
            self.last_load = generator.load_weights.submit(weights)

    def validate(self, prompts: DataProto) -> dict[str, float]:
        """Every row counts once, and every token, however the rows fall into batches and shards."""
        pooled = MetricAccumulator()
        for part in prompts.split(self.config.batch_size):
            responses = self.groups["actor"].generate.submit(part).union(part)
            pooled.add(responses.union(self._score(responses, len(part))).get_metrics())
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

    def start(self, scoring: Scoring) -> None:
        config = self.config
        spec = ModelSpec(config.model, config.seed, config.temperature)
        policy = UpdateSettings(
            config.lr, config.clip, config.kl_coef, config.entropy_coef, config.max_grad_norm
        )
        learners = config.workers if config.backend == "ray" else 1  # Local has no collectives.
        where = config.micro_batch_size, "cuda" if config.gpus else "cpu"
        self._add("reward", scoring.role, config.workers, 0, *scoring.arguments)
        self._score = functools.partial(scoring.submit, self.groups["reward"])
        self._add("actor", Actor, learners, config.gpus, spec, policy, *where)
        self._add("reference", Reference, config.workers, config.gpus, spec, *where)
        if config.algorithm == "ppo":
            value = replace(policy, lr=config.critic_lr, clip=config.value_clip)
            self._add("critic", Critic, learners, config.gpus, spec, value, *where)
        self._generate = self.groups["actor"].generate
        if config.ahead:
            self._add("generator", Generator, config.workers, config.gpus, spec, *where)
            rows = min(config.micro_batch_size, math.ceil(config.batch_size / config.workers))
            self._generate = self.groups["generator"].generate.options(rows=rows)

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
