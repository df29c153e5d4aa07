import numpy as np
import pytest
import torch

from dataproto import DataProto, DataProtoError
from dataproto.transit import sum_rows
from tests.batches import jagged


@pytest.mark.parametrize(
    ("column", "sums"),
    [
        (torch.tensor([[True, True], [False, True]]), [2, 1]),
        (torch.tensor([2**53 + 1, 3]), [2**53 + 1, 3]),
        (torch.full((1, 1001), 1.0).bfloat16(), [1001.0]),
        (jagged([[], [1, 2], [], [4], []]), [0, 3, 0, 4, 0]),
        (jagged([[], []]), [0, 0]),
        (jagged([[1e20], [1.0, 0.5]], torch.float64), [1e20, 1.5]),
        (
            torch.nested.as_nested_tensor([torch.ones(3, n) for n in (2, 4)], layout=torch.jagged),
            [6.0, 12.0],
        ),
        (np.array([[200, 200]], np.uint8), [400]),
        (np.array([0.5, 2], np.float32), [0.5, 2.0]),
        ([[1, 2], [], 7], [3, 0, 7]),
        ([[1, 2], [0.5]], [3.0, 0.5]),
    ],
)
def test_row_sums_are_exact(column, sums):
    found = sum_rows(DataProto.from_single_dict({"x": column}), "x")
    assert (found.tolist(), found.dtype) == (sums, np.array(sums).dtype)


@pytest.mark.parametrize("column", [["a"], [None], np.array(["1"]), torch.tensor([torch.nan])])
def test_row_sums_need_finite_numbers(column):
    with pytest.raises(DataProtoError, match="'x'.*finite numbers"):
        sum_rows(DataProto.from_single_dict({"x": column}), "x")
