import asyncio
import json
import time

import pytest
import torch

from controller import Stream, WorkerError, WorkerGroup, trace, tracing
from controller.transport.messages import Timing
from tests.controller.engine import prompts
from tests.controller.probe import Probe, echo, fail_on
from tests.controller.scheduling.held import Held
from tests.dataproto.test_container import tensors


def read(path, of_driver=False):
    """The events and the names of the threads: of the groups, or else of the driver."""
    events = json.loads(path.read_text())["traceEvents"]
    assert min(event["tid"] for event in events) > max(event["pid"] for event in events)
    driver = [e["pid"] for e in events if e["ph"] == "M" and e["args"]["name"] == "driver"]
    events = [event for event in events if (event["pid"] in driver) == of_driver]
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


def test_the_drivers_waits_are_named_and_cover_their_calls(two, tmp_path):
    with trace(tmp_path / "t.json"):
        two.everywhere(lambda worker: time.sleep(0.05))
    [wait], tracks = read(tmp_path / "t.json", of_driver=True)
    assert (tracks[wait["pid"], wait["tid"]], wait["name"]) == ("waits", "wait for everywhere")
    calls, _ = read(tmp_path / "t.json")
    assert wait["ts"] + wait["dur"] >= max(call["ts"] + call["dur"] for call in calls) >= 50_000


def test_a_call_that_has_begun_and_not_ended_lasts_until_the_traces_end(tmp_path):
    group = WorkerGroup(Probe, 2, backend="local")
    with group, Held(group) as held, trace(tmp_path / "t.json"):
        group.everywhere.submit(lambda worker: time.sleep(0.05))
        group.all_to_all.submit(None)
        held.finish(0)
        time.sleep(0.02)
    events, _ = read(tmp_path / "t.json")
    found = {(e["args"]["rank"], e["name"], "unfinished" in e["args"]): e for e in events}
    assert sorted(found) == [
        (0, "all_to_all", True),
        (0, "everywhere", False),
        (1, "everywhere", True),
    ]
    assert found[1, "everywhere", True]["dur"] >= 70_000
    assert found[0, "all_to_all", True]["ts"] >= 50_000  # It was sent at once, and had to wait.


def test_episodes_have_lanes_on_the_drivers_track(tmp_path):
    async def episode(prompt):
        await asyncio.sleep(60 if prompt.batch["id"] else 0.02)
        return prompt

    with Stream(prompts(2), episode, batch_size=1) as stream, trace(tmp_path / "t.json"):
        next(stream)
    events, tracks = read(tmp_path / "t.json", of_driver=True)
    found = {e["name"]: (tracks[e["pid"], e["tid"]], "unfinished" in e["args"]) for e in events}
    assert (found["unit 0"], found["unit 1"]) == (("episodes", False), ("episodes, slot 2", True))
    assert found["wait for episodes to start"] == ("waits", False)
