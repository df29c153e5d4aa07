"""Small pieces share Ray's tasks, and nothing else about them changes."""

import asyncio
import os
import signal
import time

import pytest
import torch

from controller import WorkerError
from dataproto import DataProto, reduce_metrics
from tests.controller.engine import column, rows
from tests.controller.probe import wait_for
from tests.controller.scheduling.tries import count_a_try

pytestmark = pytest.mark.ray
SLOW = 500  # By this piece, they travel in bundles.


@pytest.fixture
def plain(probes):
    return probes("ray", 2)


def test_no_piece_and_no_answer_waits_for_a_slow_plain_piece(plain, tmp_path):
    def hold_one(worker, piece):
        if int(piece.batch["id"]) == SLOW:
            wait_for(tmp_path / "go")
        return piece

    future, seen = plain.queued.submit(hold_one, rows(1000)), []
    for positions, _ in future.as_completed():
        seen += positions.tolist()
        if len(seen) == 999:
            (tmp_path / "go").touch()
    assert seen[-1] == SLOW and column(future, "id") == list(range(1000))


def test_a_piece_that_is_handed_back_still_sees_the_state_of_its_turn(plain):
    def stamp(worker, piece):
        time.sleep(0.05 * (int(piece.batch["id"]) % 97 == 0))
        return DataProto({"version": torch.tensor([worker.version])})

    futures = []
    for version in range(3):
        plain.everywhere.submit(setattr, "version", version)
        futures.append(plain.queued.submit(stamp, rows(400)))
    assert [set(column(each, "version")) for each in futures] == [{0}, {1}, {2}]


def test_large_results_and_failures_come_back_among_small_ones(plain, engines):
    def vary(worker, piece):
        i = int(piece.batch["id"])
        assert i % 100 != 50
        return DataProto(None, {"text": [str(i) * (50_000 if i % 100 == 7 else 1)]})

    expected = [
        "failed" if i % 100 == 50 else str(i) * (50_000 if i % 100 == 7 else 1) for i in range(600)
    ]
    for method in plain.queued, engines.run.options(slots=64):
        out = method.options(fallback=lambda p, e: DataProto(None, {"text": ["failed"]}))(
            vary, rows(600)
        )
        assert out.non_tensor_batch["text"].tolist() == expected
    with pytest.raises(WorkerError, match=r"On rows \[\d*50\]"):
        plain.queued(vary, rows(600))


def test_no_answer_waits_for_a_slower_async_piece(on_ray, engines):
    async def last_one_waits(worker, piece):
        while int(piece.batch["id"]) == 0 and not worker.notes:
            await asyncio.sleep(0.005)
        return piece

    future, count = engines.run.options(slots=64).submit(last_one_waits, rows(200)), 0
    for positions, _ in future.as_completed():  # noqa: B007
        if (count := count + 1) == 199:
            engines.everywhere(lambda worker: worker.notes.append("go"))
    assert positions.tolist() == [0]


def test_only_the_piece_that_kills_its_worker_is_charged(plain, tmp_path):
    def die_once(worker, piece):
        if int(piece.batch["id"]) == SLOW and count_a_try(tmp_path, SLOW) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return piece

    out = plain.queued.options(fallback=lambda piece, error: piece[:0])(die_once, rows(1000))
    assert sorted(set(range(1000)) - set(column(out, "id"))) == [SLOW]
    assert reduce_metrics(out.metrics) == {"queue/fallbacks": 1}
    plain.everywhere(lambda worker: None)  # The successor serves.
