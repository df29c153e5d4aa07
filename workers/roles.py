"""The roles that hold a model: reference, actor and critic.

A row is `prompt_ids` and `prompt_mask`, padded on the left, then `responses` and `response_mask`,
padded on the right. Every other tensor here has one number a response token.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from controller import Dispatch, Execute, Worker, register
from dataproto import DataProto, DataProtoError, Metrics
from workers import losses
from workers.interfaces import Tokenizer
from workers.learner import Files, Learner
from workers.models import ModelSpec

PROMPT = ("prompt_ids", "prompt_mask")
SEQUENCE = (*PROMPT, "responses", "response_mask")


@dataclass(frozen=True)
class UpdateSettings:
    lr: float = 1e-3
    clip: float = 0.2  # of the probability ratio, or of the value
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    max_grad_norm: float = 1.0


class ModelRole(Worker):
    def __init__(self, spec: ModelSpec, micro_batch_size: int = 64, device: str = "cpu") -> None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise DataProtoError("This worker's torch sees no GPU. Ask for none, with gpus = 0.")
        if device == "cuda":
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
            torch.cuda.set_device(device)  # NCCL uses the current device.
        self.spec, self.model, self.device = spec, spec.model().to(device), device
        self.micro_batch_size = micro_batch_size

    def parts(self, data: DataProto) -> list[DataProto]:
        """Micro-batches on the device. A rank that got no rows has none."""
        return [part.to(self.device) for part in data.split(self.micro_batch_size) if len(part)]

    @torch.no_grad()
    def infer(self, phase: str, data: DataProto, f: Callable[[DataProto], DataProto]) -> DataProto:
        metrics = Metrics()
        with metrics.timer(f"time/{phase}"):
            result = DataProto.concat(f(part).to("cpu") for part in self.parts(data))
        result.metrics.merge(metrics)
        return result

    def distribution(self, data: DataProto) -> Tensor:
        """The log-probability of every token, at each place of the response."""
        return self.model.logits(*_inputs(data), data.batch["responses"].shape[1]).log_softmax(-1)


class LearningRole(ModelRole):
    def __init__(
        self,
        spec: ModelSpec,
        settings: UpdateSettings,
        micro_batch_size: int = 64,
        device: str = "cpu",
    ) -> None:
        super().__init__(spec, micro_batch_size, device)
        self.settings, self.head = settings, self.make_head()
        self.learner = Learner(self.model, self.head, settings.lr, self.world_size)

    def make_head(self) -> nn.Module:
        return nn.Identity()

    def learn(
        self, name: str, data: DataProto, loss: Callable[[DataProto, Metrics], Tensor]
    ) -> DataProto:
        out = DataProto()
        with out.metrics.timer(f"time/{name}_update"):
            parts, limit = self.parts(data), self.settings.max_grad_norm
            norm = self.learner.step(parts, lambda part: loss(part, out.metrics), limit)
        out.metrics.add(f"{name}/grad_norm", norm)
        return out

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def save(self) -> Files:
        return self.learner.save()

    @register(Dispatch.ONE_TO_ALL)
    def load(self, files: Files) -> None:
        self.learner.load(files)

    @register(Dispatch.ONE_TO_ALL)
    def finish(self) -> None:
        """Leave the process group, and remove the file that its ranks met through."""
        self.learner.finish()


class Reference(ModelRole):
    """The policy as it was before training."""

    @register(Dispatch.DP_COMPUTE_PROTO, columns=SEQUENCE, copy=False)
    def log_probs(self, data: DataProto) -> DataProto:
        def score(part: DataProto) -> DataProto:
            return DataProto({"ref_log_probs": _chosen(self.distribution(part), part)})

        return self.infer("reference", data, score)


class Actor(LearningRole):
    """The policy that is trained."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.spec.tokenizer()

    @register(Dispatch.DP_COMPUTE_PROTO, columns=(*PROMPT, "noise"), copy=False)
    def generate(self, data: DataProto) -> DataProto:
        """Sample a token for each number of `noise`, uniform in [0, 1).

        The randomness comes with the row, so a response does not depend on the rank that makes it.
        """
        return self.infer("generate", data, self._sample)

    @register(Dispatch.DP_COMPUTE_PROTO, columns=SEQUENCE, copy=False)
    def log_probs(self, data: DataProto) -> DataProto:
        """`old_log_probs` of responses that were sampled elsewhere; `generate` gives its own."""

        def score(part: DataProto) -> DataProto:
            return DataProto({"old_log_probs": _chosen(self.distribution(part), part)})

        return self.infer("log_probs", data, score)

    @register(
        Dispatch.DP_COMPUTE_PROTO,
        columns=(*SEQUENCE, "old_log_probs", "ref_log_probs", "advantages"),
        copy=False,
    )
    def update(self, data: DataProto) -> DataProto:
        return self.learn("actor", data, self._loss)

    def _loss(self, data: DataProto, metrics: Metrics) -> Tensor:
        settings, batch, distribution = self.settings, data.batch, self.distribution(data)
        log_probs, old, mask = (
            _chosen(distribution, data),
            batch["old_log_probs"],
            batch["response_mask"],
        )
        policy = losses.policy_loss(log_probs, old, batch["advantages"], settings.clip)
        kl = losses.kl_estimate(log_probs, batch["ref_log_probs"])
        loss = policy + settings.kl_coef * kl
        if settings.entropy_coef:
            loss = loss + settings.entropy_coef * (distribution.exp() * distribution).sum(-1)
        metrics.add("actor/loss", loss, mask=mask)
        metrics.add("actor/kl", kl, mask=mask)
        metrics.add("actor/clipped", ((log_probs - old).exp() - 1).abs() > settings.clip, mask=mask)
        return loss

    def _sample(self, data: DataProto) -> DataProto:
        tokens, mask, noise = (data.batch[key] for key in (*PROMPT, "noise"))
        stop_tokens = tokens.new_tensor(self.model.stop_tokens)
        going, cache, log_probs = torch.ones_like(mask[:, :1]), None, torch.zeros_like(noise)
        for place in range(noise.shape[1]):
            logits, cache = self.model.next_logits(tokens, mask, cache)
            distribution = logits.log_softmax(-1)
            cumulative = distribution.exp().cumsum(-1)
            token = (cumulative <= noise[:, place, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
            token = token.clamp(max=logits.shape[-1] - 1) * going
            log_probs[:, place, None] = distribution.gather(-1, token) * going
            tokens, mask = torch.cat([tokens, token], 1), torch.cat([mask, going], 1)
            going = going & ~torch.isin(token, stop_tokens)
        responses, kept = tokens[:, -noise.shape[1] :], mask[:, -noise.shape[1] :]
        texts = [self.tokenizer.decode(row[keep].tolist()) for row, keep in zip(responses, kept)]
        tensors = {"responses": responses, "response_mask": kept, "old_log_probs": log_probs}
        out = DataProto(tensors, {"response": texts})
        out.metrics.add("tokens", mask, reduce="sum")
        out.metrics.add("response/length", kept.sum(-1))
        out.metrics.add("response/entropy", -log_probs, mask=kept)
        return out


class Critic(LearningRole):
    """The same model with a value head."""

    def make_head(self) -> nn.Module:
        head = nn.Linear(self.model.width, 1, device=self.device)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return head

    @register(Dispatch.DP_COMPUTE_PROTO, columns=SEQUENCE, copy=False)
    def values(self, data: DataProto) -> DataProto:
        return self.infer("values", data, lambda part: DataProto({"values": self._values(part)}))

    @register(Dispatch.DP_COMPUTE_PROTO, columns=(*SEQUENCE, "values", "returns"), copy=False)
    def update(self, data: DataProto) -> DataProto:
        return self.learn("critic", data, self._loss)

    def _values(self, data: DataProto) -> Tensor:
        features = self.model.features(*_inputs(data))[:, -data.batch["responses"].shape[1] :]
        # Some pretrained features are in the hundreds, and would make the head's steps as large.
        return self.head(nn.functional.layer_norm(features, features.shape[-1:])).squeeze(-1)

    def _loss(self, data: DataProto, metrics: Metrics) -> Tensor:
        old, returns = data.batch["values"], data.batch["returns"]
        loss = losses.value_loss(self._values(data), old, returns, self.settings.clip)
        metrics.add("critic/loss", loss, mask=data.batch["response_mask"])
        return loss


def _inputs(data: DataProto) -> tuple[Tensor, Tensor]:
    """The tokens that the response's tokens follow, and their mask."""
    prompts, prompt_mask, responses, response_mask = (data.batch[key] for key in SEQUENCE)
    tokens, mask = torch.cat([prompts, responses], 1), torch.cat([prompt_mask, response_mask], 1)
    return tokens[:, :-1], mask[:, :-1]


def _chosen(distribution: Tensor, data: DataProto) -> Tensor:
    return distribution.gather(-1, data.batch["responses"].unsqueeze(-1)).squeeze(-1)
