"""Each test that needs a GPU also runs on the CPU, so that a mistake of its own shows there."""

import pytest
import torch


def with_gpus(count, *values):
    """The parameters of a test's run on `count` GPUs, which `./dev cuda` selects."""
    too_few = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return pytest.param(*values, marks=[pytest.mark.cuda, too_few])


on_cpu_and_gpu = pytest.mark.parametrize("where", ["cpu", with_gpus(1, "cuda")])
