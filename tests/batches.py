"""Batches whose every cell follows from its row's id, so expected rows need no code under test."""

import itertools

import numpy as np
import torch
from hypothesis import strategies as st

from dataproto import DataProto


def jagged(rows, dtype=torch.int64):
    values = torch.tensor([value for row in rows for value in row], dtype=dtype)
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def rows_of(column):
    if isinstance(column, torch.Tensor) and column.is_nested:
        offsets = column.offsets().tolist()
        return [column.values()[a:b].tolist() for a, b in itertools.pairwise(offsets)]
    return column.tolist()


CELLS = {
    "wide": lambda i: [i, i + 0.5],
    "ragged": lambda i: [i] * (i % 4),
    "nested": lambda i: i % 2 == 0,
    "text": lambda i: "é" * (i % 3) + str(i),
    "array": lambda i: i * 0.25,
    "objects": lambda i: {"tools": [i, [i]]},
}
kinds_of_column = st.sets(st.sampled_from(sorted(CELLS)))


def make(ids, kinds=tuple(CELLS), **fields):
    cells = {kind: [CELLS[kind](i) for i in ids] for kind in kinds}
    tensors, arrays = {"id": torch.tensor(list(ids), dtype=torch.int64)}, {}
    for kind, values in cells.items():
        if kind == "wide":
            tensors[kind] = torch.tensor(values).reshape(-1, 2)
        elif kind == "ragged":
            tensors[kind] = jagged(values)
        elif kind == "nested":
            tensors[kind] = {"even": torch.tensor(values, dtype=torch.bool)}
        elif kind == "objects":
            arrays[kind] = values
        else:
            arrays[kind] = np.array(values, dtype=str if kind == "text" else np.float32)
    return DataProto.from_dict(tensors, arrays, **fields)


def assert_rows(data, ids, kinds=tuple(CELLS)):
    assert data.batch["id"].tolist() == list(ids)
    assert len(data) == len(ids)
    for kind in kinds:
        if kind in data.non_tensor_batch:
            column = data.non_tensor_batch[kind]
        else:
            column = data.batch[("nested", "even") if kind == "nested" else kind]
        assert rows_of(column) == [CELLS[kind](i) for i in ids], kind
