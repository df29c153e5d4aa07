"""The modes of torch that training code calls the library in."""

import functools
import inspect
from contextlib import nullcontext

import torch
from hypothesis import strategies as st

MODES = {
    "plain": nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": functools.partial(torch.autocast, "cpu", torch.bfloat16),
}
modes = st.sampled_from(list(MODES))


def in_a_mode(test):
    """Give a test the last parameter `mode`, and run it in that mode."""

    signature = inspect.signature(test)

    @functools.wraps(test)
    def run(*args, **kwargs):
        arguments = run.__signature__.bind(*args, **kwargs).arguments
        with MODES[arguments.pop("mode")]():
            test(**arguments)

    added = inspect.Parameter("mode", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    return run
