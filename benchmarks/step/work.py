"""The step's rows, and what the workers compute from them: the same for every contender."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from benchmarks.jobs import PASSES, SEQUENCE, WORKERS

Shape = Literal["dense", "jagged"]
SHAPES: tuple[Shape, ...] = ("dense", "jagged")
ROWS, WIDTH = 1024, 4096
LENGTHS = np.random.default_rng(0).permutation(np.linspace(512, 7680, ROWS).round().astype(int))


class Column(NamedTuple):
    """Rows laid end to end. Going to and from a tensor copies nothing."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_rows(cls, rows: Sequence[np.ndarray]) -> Self:
        return cls(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Self:
        if tensor.is_nested:
            return cls(tensor.values().numpy(), tensor.offsets().numpy())
        return cls(tensor.numpy().reshape(-1), np.arange(len(tensor) + 1) * WIDTH)

    def tensor(self, shape: Shape) -> torch.Tensor:
        values = torch.from_numpy(self.values)
        if shape == "dense":
            return values.view(-1, WIDTH)
        return torch.nested.nested_tensor_from_jagged(values, torch.tensor(self.offsets))

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class Shard(NamedTuple):
    columns: dict[str, Column]
    text: Sequence[str]

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, torch.Tensor], text: Sequence[str]) -> Self:
        return cls({key: Column.of_tensor(tensor) for key, tensor in tensors.items()}, text)

    def tensors(self, shape: Shape) -> dict[str, torch.Tensor]:
        return {key: column.tensor(shape) for key, column in self.columns.items()}


Update = Callable[[Shard], int]


@functools.cache
def generate(shape: Shape, prompts: tuple[int, ...]) -> Shard:
    rows = [_generate_row(shape, prompt) for prompt in prompts]
    columns = {key: Column.of_rows([row[key] for row in rows]) for key in SEQUENCE}
    return Shard(columns, [f"The answer to question {prompt}. " * 8 for prompt in prompts])


def _generate_row(shape: Shape, prompt: int) -> dict[str, np.ndarray]:
    length = LENGTHS[prompt]
    width, unmasked = (WIDTH, length // 2) if shape == "dense" else (length, length)
    input_ids, responses = np.random.default_rng(prompt).integers(50_000, size=(2, width))
    positions = np.arange(width)
    mask = (positions < unmasked).astype(np.int64)
    return dict(zip(SEQUENCE, (input_ids, mask, positions, responses)))


def forward(shard: Shard, key: str) -> Column:
    values, offsets = shard.columns["responses"]
    return Column(np.add(values, PASSES.index(key), dtype=np.float32), offsets)


def costs(shard: Shard) -> np.ndarray:
    mask, offsets = shard.columns["attention_mask"]
    return np.add.reduceat(mask, offsets[:-1])


def balance(costs: np.ndarray) -> list[list[int]]:
    """The peers' plan: deal the rows, in order of cost, to the ranks forwards and backwards."""
    rounds = np.argsort(costs).reshape(-1, WORKERS)
    rounds[1::2] = rounds[1::2, ::-1]
    return np.sort(rounds.T).tolist()


def even_shards() -> list[list[int]]:
    return np.arange(ROWS).reshape(WORKERS, -1).tolist()


def loss(shard: Shard) -> int:
    """The timed update, which reads the end of each row of each column."""
    ends = (values[offsets[1:] - 1].sum() for values, offsets in shard.columns.values())
    return int(sum(ends)) + sum(map(len, shard.text))


def tokens(shard: Shard) -> int:
    return int(costs(shard).sum())


def checksum(shard: Shard) -> int:
    """A sum over rows, of a hash of the whole row: it shows a row lost, changed or mixed up."""
    total = 0
    for index, text in enumerate(shard.text):
        parts = [shard.columns[key].row(index).tobytes() for key in (*SEQUENCE, *PASSES)]
        total += zlib.crc32(b"".join([text.encode(), *parts]))
    return total


def whole_batch(shape: Shape) -> Shard:
    """What the updates of all ranks should get between them."""
    rollout = generate.__wrapped__(shape, tuple(range(ROWS)))
    return Shard(rollout.columns | {key: forward(rollout, key) for key in PASSES}, rollout.text)
