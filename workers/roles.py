"""The roles that hold a model: reference, generator, actor and critic.

A row is `prompt_ids` and `prompt_mask`, padded on the left, then `responses` and `response_mask`,
padded on the right. Every other tensor here has one number a response token.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from controller import Dispatch, Execute, Weights, Worker, register
from dataproto import DataProto, DataProtoError, Metrics
from workers import losses
from workers.interfaces import Tokenizer, sampling_gap
from workers.learner import Files, Learner
from workers.models import ModelSpec

PROMPT = ("prompt_ids", "prompt_mask")
SEQUENCE = (*PROMPT, "responses", "response_mask")
_MAX_SAMPLING_GAP = 0.02  # in log-probability, well above float32's rounding


@dataclass(frozen=True)
class UpdateSettings:
    """How an `Actor` or a `Critic` learns.

    `lr` is Adam's rate, and the gradient's norm is cut to `max_grad_norm`. `clip` bounds the
    actor's probability ratio, or how far the critic's value moves. `kl_coef` and `entropy_coef`
    weigh the actor's KL to the reference and its entropy; the critic ignores them.
    """

    lr: float = 1e-3
    clip: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    max_grad_norm: float = 1.0


class ModelRole(Worker):
    """Holds a whole model on `device`, where "cuda" is the GPU that `LOCAL_RANK` names."""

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
        """Join `f` of each micro-batch on the CPU, with no gradients, timed as `time/PHASE`."""
        metrics = Metrics()
        with metrics.timer(f"time/{phase}"):
            result = DataProto.concat(f(part).to("cpu") for part in self.parts(data))
        result.metrics.merge(metrics)
        return result

    def distribution(self, data: DataProto) -> Tensor:
        """The log-probability of every token, at each place of the response."""
        logits = self.model.logits(*_inputs(data), data.batch["responses"].shape[1])
        return self._log_softmax(logits)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        return (logits / self.spec.temperature).log_softmax(-1)


class SamplingRole(ModelRole):
    """A role that writes responses."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of `spec`, loaded on first use."""
        return self.spec.tokenizer()

    def _sample(self, data: DataProto) -> DataProto:
        tokens, mask, noise = (data.batch[key] for key in (*PROMPT, "noise"))
        stop_tokens = tokens.new_tensor(self.model.stop_tokens)
        going, cache, log_probs = torch.ones_like(mask[:, :1]), None, torch.zeros_like(noise)
        for place in range(noise.shape[1]):
            logits, cache = self.model.next_logits(tokens, mask, cache)
            distribution = self._log_softmax(logits)
            cumulative = distribution.exp().cumsum(-1)
            token = (cumulative <= noise[:, place, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
            token = token.clamp(max=logits.shape[-1] - 1) * going
            log_probs[:, place, None] = torch.where(going, distribution.gather(-1, token), 0)
            tokens, mask = torch.cat([tokens, token], 1), torch.cat([mask, going], 1)
            going = going & ~torch.isin(token, stop_tokens)
            if not going.any():
                break
        start = data.batch["prompt_ids"].shape[1]
        rest = 0, start + noise.shape[1] - tokens.shape[1]  # Every rank's rows are equally wide.
        responses, kept = (nn.functional.pad(each[:, start:], rest) for each in (tokens, mask))
        written = kept & ~torch.isin(responses, stop_tokens)
        texts = [
            self.tokenizer.decode(response[keep].tolist(), after=prompt[real].tolist())
            for response, keep, prompt, real in zip(
                responses, written, tokens[:, :start], mask[:, :start]
            )
        ]
        tensors = {"responses": responses, "response_mask": kept, "old_log_probs": log_probs}
        out = DataProto(tensors, {"response": texts})
        real = data.row_mask
        out.metrics.add("tokens", mask, mask=real, reduce="sum")
        out.metrics.add("response/length", kept.sum(-1), mask=real)
        out.metrics.add("response/tokens", kept.sum(-1), mask=real, reduce="distribution")
        out.metrics.add("response/entropy", -log_probs, mask=(kept, real))
        return out


class LearningRole(ModelRole):
    """A role whose ranks sum their gradients, and so keep the same weights."""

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
        """The module that is trained beside the model."""
        return nn.Identity()

    def learn(
        self, name: str, data: DataProto, loss: Callable[[DataProto, Metrics], Tensor]
    ) -> DataProto:
        """Take one optimizer step on the mean of `loss` over all ranks' response tokens."""
        out = DataProto()
        if not (real := data.row_mask).all():
            data = data[real]  # No pass through the model is a collective, so none needs filler.
        with out.metrics.timer(f"time/{name}_update"):
            parts, limit = self.parts(data), self.settings.max_grad_norm
            tokens = self.learner.response_tokens(data)
            norm = self.learner.step(parts, lambda part: loss(part, out.metrics), tokens, limit)
        out.metrics.add(f"{name}/grad_norm", norm)
        return out

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def save(self) -> Files:
        """The weights and the optimizer's state, as each file's bytes by its name."""
        return self.learner.save()

    @register(Dispatch.ONE_TO_ALL)
    def load(self, files: Files) -> None:
        """Take up what `save` returned."""
        self.learner.load(files)

    @register(Dispatch.ONE_TO_ALL)
    def finish(self) -> None:
        """Leave the process group, and remove the file that its ranks met through."""
        self.learner.finish()


class Reference(ModelRole):
    """The policy as it was before training: `Reference(spec, micro_batch_size, device)`.

    Its rows are as for `Actor`.
    """

    @register(Dispatch.DP_COMPUTE_PROTO, columns=SEQUENCE, copy=False)
    def log_probs(self, data: DataProto) -> DataProto:
        """`ref_log_probs`: the log-probability of each response token."""

        def score(part: DataProto) -> DataProto:
            return DataProto({"ref_log_probs": _chosen(self.distribution(part), part)})

        return self.infer("reference", data, score)


class Generator(SamplingRole):
    """A copy of the policy that samples while the `Actor` trains.

    Its arguments are as for `Reference`, and its rows as for `Actor`. It has no async method and
    no retries, so a piece is sampled with exactly the weights that were loaded before its call.

    ```python
    generator.load_weights.submit(actor.share_weights.submit())  # from worker to worker
    responses = generator.generate.options(rows=16).submit(prompts)
    ```
    """

    @register(Dispatch.queue(rows=8), columns=(*PROMPT, "noise"), copy=False)
    def generate(self, data: DataProto) -> DataProto:
        """As `Actor.generate`, in pieces that go to whichever worker is free."""
        return self.infer("generate", data, self._sample)

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load_weights(self, weights: Weights) -> None:
        """Take up what `Actor.share_weights` returned."""
        weights.load_into(self.model)


class Actor(LearningRole, SamplingRole):
    """The policy that is trained.

    A row is `prompt_ids` and `prompt_mask`, padded on the left, then `responses` and
    `response_mask`, padded on the right. Every other tensor has one number a response token.
    `micro_batch_size` rows go through the model at once, on `device`: "cpu", or "cuda" for the
    worker's own GPU. A model whose sampled and rescored log-probabilities differ is refused.

    >>> actor, ids = Actor(ModelSpec(), UpdateSettings()), torch.tensor([[1, 2]])
    >>> rows = {"prompt_ids": ids, "prompt_mask": ids > 0, "noise": torch.tensor([[0.05, 0.95]])}
    >>> actor.generate(DataProto(rows)).non_tensor_batch["response"].tolist()
    ['09']
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: UpdateSettings,
        micro_batch_size: int = 64,
        device: str = "cpu",
    ) -> None:
        super().__init__(spec, settings, micro_batch_size, device)
        refusal = f"Cannot train {spec.name}, so choose another model"
        try:
            gap = sampling_gap(self.model, self.device)
        except Exception as error:  # An architecture may fail in any way.
            raise DataProtoError(f"{refusal}: sampling from it raised {error!r}.") from error
        if not gap <= _MAX_SAMPLING_GAP:
            raise DataProtoError(
                f"{refusal}: the log-probabilities of one response differ by {gap:.2g} between "
                "sampling it, rescoring it and padding it."
            )

    @register(Dispatch.DP_COMPUTE_PROTO, columns=(*PROMPT, "noise"), copy=False)
    def generate(self, data: DataProto) -> DataProto:
        """Sample a token for each number of `noise`, uniform in [0, 1).

        The randomness comes with the row, so a response does not depend on the rank that makes it.
        Returns `responses`, `response_mask`, `old_log_probs` and the text `response`. A stop token
        ends a response: it is in `responses` and is trained on, but is left out of the text.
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
        totals=["response_mask"],
        copy=False,
    )
    def update(self, data: DataProto) -> DataProto:
        """One PPO step on rows with `old_log_probs`, `ref_log_probs` and `advantages`.

        Returns the metrics `actor/loss`, `actor/kl`, `actor/clipped` and `actor/grad_norm`.
        """
        return self.learn("actor", data, self._loss)

    @register(Dispatch.WEIGHTS)
    def share_weights(self) -> dict[str, Tensor]:
        """The model, for `Generator.load_weights`. Every rank has it whole, so rank 0 gives it."""
        return {} if self.rank else self.model.state_dict()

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


class Critic(LearningRole):
    """The same model with a value head. Its arguments and rows are as for `Actor`."""

    def make_head(self) -> nn.Module:
        """A linear layer that starts at zero."""
        head = nn.Linear(self.model.width, 1, device=self.device)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return head

    @register(Dispatch.DP_COMPUTE_PROTO, columns=SEQUENCE, copy=False)
    def values(self, data: DataProto) -> DataProto:
        """`values`: the return that is expected before each response token."""
        return self.infer("values", data, lambda part: DataProto({"values": self._values(part)}))

    @register(
        Dispatch.DP_COMPUTE_PROTO,
        columns=(*SEQUENCE, "values", "returns"),
        totals=["response_mask"],
        copy=False,
    )
    def update(self, data: DataProto) -> DataProto:
        """One step from `values` towards `returns`. Returns `critic/loss` and `grad_norm`."""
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
    # Joining batches of different widths pads on the right, but a response must follow its prompt.
    prompt_mask, order = prompt_mask.sort(stable=True)
    prompts = prompts.gather(1, order)
    tokens, mask = torch.cat([prompts, responses], 1), torch.cat([prompt_mask, response_mask], 1)
    return tokens[:, :-1], mask[:, :-1]


def _chosen(distribution: Tensor, data: DataProto) -> Tensor:
    return distribution.gather(-1, data.batch["responses"].unsqueeze(-1)).squeeze(-1)
