"""The modes that pass arguments whole."""

import pytest

from controller import Worker, WorkerGroup, register
from dataproto import DataProtoError


def test_the_list_modes(two):
    assert two.everywhere(lambda worker: worker.rank_in_init) == [(0, 2), (1, 2)]
    assert two.on_zero(lambda worker, x: (worker.rank, x), [1, 2]) == (0, [1, 2])
    assert (two.all_to_all(["a", "b"]), two.all_to_all("ab")) == (["a", "b"], ["ab", "ab"])
    assert two.by_rank(value=("a", "b")).get() == [(0, "a"), (1, "b")]
    with pytest.raises(DataProtoError, match="list of 2"):
        two.by_rank([1, 2, 3])


def test_a_method_with_no_mode_never_deals_a_list_out():
    class Engine(Worker):
        @register()
        def set_stop_words(self, words=()):
            return words

    with WorkerGroup(Engine, 2, backend="local") as group:
        with pytest.raises(DataProtoError, match="ONE_TO_ALL.*ALL_TO_ALL"):
            group.set_stop_words(["a", "b"])
        assert group.set_stop_words(["a", "b", "c"]) == [["a", "b", "c"]] * 2
        assert group.set_stop_words() == [(), ()]
