"""A run that is killed, or moved to other ranks, logs the numbers of the unbroken one."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from controller import Checkpoints, WorkerDiedError, WorkerGroup
from dataproto import DataProtoError
from tests.controller.checkpoints.holder import Box, files_of
from tests.controller.checkpoints.run import Learner, die_at_a_change, train

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def one():
    with WorkerGroup(Learner, 1, backend="local") as group:
        yield group


def on_ray(size, folder):
    return WorkerGroup(Learner, size, args=[(folder / "store").as_uri()], timeout=120)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with on_ray(2, tmp_path_factory.mktemp("gloo")) as group:
        yield group


def test_a_save_that_stops_at_any_rename_leaves_the_old_steps_or_the_new(tmp_path, monkeypatch):
    """Step 2 is saved again after a resume from step 1, so 2 and 3 go, and the pruning takes 0."""
    found, rename = [], os.rename

    def look(*paths):
        shutil.copytree(tmp_path / "run", copy := tmp_path / str(len(found)))
        monkeypatch.undo()
        checkpoints = Checkpoints(copy, box=(box := Box()))
        found.append((checkpoints.steps, checkpoints.resume(), box.value))
        assert {path.name for path in copy.glob("*")} == {
            ".lock",
            *map("step-{}".format, found[-1][0]),
        }
        watch()
        rename(*paths)

    def watch():
        monkeypatch.setattr(os, "rename", look), monkeypatch.setattr(os, "replace", look)

    for step in range(4):
        Checkpoints(tmp_path / "run", None, box=Box("old")).save(step)
    (checkpoints := Checkpoints(tmp_path / "run", box=(box := Box()))).resume(1)
    box.value = "new"
    watch()
    checkpoints.save(2)
    old, new = ([0, 1, 2, 3], 3, "old"), ([0, 1, 2], 2, "new")
    assert found == [old] * 2 + [new] * 4 and checkpoints.steps == [1, 2]


def test_the_driver_is_killed_at_random_moments(one, tmp_path):
    unbroken = train(tmp_path / "unbroken", one)
    assert [each["step"] for each in unbroken] == [1, 2, 4, 5, 6]
    script = [sys.executable, "-m", "tests.controller.checkpoints.run", tmp_path, "25"]
    leftovers = subprocess.check_output(script, cwd=ROOT, text=True)
    assert len(leftovers.splitlines()) == 25 and ".partial" in leftovers
    for folder in tmp_path.glob("run-*"):
        assert [*map(json.loads, (folder / "log.jsonl").read_text().splitlines())] == unbroken


@pytest.mark.ray
def test_a_folder_that_another_process_writes_is_refused_until_that_has_ended(two, tmp_path):
    def claim(worker):
        if worker.rank == 1:
            worker.checkpoints = Checkpoints(tmp_path)
            worker.checkpoints.save(1)

    two.run(claim)
    checkpoints, before = Checkpoints(tmp_path), files_of(tmp_path)
    for action in checkpoints.resume, lambda: checkpoints.save(2):
        with pytest.raises(DataProtoError, match="Another process is writing"):
            action()
    assert checkpoints.steps == [1] and files_of(tmp_path) == before
    two.run(lambda worker: vars(worker).pop("checkpoints", None) and None)
    assert checkpoints.resume() == 1


@pytest.mark.ray
def test_a_folder_that_a_rank_cannot_see_is_refused(two, tmp_path):
    def hide(worker, is_hidden):
        """As if it were on another node, with a folder of its own at this path."""
        worker.exists = getattr(worker, "exists", Path.exists)
        blind = lambda path: tmp_path not in path.parents and worker.exists(path)  # noqa: E731
        Path.exists = blind if is_hidden and worker.rank == 1 else worker.exists

    two.build(0)
    (checkpoints := Checkpoints(tmp_path, learner=two.state)).save(1)
    new = Checkpoints(tmp_path / "new", learner=two.state)
    two.run(hide, True)
    try:
        for action in checkpoints.resume, lambda: checkpoints.save(2), new.resume:
            with pytest.raises(DataProtoError, match="rank 1 of Learner: .* cannot be seen"):
                action()
    finally:
        two.run(hide, False)
    assert checkpoints.steps == [1]


@pytest.mark.ray
def test_a_run_of_two_ranks_goes_on_with_one_and_with_three(one, two, tmp_path):
    unbroken = train(tmp_path / "unbroken", one, noise=0)
    train(tmp_path / "saved", two, noise=0, steps=3)
    with on_ray(3, tmp_path) as three:
        for group in one, three:
            shutil.copytree(tmp_path / "saved", folder := tmp_path / f"on-{group.world_size}")
            assert train(folder, group, noise=0) == [
                pytest.approx(each, rel=1e-5) for each in unbroken
            ]


@pytest.mark.ray
def test_a_killed_rank_is_restarted_and_resumed_by_the_same_driver(two, tmp_path):
    unbroken, pids, folder = train(tmp_path / "unbroken", two), set(), tmp_path / "killed"
    deaths = {
        2: lambda worker: (
            worker.rank == 1 and die_at_a_change(folder, 6)
        ),  # in the middle of the save
        5: lambda worker: worker.rank == 0 and setattr(worker, "update", _die),
    }

    def before_save(step):
        pids.update(two.run(lambda worker: os.getpid()))
        if step in deaths:
            two.run(deaths.pop(step))

    assert train(folder, two, recovers_from=WorkerDiedError, before_save=before_save) == unbroken
    assert len(pids) == 6


def _die(*args):
    os.kill(os.getpid(), signal.SIGKILL)
