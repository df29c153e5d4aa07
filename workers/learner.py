"""Data-parallel training whose result does not depend on how the rows were split."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dataproto import DataProto, DataProtoError
from workers import process_group
from workers.interfaces import LanguageModel

Files = dict[str, np.ndarray]  # the bytes of each file, by its path in a folder


class Learner:
    """Trains a model, and a head if there is one, in step with the group's other ranks."""

    def __init__(self, model: LanguageModel, head: nn.Module, lr: float, world_size: int) -> None:
        self._model, self._head, self._is_shared = model, head, world_size > 1
        self._parameters = [*model.parameters(), *head.parameters()]
        self._optimizer = torch.optim.Adam(self._parameters, lr=lr, fused=True)
        # Every gradient is a view of one buffer, so that one collective sums them all.
        sizes = [parameter.numel() for parameter in self._parameters]
        self._gradients = self._parameters[0].new_zeros(sum(sizes))
        for parameter, gradient in zip(self._parameters, self._gradients.split(sizes)):
            parameter.grad = gradient.view_as(parameter)
        if self._is_shared and not dist.is_initialized():
            process_group.join(self._gradients.device)

    def finish(self) -> None:
        if self._is_shared:
            process_group.leave()

    def response_tokens(self, shard: DataProto) -> int:
        """How many there are on all ranks. With `totals`, the driver has counted them."""
        with suppress(DataProtoError):
            if total := shard[:0].total("response_mask"):  # Of no rows, so not this rank's own sum.
                return int(total)
        # A subclass may reach `update` through a method of its own, which has no `totals`.
        count = shard.batch["response_mask"].sum().to(self._gradients.device)
        if self._is_shared:
            dist.all_reduce(count)
        return int(count)

    def step(
        self,
        parts: Iterable[DataProto],
        loss: Callable[[DataProto], Tensor],
        tokens: int,
        max_norm: float,
    ) -> Tensor:
        """Descend the mean of `loss` over all ranks' `tokens`. Returns the gradient's norm."""
        self._gradients.zero_()
        for part in parts:
            torch.where(part.batch["response_mask"], loss(part), 0).sum().backward()
        if self._is_shared:
            dist.all_reduce(self._gradients)
        self._gradients /= max(tokens, 1)
        norm = nn.utils.clip_grad_norm_(self._parameters, max_norm)
        if not norm.isfinite():
            raise DataProtoError(f"Training diverged: the gradient's norm is {norm}. Lower the lr.")
        self._optimizer.step()
        return norm

    # State travels as files through the driver, so the nodes need share no disk.

    def save(self) -> Files:
        with tempfile.TemporaryDirectory() as name:
            self._model.save(Path(name))
            state = {"head": self._head.state_dict(), "optimizer": self._optimizer.state_dict()}
            torch.save(state, Path(name, "training.pt"))
            paths = (path for path in Path(name).rglob("*") if path.is_file())
            return {str(path.relative_to(name)): np.fromfile(path, np.uint8) for path in paths}

    def load(self, files: Files) -> None:
        with tempfile.TemporaryDirectory() as name:
            for file, content in files.items():
                Path(name, file).parent.mkdir(parents=True, exist_ok=True)
                Path(name, file).write_bytes(content.data)
            try:
                self._model.load(Path(name))
                state = torch.load(Path(name, "training.pt"), map_location="cpu", weights_only=True)
            except Exception as error:  # Each reader has errors of its own.
                raise DataProtoError(
                    f"The checkpoint is damaged, or is another model's ({type(error).__name__}). "
                    "Put back a whole copy, or remove it to resume from an earlier one."
                ) from error
        self._head.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
