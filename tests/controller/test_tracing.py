import json
import time

import pytest
import torch

from controller import WorkerError, trace, tracing
from controller.transport.messages import Timing
from tests.controller.probe import echo, fail_on
from tests.dataproto.test_container import tensors


def read(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [event for event in events if event["ph"] == "X"], names


def test_a_trace_has_an_event_for_each_call_and_piece_on_its_ranks_track(four, two, tmp_path):
    data = tensors(x=torch.zeros(3, 10))
    two.rows(echo, data)
    with trace(tmp_path / "t.json"):
        two.rows(lambda worker, shard: time.sleep(0.05), data)
        four.queued(echo, data)
        with pytest.raises(WorkerError):
            two.mesh(fail_on, data, 1)
    two.rows(echo, data)
    events, tracks = read(tmp_path / "t.json")
    assert sorted(tracks.values()) == [f"rank {rank}" for rank in (0, 0, 1, 1, 2, 3)]
    assert sorted((e["name"], e["args"]["rows"], e["args"]["failed"]) for e in events) == [
        ("mesh", 3, False),
        ("mesh", 3, True),
        *[("queued", 1, False)] * 3,
        ("rows", 1, False),
        ("rows", 2, False),
    ]
    for event in events:
        assert event["args"]["bytes"] >= 40 * event["args"]["rows"]
        assert event["name"] != "rows" or event["dur"] >= 50_000
    assert len({event["pid"] for event in events}) == 2


def test_pieces_that_overlap_get_lanes_of_their_own(tmp_path):
    track = tracing.Track("Generator", 1)
    with trace(tmp_path / "t.json"):
        for start, end in [(10, 13), (11, 14), (13, 15)]:
            tracing.record(track, 0, "generate", Timing(start, end, 1, 0, 0), failed=False)
    events, tracks = read(tmp_path / "t.json")
    assert [(tracks[e["pid"], e["tid"]], e["ts"], e["dur"]) for e in events] == [
        ("rank 0", 0, 3e6),
        ("rank 0, slot 2", 1e6, 3e6),
        ("rank 0", 3e6, 2e6),
    ]
