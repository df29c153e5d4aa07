"""A program that ends with a group open."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys, time
from pathlib import Path
from controller import Dispatch, Worker, WorkerGroup, register

class Saver(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def save(self, path):
        time.sleep(0.5)
        Path(path).write_text("whole")

group = WorkerGroup(Saver, 1, backend=sys.argv[1])
first, second = group.save.submit("saved"), group.save.submit("absent/saved")
"""


@pytest.mark.ray
def test_a_group_that_is_open_at_exit_finishes_and_its_failure_is_the_programs(
    no_shared_ray, tmp_path
):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", SCRIPT, "ray"]
    ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (tmp_path / "saved").read_text() == "whole"
    assert ended.returncode == 1 and "FileNotFoundError" in ended.stderr
