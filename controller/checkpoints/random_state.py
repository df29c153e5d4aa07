"""The global random generators of this process: Python's, NumPy's, and torch's on each device."""

import random
from typing import Any

import numpy as np
import torch


def read() -> dict[str, Any]:
    """A process that has not used CUDA is not made to start it."""
    gpus = _gpus() if torch.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in gpus],
    }


def restore(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if saved["cuda"] and torch.cuda.is_available():
        for gpu, state in zip(_gpus(), saved["cuda"]):
            torch.cuda.set_rng_state(state, gpu)


def reseed(saved: dict[str, Any], rank: int, step: int) -> None:
    """The seed also depends on the `saved` state, so runs with different seeds stay different."""
    entropy = [rank, step, *saved["python"][1], *saved["torch"].tolist()]
    seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.manual_seed(seeds[2])  # on every device


def _gpus() -> list[int]:
    """The current one comes first, since a rank's own GPU may have another number next time."""
    count, current = torch.cuda.device_count(), torch.cuda.current_device()
    return [(current + offset) % count for offset in range(count)]
