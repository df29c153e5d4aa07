"""Tells gradients that are still being accumulated from those that a step has left behind.

Only the first are saved. The others would add a third to a checkpoint, and be zeroed unread.
"""

import functools

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from controller.transport.weights.geometry import local_of

_USED = "_dataproto_used_version"  # on a gradient: its version when an optimizer last stepped


def unused_gradient(parameter: Tensor) -> Tensor | None:
    if not parameter.is_leaf or (gradient := parameter.grad) is None:
        return None
    return None if getattr(gradient, _USED, None) == local_of(gradient)._version else gradient


@functools.cache
def watch_optimizers() -> None:
    """Steps before this go unnoticed, as do compiled ones. Their gradients are then saved."""
    register_optimizer_step_post_hook(_mark_as_used)


def _mark_as_used(optimizer: Optimizer, *ignored: object) -> None:
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                setattr(gradient, _USED, local_of(gradient)._version)
