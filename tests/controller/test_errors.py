"""How a call's failure reaches its caller."""

import pickle
import threading

import pytest

from controller import ResultError, Worker, WorkerError, WorkerGroup
from dataproto import DataProto, DataProtoError
from tests.batches import assert_rows, make
from tests.controller.probe import (
    echo,
    fail_on,
    wait_for,
)
from tests.dataproto.test_container import tensors


def test_an_error_has_its_rank_method_traceback_and_cause(four):
    with pytest.raises(WorkerError, match="rank 2") as caught:
        four.rows(fail_on, make(range(4)), 3, 2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rank, error.ranks, error.method) == (2, [2, 3], "rows")
    assert "in fail_on" in error.remote_traceback
    assert repr(caught.value.__cause__) == "KeyError('lost')"
    assert_rows(four.rows(echo, make(range(4))), range(4))


def test_what_cannot_be_pickled_or_collected_says_so(two):
    with pytest.raises(WorkerError, match="result cannot be pickled"):
        two.everywhere(lambda worker: threading.Lock())
    with pytest.raises(DataProtoError, match="argument of everywhere cannot be pickled"):
        two.everywhere(echo, threading.Lock())
    with pytest.raises(WorkerError, match="returned a dict on rank 0"):
        two.rows(lambda worker, data: {}, make(range(2)))
    with pytest.raises(DataProtoError, match="'text' in columns="):
        two.rows_narrow(echo, tensors(id=[1]))


def test_an_upstream_failure_reaches_the_caller_even_from_a_replica(four, two):
    upstream = four.mesh.submit(fail_on, make(range(4)), 2)
    downstream = two.rows.submit(echo, upstream.select(["id"]))
    for get in (downstream.get, downstream.get_metrics, lambda: four.rows(echo, downstream)):
        with pytest.raises(WorkerError) as caught:
            get()
        assert (caught.value.rank, caught.value.method) == (2, "mesh")
    assert downstream.done()


class Unbuildable(Worker):
    def __init__(self):
        if self.rank == 1:
            raise ValueError("no weights")


def test_a_constructor_that_raises(backend):
    with pytest.raises(WorkerError, match="rank 1.*no weights") as caught:
        WorkerGroup(Unbuildable, 2, backend=backend)
    assert caught.value.method == "__init__"


def test_an_error_comes_at_once_and_the_group_is_usable_later(on_ray, two, tmp_path):
    def fail_or_wait(worker):
        return wait_for(tmp_path / "go") if worker.rank else 1 / 0

    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        two.everywhere(fail_or_wait)
    (tmp_path / "go").touch()
    assert two.all_to_all([1, 2]) == [1, 2]


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    "result",
    [
        lambda: Unreadable(),
        lambda: DataProto(None, {"column": [Unreadable()]}),
        lambda: DataProto(meta_info={"setting": Unreadable()}),
    ],
)
def test_a_result_that_cannot_be_unpickled_names_its_method(two, result):
    with pytest.raises(ResultError, match="result of on_zero cannot be unpickled.*not a number"):
        two.on_zero(lambda worker: result())


def test_a_wrong_argument_is_refused_before_anything_is_sent(two):
    with pytest.raises(WorkerError, match=r"all_to_all was not sent.*It takes \(value\)") as caught:
        two.all_to_all.submit(1, valu=2)
    assert isinstance(caught.value.__cause__, TypeError) and caught.value.ranks == []
