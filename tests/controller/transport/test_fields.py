"""`meta_info` and metrics on their way to a worker and back."""

import pickle

import pytest

from dataproto import DataProto, DataProtoError, Metrics
from tests.batches import make
from tests.controller.probe import (
    echo,
)
from tests.dataproto.test_container import Tokenizer


def test_meta_info_that_returns_unchanged_is_the_callers_own(four):
    tokenizer = Tokenizer("abcdefgh")
    data = make(range(4), meta_info={"tokenizer": tokenizer, "metrics": {"old": 1}})
    out = four.rows(echo, four.rows.submit(echo, data))
    assert out.meta_info["tokenizer"] is tokenizer
    assert data.union(out).meta_info["metrics"] == {"old": [1]}


def test_meta_info_that_differs_by_rank_points_to_metrics(two):
    with pytest.raises(DataProtoError, match="'time'.*metrics"):
        two.rows(lambda worker, data: DataProto(meta_info={"time": worker.rank}), make(range(2)))


class CountsPickles:
    count = 0

    def __reduce__(self):
        CountsPickles.count += 1
        return int, ()


def test_what_all_shards_share_is_pickled_once_and_not_sent_back(four):
    carried = Metrics({f"key/{n}": [0.5] * 100 for n in range(50)})
    data = make(range(8), meta_info={"big": "x" * 10**6, "v": CountsPickles()}, metrics=carried)
    CountsPickles.count = 0
    future = four.rows.submit(lambda worker, shard, extra: shard, data, CountsPickles())
    assert future.get_metrics() == carried
    assert CountsPickles.count == 2
    replies = [each.answer.reply for each in future._call.finished]
    assert [len(pickle.dumps(reply.result.fields)) < 2000 for reply in replies] == [True] * 4


def test_a_setting_edited_after_submit_is_in_no_result(two):
    data = make(range(2), meta_info={"v": [1]})
    rows, each = two.rows.submit(echo, data), two.everywhere.submit(echo, data)
    data.meta_info["v"].append(2)
    for out in (rows.get(), two.rows(echo, rows), *each.get(), *two.everywhere(echo, rows)):
        assert out.meta_info == {"v": [1]}


def test_a_result_has_meta_info_as_it_was_sent(two):
    def add_a_key(worker, data):
        return DataProto(meta_info={"errors": [], **data.meta_info})

    data = make(range(2), meta_info={"stop": [], "config": {"t": 1}})
    future = two.rows.submit(add_a_key, data)
    data.meta_info["config"]["t"] = 2
    future.get().meta_info["errors"].append("late")
    assert future.get().meta_info == {"errors": [], "stop": [], "config": {"t": 1}}
