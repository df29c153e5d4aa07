import json
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from dataproto import DataProto, DataProtoError, pad_dataproto_to_divisor, reduce_metrics
from tests.batches import assert_rows, kinds_of_column, make, rows_of
from tests.dataproto.modes import in_a_mode, modes

FIXTURES = Path(__file__).parents[1] / "fixtures"

plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.text(st.characters()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(st.integers(0, 5), kinds_of_column, plain_data, modes)
@in_a_mode
def test_plain_data_round_trips_without_pickle(tmp_path, rows, kinds, value):
    data = make(range(rows), kinds, meta_info={"v": value, "n": np.float32(2)})
    data.non_tensor_batch["any"] = [[value, np.ones(2), torch.ones(1)]] * rows
    data.save_to_disk(tmp_path / "batch")
    loaded = DataProto.load_from_disk(tmp_path / "batch")
    assert_rows(loaded, range(rows), kinds)
    assert repr(loaded.meta_info) == repr(data.meta_info)
    assert loaded.equals(data)


def version_1_batch():
    data, _ = pad_dataproto_to_divisor(make(range(3), meta_info={"t": (1, b"x")}), 4)
    data.metrics.add("loss", [1.0] * 9)
    data.metrics.add("loss", 11, weight=1)
    data.metrics.add("tokens", 7, reduce="sum")
    return data


def test_a_version_1_file_opens_whole():
    loaded, again = (DataProto.load_from_disk(FIXTURES / "version-1.safetensors") for _ in range(2))
    assert_rows(loaded, [0, 1, 2, 0])
    assert loaded.row_mask.tolist() == [True, True, True, False]
    assert loaded.meta_info == {"t": (1, b"x")}
    assert reduce_metrics(loaded.union(again).metrics) == {"loss": 2, "tokens": 7}


def version_2_batch():
    data = make(range(2))
    data.metrics.add("length", range(1, 101), reduce="distribution")
    data.metrics.add("solved", [0, 1, 1], by=["max", "max", "code"])
    return data


def test_a_version_2_file_opens_whole(tmp_path):
    version_2_batch().save_to_disk(tmp_path / "batch")
    for path in (FIXTURES / "version-2.safetensors", tmp_path / "batch"):
        loaded = DataProto.load_from_disk(path)
        reduced = reduce_metrics(loaded.metrics)
        assert_rows(loaded, [0, 1])
        assert (reduced["length/p90"], reduced["solved/by/max"]) == (90, 0.5)


def test_a_batch_is_saved_in_the_newest_version(tmp_path):
    version_1_batch().save_to_disk(tmp_path / "batch")
    with safetensors.safe_open(tmp_path / "batch", "pt") as file:
        assert file.metadata()["version"] == "2"


def test_metrics_keep_their_identity(tmp_path):
    data = version_1_batch()
    data.save_to_disk(tmp_path / "batch")
    assert data.union(DataProto.load_from_disk(tmp_path / "batch")).metrics["tokens"] == [7]


@given(st.data())
def test_a_damaged_file_is_the_right_batch_or_an_error(tmp_path, draws):
    content = bytearray((FIXTURES / "version-1.safetensors").read_bytes())
    place, byte = draws.draw(st.integers(0, len(content) - 1)), draws.draw(st.integers(0, 255))
    content[place : draws.draw(st.sampled_from([place, place + 1, None]))] = [byte]
    (tmp_path / "batch").write_bytes(content)
    try:
        loaded = DataProto.load_from_disk(tmp_path / "batch")
    except DataProtoError as error:
        assert "batch" in str(error)
    else:
        assert loaded.equals(version_1_batch())


def test_foreign_and_newer_files_say_so(tmp_path):
    path = tmp_path / "file"
    for metadata, message in [
        (None, "not a saved"),
        ({"format": "dataproto", "version": "3"}, "Upgrade"),
    ]:
        safetensors.torch.save_file({"w": torch.ones(1)}, path, metadata)
        with pytest.raises(DataProtoError, match=message):
            DataProto.load_from_disk(path)
    for content in (b"", json.dumps({"a": 1}).encode(), pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(DataProtoError):
            DataProto.load_from_disk(path, allow_pickle=True)


def test_other_objects_need_allow_pickle(tmp_path):
    DataProto(meta_info={"v": Fraction(1, 3)}).save_to_disk(tmp_path / "batch")
    with pytest.raises(DataProtoError, match="Fraction.*allow_pickle=True"):
        DataProto.load_from_disk(tmp_path / "batch")
    loaded = DataProto.load_from_disk(tmp_path / "batch", allow_pickle=True)
    assert loaded.meta_info == {"v": Fraction(1, 3)}


@pytest.mark.parametrize("name", ["verl-default.pkl", "verl-numpy.pkl"])
def test_files_that_verl_wrote_open_with_allow_pickle(name):
    with pytest.raises(DataProtoError, match="allow_pickle=True"):
        DataProto.load_from_disk(FIXTURES / name)
    loaded = DataProto.load_from_disk(FIXTURES / name, allow_pickle=True)
    assert loaded.batch["ids"].tolist() == [[0, 1], [2, 3]]
    assert loaded.batch["half"].dtype == torch.bfloat16
    assert rows_of(loaded.batch["ragged"]) == [[1], [2, 3]]
    assert loaded.non_tensor_batch["text"].tolist() == ["a", "b"]
    assert loaded.meta_info == {"temperature": 0.5, "metrics": {"loss": [1, 2]}}


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    make([1]).save_to_disk(tmp_path / "batch")
    endless = []
    endless.append(endless)
    with pytest.raises(DataProtoError, match="nested"):
        DataProto(meta_info={"v": endless}).save_to_disk(tmp_path / "batch")
    assert_rows(DataProto.load_from_disk(tmp_path / "batch"), [1])
    assert [path.name for path in tmp_path.iterdir()] == ["batch"]


def test_other_tools_can_read_the_dense_columns():
    assert safetensors.torch.load_file(FIXTURES / "version-1.safetensors")["batch/id"].tolist() == [
        0,
        1,
        2,
        0,
    ]


def test_pickles_of_the_first_release_open_whole():
    found = pickle.loads((FIXTURES / "first-release.pkl").read_bytes())
    data, expected = found["batch"], {"loss": 3.0, "n": 5.0}
    assert data.batch["x"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert [row.tolist() for row in data.batch["j"].unbind()] == [[1], [1, 1], [1, 1, 1]]
    assert data.non_tensor_batch["t"].tolist() == ["a", "b", "c"]
    assert data.meta_info["w"].tolist() == [1, 1]
    assert reduce_metrics(data.metrics) == expected
    assert (found["row"].batch["x"].tolist(), found["series"]) == ([2, 3], [3.0])
    found["accumulator"].add({"n": 1})
    assert found["accumulator"].flush() == {"loss": 3.0, "n": 6.0}
    assert (found["error"].ranks, found["error"].method) == ([2], "step")
