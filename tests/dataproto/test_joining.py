"""A join does not depend on how the rows fell."""

import itertools
import pickle

import numpy as np
import pytest
import torch

from dataproto import DataProto, DataProtoError, collate_fn
from tests.batches import assert_rows, jagged, make


def tensors(column):
    return DataProto({"x": column})


def arrays(column):
    return DataProto(non_tensor_batch={"x": column})


def cut(rows, sizes):
    return [rows[a:b] for a, b in itertools.pairwise(np.cumsum([0, *sizes]))]


def rows_of(data):
    return [row.tolist() for row in data.batch["x"].unbind()]


EMPTY = [
    tensors(torch.tensor([])),
    tensors(torch.zeros(0, 7, dtype=torch.bool)),
    tensors(jagged([])),
    arrays([]),
    DataProto({"other": torch.tensor([])}),
]


@pytest.mark.parametrize("empty", EMPTY)
def test_a_part_with_no_rows_joins_any(empty):
    empty = DataProto(empty.batch, empty.non_tensor_batch, metrics={"dropped": 3})
    joined = DataProto.concat([empty, make([4]), empty, make([5, 6])])
    assert_rows(joined, [4, 5, 6])
    assert joined.metrics == {"dropped": [3]}
    assert rows_of(DataProto.concat([empty, tensors(torch.tensor([[1, 2]]))])) == [[1, 2]]


def test_parts_that_are_all_empty_join_as_the_most_detailed():
    column = DataProto.concat(EMPTY, pad_values={"x": 0}).batch["x"]
    assert (column.shape, column.dtype) == ((0, 7), torch.bool)


@pytest.mark.parametrize(
    "parts",
    [
        ([0, 0], [1.0, 0.0]),
        ([True], [2], [0.5]),
        ([None], [1.5]),
        (["a"], [None], ["long"]),
        ([np.float32(0.1)], [0.1]),
        ([[1, 2]], [[0.5, 1]]),
        ([np.datetime64("2020-01-01")], [np.datetime64("2020-01-01T10:00")]),
    ],
)
def test_numpy_parts_join_as_one_array_of_all_the_rows(parts):
    whole = np.array([row for part in parts for row in part])
    joined = DataProto.concat(arrays(np.array(part)) for part in parts).non_tensor_batch["x"]
    assert (joined.dtype, joined.tolist()) == (whole.dtype, whole.tolist())


@pytest.mark.parametrize("parts", [([2**53 + 1], [0.5]), ([1], ["a"]), ([b"a"], ["a"])])
def test_numpy_parts_are_refused_if_a_value_would_change(parts):
    with pytest.raises(DataProtoError, match="'x'.*one type"):
        DataProto.concat(arrays(np.array(part)) for part in parts)


@pytest.mark.parametrize("sizes", [(2, 2), (1, 1, 1, 1), (3, 1)])
def test_lists_that_happen_to_be_equally_long_stay_lists(sizes):
    rows = [["a", "b"], ["c", "d"], ["e"], []]
    parts = [arrays(np.array(part, dtype=object)) for part in cut(rows, sizes)]
    joined = DataProto.concat(parts).non_tensor_batch["x"]
    assert (joined.shape, joined.tolist()) == ((4,), rows)


def guessed(rows):
    return tensors(torch.nested.as_nested_tensor(rows, layout=torch.jagged))


def set_afterwards(rows):
    offsets = torch.tensor([0, *(row.size(1) for row in rows)]).cumsum(0)
    column = torch.nested.nested_tensor_from_jagged(torch.cat(rows, dim=1), offsets)
    column._ragged_idx = 2
    return tensors(column)


def positions(widths):
    return [torch.arange(3 * n).view(3, n) + 100 * i for i, n in enumerate(widths)]


@pytest.mark.parametrize("build", [guessed, set_afterwards])
@pytest.mark.parametrize("widths", [(5, 6, 7), (5, 5, 7), (3, 3, 3), (1, 2, 0)])
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2), (1, 1, 1)])
def test_jagged_parts_join_on_the_axis_in_which_rows_differ(build, widths, sizes):
    rows = positions(widths)
    joined = DataProto.concat(map(build, cut(rows, sizes)))
    assert rows_of(joined) == [row.tolist() for row in rows]


def test_jagged_rows_that_differ_in_two_axes_are_refused():
    with pytest.raises(DataProtoError, match="one shape"):
        DataProto.concat([guessed([torch.ones(3, 5)]), guessed([torch.ones(4, 6)])])


@pytest.mark.parametrize("widths", [(5, 6, 7), (1, 1, 1)])
def test_a_ragged_axis_that_was_set_afterwards_is_the_one_cut(widths, tmp_path):
    data, rows = set_afterwards(positions(widths)), [row.tolist() for row in positions(widths)]
    data.save_to_disk(tmp_path / "batch")
    assert [rows_of(part) for part in data.chunk(2)] == [rows[:2], rows[2:]]
    assert rows_of(data[[2, 0]]) == [rows[2], rows[0]]
    assert rows_of(collate_fn(data)) == rows
    assert rows_of(pickle.loads(pickle.dumps(data))) == rows
    assert rows_of(DataProto.load_from_disk(tmp_path / "batch")) == rows


def test_a_ragged_axis_that_the_offsets_do_not_fit_is_passed_over():
    rows = positions([5, 5])
    data = guessed(rows)
    data.batch["x"]._ragged_idx = 2
    assert rows_of(data[[1, 0]]) == [rows[1].tolist(), rows[0].tolist()]
