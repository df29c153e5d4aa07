"""What a worker's own process would keep for it, which the local backend has to."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class ProcessState:
    """The global random generators on the host, and whether gradients are on."""

    def __init__(self) -> None:
        self._saved: tuple[Any, ...] | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """In the block the state is the worker's. After it, the caller's is as it was."""
        callers = _read()
        try:
            # A worker on Ray would not inherit the caller's inference mode or autocast.
            with (
                torch.inference_mode(False),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda", enabled=False),
            ):
                if self._saved is None:
                    _start_afresh()
                else:
                    _write(*self._saved)
                try:
                    yield
                finally:
                    self._saved = _read()
        finally:
            _write(*callers)


def _start_afresh() -> None:
    random.seed()
    np.random.seed()
    torch.default_generator.seed()
    torch.set_grad_enabled(True)


def _read() -> tuple[Any, ...]:
    generators = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    return *generators, torch.is_grad_enabled()


def _write(python: Any, numpy: Any, torchs: torch.Tensor, has_grad: bool) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torchs)
    torch.set_grad_enabled(has_grad)
