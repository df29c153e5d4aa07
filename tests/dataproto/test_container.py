import copy
import dataclasses
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensordict
import torch
from PIL import Image
from tensordict import TensorDict

from dataproto import (
    DataProto,
    DataProtoError,
    DataProtoItem,
    append_to_dict,
    collate_fn,
    list_of_dict_to_dict_of_list,
    pad_dataproto_to_divisor,
    reduce_metrics,
    union_numpy_dict,
    union_tensor_dict,
    unpad_dataproto,
)
from tests.batches import assert_rows, make


def tensors(**columns):
    return DataProto.from_dict({name: torch.as_tensor(value) for name, value in columns.items()})


@pytest.mark.parametrize(
    ("rows", "sizes"), [(9, [3, 2, 2, 2]), (2, [1, 1, 0, 0]), (0, [0] * 4), (8, [2] * 4)]
)
def test_chunk_takes_any_length(rows, sizes):
    assert [len(part) for part in make(range(rows)).chunk(4)] == sizes


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        (slice(None, None, -1), [4, 3, 2, 1, 0]),
        (slice(1, None, 2), [1, 3]),
        (slice(4, 1), []),
        ([-1, 0, 0], [4, 0, 0]),
        ([], []),
        ([True, False, False, True, False], [0, 3]),
        (np.array([3, 1], dtype=np.uint8), [3, 1]),
        (torch.tensor([False, True, True, False, False]), [1, 2]),
        (torch.tensor([2, 2]), [2, 2]),
    ],
)
def test_indexing_follows_numpy(index, ids):
    assert_rows(make(range(5))[index], ids)


@pytest.mark.parametrize("index", [True, [0.9, 1.9], 1.0, "id", None, [[0]], [True], 5, -6, [0, 5]])
def test_a_bad_index_raises(index):
    with pytest.raises(DataProtoError):
        make(range(5))[index]


def test_a_slice_shares_memory_and_a_list_of_rows_does_not():
    data = make(range(4))
    data[[0, 1]].batch["id"].add_(100)
    data.chunk(2)[1].batch["id"].add_(10)
    assert data.batch["id"].tolist() == [0, 1, 12, 13]


def test_each_part_has_its_own_meta_info_and_metrics():
    data = make(range(2), meta_info={"t": 1}, metrics={"m": 1})
    first, second = data.chunk(2)
    first.meta_info["t"] = 2
    first.metrics.add("m", 5)
    assert (second.meta_info, data.meta_info) == ({"t": 1}, {"t": 1})
    assert (first.metrics, second.metrics, data.metrics) == ({"m": [1, 5]}, {"m": [1]}, {"m": [1]})


def test_repeats_and_reorder():
    data = make([1, 2])
    assert_rows(data.repeat(2), [1, 1, 2, 2])
    assert_rows(data.repeat(2, interleave=False), [1, 2, 1, 2])
    assert_rows(data.sample_level_repeat([0, 3]), [2, 2, 2])
    assert data.reorder([1, 0]) is None
    assert_rows(data, [2, 1])


def test_padding_marks_filler_and_leaves_the_source():
    data = make(range(2), metrics={"tokens": 100})
    padded, size = pad_dataproto_to_divisor(data, 5)
    assert (size, len(data)) == (3, 2)
    assert_rows(padded, [0, 1, 0, 1, 0])
    assert padded[::-1].row_mask.tolist() == [False, False, False, True, True]
    assert unpad_dataproto(padded, size).equals(data)
    data.padding(1, "first")
    data.padding(1)
    assert data.batch["id"].tolist() == [0, 1, 0, 0]
    assert data.row_mask.tolist() == [True, True, False, False]
    assert data.metrics == {"tokens": [100]}


def test_row_mask_survives_a_union_with_fresh_columns():
    padded, _ = pad_dataproto_to_divisor(make(range(3)), 4)
    assert tensors(y=[0, 0, 0, 0]).union(padded).row_mask.tolist() == [True, True, True, False]


def test_a_list_column_is_one_object_a_row():
    even = DataProto.from_dict(non_tensors={"tools": [[1, 2], [3, 4]]})
    uneven = DataProto.from_dict(non_tensors={"tools": [[5], [6, 7, 8]]})
    column = DataProto.concat([even, uneven]).non_tensor_batch["tools"]
    assert column.shape == (4,)
    assert list(column) == [[1, 2], [3, 4], [5], [6, 7, 8]]


def test_images_and_dtypes_survive_the_iterator_and_collate():
    images = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]
    data = DataProto.from_dict(non_tensors={"image": images, "x": np.ones(2, np.float32)})
    for again in (next(data.make_iterator(2, 1)), collate_fn([data[0], data[1]])):
        assert again.non_tensor_batch["image"].shape == (2,)
        assert list(again.non_tensor_batch["image"]) == images
        assert again.non_tensor_batch["x"].dtype == np.float32


def test_iterator_shuffles_by_seed_and_drops_no_row():
    def epochs(seed):
        parts = make(range(7)).make_iterator(3, 2, seed, {"shuffle": True})
        return [i for part in parts for i in part.batch["id"].tolist()]

    ids = epochs(1)
    assert sorted(ids[:7]) == sorted(ids[7:]) == list(range(7))
    assert ids == epochs(1) != epochs(2)


def test_an_item_is_one_row():
    item = make(range(4), meta_info={"t": 1})[-1]
    assert isinstance(item, DataProtoItem)
    assert item.batch["ragged"].tolist() == [3, 3, 3]
    assert (item.non_tensor_batch["text"], item.meta_info) == ("3", {"t": 1})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([tensors(x=[1]), DataProto(non_tensor_batch={"s": ["a"]})], "'x'.*part 0.*part 1"),
        ([DataProto(non_tensor_batch={"s": ["a"]}), tensors(x=[1])], "'x'.*part 1.*part 0"),
        ([tensors(x=[151643]), tensors(x=torch.ones(1).bfloat16())], "'x'.*int64.*bfloat16"),
        ([tensors(x=[[1]]), tensors(x=[[1]]), tensors(x=[[1, 2]])], "part 2 is 2 wide.*pad_values"),
        ([DataProto(None, {"a": np.ones(1, t)}) for t in (int, str)], "'a'.*int64.*text"),
        ([DataProto(meta_info={"time": t}) for t in (1.0, 2.0)], "'time'.*metrics"),
    ],
)
def test_concat_names_what_differs(parts, message):
    with pytest.raises(DataProtoError, match=message):
        DataProto.concat(parts)


def test_concat_pads_the_named_columns():
    parts = [tensors(r=[[1]]), tensors(r=[[2, 3]])]
    assert DataProto.concat(parts, pad_values={"r": -1}).batch["r"].tolist() == [[1, -1], [2, 3]]
    for unfit in ({"r": 0.5}, {"other": 0}):
        with pytest.raises(DataProtoError):
            DataProto.concat(parts, pad_values=unfit)


def test_a_batch_without_columns_joins_any():
    notes = DataProto(metrics={"m": 1})
    for joined in (DataProto.concat([notes, make([7])]), make([7]).union(notes)):
        assert_rows(joined, [7])
        assert joined.metrics == {"m": [1]}
    assert_rows(notes.union(make([7, 8])), [7, 8])


class Tokenizer:
    def __init__(self, words):
        self.words, self.table, self.itself = set(words), np.arange(3), self


@dataclasses.dataclass
class Settings:
    weights: torch.Tensor


@pytest.mark.parametrize(
    "value", [np.arange(3), torch.ones(2), math.nan, Tokenizer("ab"), Settings(torch.ones(2))]
)
def test_an_equal_meta_info_value_is_kept_once(value):
    data = make(range(4), meta_info={"v": value})
    joined = DataProto.concat([data[:2], pickle.loads(pickle.dumps(data[2:]))])
    assert joined.meta_info["v"] is value


def test_objects_that_differ_conflict():
    with pytest.raises(DataProtoError, match="'v'"):
        DataProto.concat([DataProto(meta_info={"v": Tokenizer(w)}) for w in ("ab", "ac")])


def test_union_compares_shared_columns_by_value():
    def batch():
        arrays = {"u": np.array(["a", "bc"]), "d": [{"t": torch.ones(2)}, {"t": math.nan}]}
        return make(range(2)).union(DataProto({"n": torch.tensor([math.nan, 1])}, arrays))

    assert batch().union(batch().union(tensors(y=[5, 6]))).batch["y"].tolist() == [5, 6]


@pytest.mark.parametrize(
    "other",
    [
        DataProto({"new": torch.ones(2), "id": torch.tensor([0, 9])}),
        DataProto({"new": torch.ones(2)}, {"text": ["x", "y"]}),
        DataProto({"new": torch.ones(2)}, meta_info={"extra": 0, "t": 2}),
        DataProto({"new": torch.ones(3)}),
    ],
)
def test_a_union_that_fails_changes_nothing(other):
    data = make(range(2), meta_info={"t": 1})
    other.metrics.add("m", 1)
    with pytest.raises(DataProtoError):
        data.union(other)
    assert data.equals(make(range(2), meta_info={"t": 1}))


def test_pop_leaves_metrics_and_pop_metrics_takes_them():
    data = make(range(2), meta_info={"t": 1, "u": 2}, metrics={"m": 1})
    with pytest.raises(DataProtoError, match="nope"):
        data.pop(["wide"], ["nope"])
    taken = data.pop(["wide", ("nested", "even")], ["text"], ["t"])
    assert (taken.meta_info, data.meta_info) == ({"t": 1}, {"u": 2})
    assert taken.batch["nested", "even"].tolist() == [True, False]
    assert "wide" not in data.batch and "text" not in data.non_tensor_batch
    assert (taken.metrics, data.pop_metrics(), data.metrics) == ({}, {"m": [1]}, {})


def test_select_keeps_the_fields_that_are_not_named():
    data = make(range(2), meta_info={"t": [1]})
    chosen = data.select(["id"], deepcopy=True)
    chosen.meta_info["t"].append(2)
    assert list(chosen.batch.keys()) == ["id"]
    assert chosen.non_tensor_batch.keys() == data.non_tensor_batch.keys()
    assert data.meta_info == {"t": [1]}


def test_rename_swaps_and_refuses_to_overwrite():
    data = tensors(a=[1], b=[2]).rename(["a", "b"], ["b", "a"])
    with pytest.raises(DataProtoError, match="exists"):
        data.rename("a", "b")
    assert data.equals(tensors(a=[2], b=[1]))


def test_a_locked_tensordict_blocks_nothing():
    locked = TensorDict({"a": torch.arange(2), "n": {"b": torch.ones(2)}}, [2]).lock_()
    data = DataProto(locked)
    data.union(DataProto({"n": {"c": torch.ones(2)}})).rename("a", "z").pop([("n", "b")])
    data.reorder([1, 0])
    data.to("cpu").padding(1)
    assert data.batch["z"].tolist() == [1, 0, 0]
    assert set(locked.keys(True, True)) == {"a", ("n", "b")}


def test_group_by_keeps_first_seen_order():
    data = make(range(4)).union(DataProto(None, {"k": ["b", math.nan, "b", float("nan")]}))
    assert [part.batch["id"].tolist() for part in data.group_by("k").values()] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_to_tensordict_and_back(rows):
    data = make(range(rows), ["wide", "ragged", "objects"], meta_info={"t": 1}, metrics={"m": 2})
    assert DataProto.from_tensordict(data.to_tensordict()).equals(data)


def test_jagged_columns_of_equal_lengths_stay_compatible():
    data = make(range(6))
    data.batch["double"] = data.batch["ragged"] * 2
    part = pickle.loads(pickle.dumps(DataProto.concat([data[[3]], data[1:3]])))
    assert (part.batch["double"] + part.batch["ragged"]).values().tolist() == [9, 9, 9, 3, 6, 6]
    assert part.batch["ragged"].to_padded_tensor(0).shape == (3, 3)


def test_large_columns_take_the_same_rows():
    data = DataProto({"x": torch.arange(64).bfloat16()[:, None].expand(64, 50_000)})
    assert DataProto.concat(data[::-1].chunk(3)).batch["x"][:, -1].tolist() == [*range(63, -1, -1)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: tensors(a=[1], b=[1, 2]),
        lambda: DataProto({"a": torch.ones(1)}, {"s": [1, 2]}),
        lambda: DataProto({"a": [1, 2]}),
        lambda: DataProto(None, {"s": "text"}),
        lambda: tensors(a=1.0),
        lambda: DataProto(TensorDict({"a": torch.ones(2, 2)}, [2, 2])),
        lambda: make([1]).chunk(0),
        lambda: make([1]).sample_level_repeat([-1]),
        lambda: make([]).padding(1),
    ],
)
def test_misuse_raises(build):
    with pytest.raises(DataProtoError):
        build()


def test_a_column_assigned_with_the_wrong_length_is_caught():
    data = make(range(3))
    data.non_tensor_batch["late"] = np.arange(2)
    with pytest.raises(DataProtoError, match="'late' has 2"):
        data.chunk(2)


def test_deepcopy_shares_nothing():
    data = make([1])
    clone = copy.deepcopy(data)
    clone.batch["id"] += 1
    clone.non_tensor_batch["objects"][0]["tools"].clear()
    assert_rows(data, [1])


def test_verl_style_metrics_follow_the_rules_of_metrics():
    data = make(range(4))
    data.meta_info["metrics"] = {"tokens": 100}
    other = make([9], meta_info={"metrics": [{"tokens": 1}, {"tokens": 2}]})
    joined = DataProto.concat([*data.chunk(4), other])
    assert joined.meta_info["metrics"] == {"tokens": [100, 1, 2]}


def test_repr_is_a_short_table():
    lines = repr(make(range(1000), metrics={"m": 1})).splitlines()
    assert lines[0].startswith("DataProto: 1000 rows")
    assert lines[1].split() == ["id", "int64", "[1000]", "8", "kB"]
    assert len(lines) == 9


def test_verls_dict_functions():
    assert list_of_dict_to_dict_of_list([{"a": 1}, {"a": 2, "b": 3}]) == {"a": [1, 2], "b": [3]}
    assert list(union_numpy_dict({"a": np.ones(1)}, {"a": np.ones(1), "b": np.ones(1)})) == [
        "a",
        "b",
    ]
    first = tensors(a=[1]).batch
    assert union_tensor_dict(first, tensors(b=[2]).batch) is first and first["b"].tolist() == [2]
    log = {}
    for value, weight in ((1, 9), (11, 1)):
        part = DataProto()
        part.metrics.add("loss", value, weight=weight)
        append_to_dict(log, part.metrics, prefix="actor/")
    assert reduce_metrics(log) == {"actor/loss": 2}


def test_importing_brings_no_ray_and_changes_no_setting():
    script = """
import gc, logging, sys, torch, tensordict
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), tensordict.lazy_legacy(),
            tensordict.list_to_stack(True), list(logging.root.handlers), logging.root.level,
            gc.isenabled())
before = settings()
import dataproto, controller
print(before == settings(), "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


def test_verl_style_metrics_passed_on_to_a_new_batch_count_once():
    data = make(range(2))
    data.meta_info["metrics"] = {"tokens": 100}
    assert data.union(DataProto(meta_info=data.meta_info)).meta_info["metrics"] == {"tokens": [100]}


def test_a_constructor_leaves_its_meta_info_alone():
    given, parts = {"metrics": {}}, []
    for tokens in (5, 7):
        given["metrics"]["tokens"] = tokens
        parts.append(make([tokens], meta_info=given))
    assert given == {"metrics": {"tokens": 7}}
    assert DataProto.concat(parts).meta_info["metrics"] == {"tokens": [5, 7]}


def test_verl_style_metrics_stay_one_object_through_a_union():
    data = DataProto(meta_info={"metrics": {"a": 1}})
    held = data.meta_info["metrics"]
    data.union(DataProto(meta_info={"metrics": {"a": 2}}))
    held["late"] = 3
    assert data.meta_info["metrics"] == held == {"a": [1, 2], "late": [3]}


def test_a_metric_written_into_a_tensordict_counts_once():
    whole = DataProto({"x": torch.ones(3)}, {}, {"metrics": {"old": 1}}).to_tensordict()
    whole.get_non_tensor("metrics")["new"] = 3
    joined = DataProto.concat(map(DataProto.from_tensordict, whole.chunk(3)))
    assert joined.meta_info["metrics"] == {"old": [1], "new": [3]}


def test_filler_outlives_the_columns():
    padded, _ = pad_dataproto_to_divisor(tensors(x=[1, 2, 3]), 4)
    padded.pop(["x"])
    assert padded.union(tensors(y=range(4))).row_mask.tolist() == [True, True, True, False]


def test_a_group_named_beside_its_own_leaf_is_kept_whole():
    data = DataProto({"n": {"a": torch.ones(2), "b": torch.ones(2)}})
    assert set(data.pop(["n", ("n", "a")]).batch["n"].keys()) == {"a", "b"}


def test_a_tokenizer_that_was_only_called_equals_its_copy(tiny_gpt2):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_gpt2, pad_token="<end>")
    data = DataProto(meta_info={"tokenizer": tokenizer})
    returned = pickle.loads(pickle.dumps(data))
    returned.meta_info["tokenizer"](["a day", "a"], padding=True, truncation=True, max_length=4)
    assert returned.equals(data)
    returned.meta_info["tokenizer"].add_tokens(["night"])
    assert not returned.equals(data)


def test_unusual_columns_survive_comparison_and_collation():
    arrays = {
        "masked": np.ma.array([1, 2], mask=[False, True]),
    }
    if hasattr(np.dtypes, "StringDType"):  # NumPy 2
        arrays["text"] = np.array(["a", "bc"], np.dtypes.StringDType())
    data = DataProto({"x": torch.tensor([1, torch.nan]).to(torch.float8_e4m3fn)}, arrays)
    collated = collate_fn(data)
    assert data.select(["x"], []).equals(collated.select(["x"], []))
    for name, array in collated.non_tensor_batch.items():
        assert (array.dtype, array.tolist()) == (arrays[name].dtype, arrays[name].tolist())


@pytest.mark.skipif(tensordict.__version__.startswith("0.10."), reason="it can do neither")
def test_a_tensordict_may_be_concatenated_or_emptied_on_its_way():
    halves = [DataProto({"x": torch.ones(1)}, {"t": ["a"]}, {"metrics": {"n": 1}}) for _ in "ab"]
    joined = torch.cat([half.to_tensordict() for half in halves])
    assert DataProto.from_tensordict(joined).meta_info["metrics"] == {"n": [1, 1]}
    assert len(DataProto.from_tensordict(halves[0].to_tensordict()[:0])) == 0


def test_unpadding_finds_the_filler_after_a_reorder_or_a_tensordict():
    padded, size = pad_dataproto_to_divisor(tensors(x=[1, 2, 3]), 5)
    padded = DataProto.from_tensordict(padded[::-1].to_tensordict())
    assert unpad_dataproto(padded, size).batch["x"].tolist() == [3, 2, 1]


def test_copies_of_objects_in_sets_and_keys_are_equal():
    words = [Tokenizer(str(n)) for n in range(9)]
    data = DataProto(meta_info={"set": set(words), "keys": dict.fromkeys(words)})
    assert pickle.loads(pickle.dumps(data)).equals(data)
    assert not DataProto(meta_info={"s": {words[0]}}).equals(DataProto(meta_info={"s": {words[1]}}))


def test_a_rename_there_and_back_leaves_no_empty_parent():
    assert tensors(x=[1]).rename(["x"], [("a", "b")]).rename([("a", "b")], ["x"]) == tensors(x=[1])


def test_large_columns_are_compared_by_value():
    def zeros(last):
        return tensors(x=[0.0] * 99_999 + [last])

    assert zeros(0.0) == zeros(-0.0) != zeros(1.0)


@pytest.mark.parametrize(
    "copied", [dict, copy.copy, copy.deepcopy, lambda meta: {"metrics": meta["metrics"]}]
)
@pytest.mark.parametrize("whole", [False, True])
def test_a_copy_of_meta_info_has_the_same_measurements(copied, whole):
    data = tensors(x=[1])
    if whole:
        data.meta_info = {"metrics": {"tokens": 100}}
    else:
        data.meta_info["metrics"] = {"tokens": 100}
    other = DataProto(meta_info=copied(data.meta_info))
    assert data.union(other).meta_info["metrics"] == {"tokens": [100]}


def test_later_writes_to_an_assigned_dict_of_metrics_are_seen():
    data, metrics = tensors(x=[1, 2]), {"loss": [1], "lr": 1, "gone": 1}
    data.meta_info["metrics"] = metrics
    parts = data.chunk(2)
    metrics["loss"].append(2)
    metrics.update(lr=5, actor={"kl": 3})
    del metrics["gone"]
    assert data.meta_info["metrics"] == {"loss": [1, 2], "lr": [5], "actor/kl": [3]}
    assert DataProto.concat([*parts, data]).meta_info["metrics"]["loss"] == [1, 2]


def test_a_uint8_tensor_is_not_taken_for_positions():
    with pytest.raises(DataProtoError, match=r"uint8.*\.bool\(\)"):
        tensors(x=[5, 6, 7])[torch.tensor([0, 1, 1], dtype=torch.uint8)]
