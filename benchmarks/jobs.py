"""What the workers compute: next to nothing, and the same for every contender."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

WORKERS = 4
SEQUENCE = ("input_ids", "attention_mask", "position_ids", "responses")
PASSES = ("old_log_probs", "values", "ref_log_probs")  # Advantages need the first two.
KEYS = [f"metric/{number}" for number in range(50)]


@functools.cache
def _sequences(rows: int, width: int) -> dict[str, np.ndarray]:
    widths = dict.fromkeys(SEQUENCE[:3], 2 * width) | {"responses": width}
    return {key: np.tile(np.arange(w), (rows, 1)) for key, w in widths.items()}


def generate(prompts: Any) -> dict[str, np.ndarray]:
    return _sequences(*prompts.shape)


def forward(batch: Mapping[str, Any]) -> np.ndarray:
    return np.asarray(batch["responses"]).astype(np.float32)


def advantages(batch: Mapping[str, Any]) -> np.ndarray:
    return np.asarray(batch["values"]) + np.asarray(batch["old_log_probs"])


def update(batch: Mapping[str, Any]) -> float:
    return float(
        sum(np.asarray(batch[key])[:, -1].sum() for key in (*SEQUENCE, *PASSES, "advantages"))
    )


def row_sums(batch: Mapping[str, Any]) -> np.ndarray:
    return np.asarray(batch["values"]).sum(1)
