"""Each copy of a row has its own lists, dicts and sets."""

from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
from PIL import Image

from dataproto import DataProto, collate_fn, pad_dataproto_to_divisor
from dataproto.transit import unshared

IMAGE = Image.new("RGB", (1, 1))


def chat():
    messages = [{"role": "user", "content": ["hi", IMAGE], "tags": {"a"}}]
    return DataProto({"id": torch.zeros(1)}, {"messages": [messages]}, {"stop": ["."]})


def padded_in_place(data):
    data.padding(2)
    return data


@pytest.mark.parametrize(
    "thrice",
    [
        lambda data: data.repeat(3),
        lambda data: data.sample_level_repeat([3]),
        lambda data: data[[0, 0, 0]],
        lambda data: data.reorder([0, 0, 0]) or data,
        lambda data: DataProto.concat([data] * 3),
        lambda data: collate_fn([data[0]] * 3),
        lambda data: pad_dataproto_to_divisor(data, 3)[0],
        padded_in_place,
    ],
)
def test_an_answer_that_is_appended_to_one_copy_reaches_no_other(thrice):
    column = thrice(chat()).non_tensor_batch["messages"]
    for number, messages in enumerate(column):
        messages.append(number)
        messages[0]["content"].append(number)
        messages[0]["tags"].add(number)
    for number, (first, answer) in enumerate(column):
        assert (first["content"][2:], first["tags"], answer) == ([number], {"a", number}, number)
        assert first["content"][1] is IMAGE


def test_a_repeat_leaves_its_source_alone_also_where_numpy_made_a_dimension():
    source = DataProto(None, {"messages": np.array([[{"n": 0}, {"n": 1}]], dtype=object)})
    repeated = source.repeat(2).non_tensor_batch["messages"]
    repeated[0, 1]["n"] = 5
    assert (repeated[1, 1], source.non_tensor_batch["messages"][0, 1]) == ({"n": 1}, {"n": 1})


def test_unshared_keeps_types_and_cycles():
    pair, loop = namedtuple("Pair", "a b")([1], IMAGE), []
    loop.append(loop)
    own = unshared(value := {"pair": pair, "loop": loop, "by": defaultdict(list, a=[1])})
    own["pair"].a.append(2)
    own["by"]["a"].append(2)
    assert (value["pair"].a, value["by"], own["by"]["new"]) == ([1], {"a": [1]}, [])
    assert own["loop"][0] is own["loop"] is not loop and own["pair"].b is IMAGE


def test_unshared_reaches_into_batches_rows_and_tensordicts():
    data = chat()
    batch, row, td = unshared([data, data[0], bare := data.to_tensordict()])
    for each in (batch, row):
        each.meta_info["stop"].append("!")
        each.metrics.add("x", 1)
        each.batch["new"] = each.batch["id"]
    batch.non_tensor_batch["messages"][0].append("half an answer")
    row.non_tensor_batch["messages"].append("half an answer")
    td["messages"][0].append("half an answer")
    td["new"] = td["id"]
    assert data.equals(chat()) and DataProto.from_tensordict(bare).equals(chat())
    assert batch.batch["id"] is data.batch["id"]
