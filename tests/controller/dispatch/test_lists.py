"""The modes that pass arguments whole."""

import pytest

from dataproto import DataProtoError


def test_the_list_modes(two):
    assert two.everywhere(lambda worker: worker.rank_in_init) == [(0, 2), (1, 2)]
    assert two.on_zero(lambda worker, x: (worker.rank, x), [1, 2]) == (0, [1, 2])
    assert (two.all_to_all(["a", "b"]), two.all_to_all("ab")) == (["a", "b"], ["ab", "ab"])
    assert two.by_rank(value=("a", "b")).get() == [(0, "a"), (1, "b")]
    with pytest.raises(DataProtoError, match="list of 2"):
        two.by_rank([1, 2, 3])
