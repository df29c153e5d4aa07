"""What a type checker, and Python's own `help`, tell a user of a group's methods."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

from controller import Dispatch, Worker, WorkerError, WorkerGroup, register, typed

HERE = Path(__file__).parent


def test_mypy_accepts_the_right_calls_and_reports_each_wrong_one(tmp_path):
    options = [f"--config-file={HERE / 'mypy.ini'}", f"--cache-dir={tmp_path}"]
    mypy = [sys.executable, "-m", "mypy", *options, HERE / "right.py", HERE / "wrong.py"]
    ran = subprocess.run(mypy, cwd=HERE.parents[1], capture_output=True, text=True)
    found = set(re.findall(r"(\w+\.py):(\d+): error: .*\[([a-z-]+)\]$", ran.stdout, re.M))
    wanted = {
        ("wrong.py", str(number), line.partition("  # ")[2])
        for number, line in enumerate((HERE / "wrong.py").read_text().splitlines(), 1)
        if "  # " in line
    }
    assert wanted and found == wanted, ran.stdout + ran.stderr


def drop_the_label(group, label, value):
    return ([value] * group.world_size,), {}


class Scaler(Worker):
    calls = 0

    @register(Dispatch.ONE_TO_ALL)
    def scale(self, value: float, *, factor: float = 2) -> float:
        """Multiply by the factor."""
        self.calls += 1
        return value * factor

    @register({"dispatch_fn": drop_the_label, "collect_fn": lambda group, results: sum(results)})
    def total(self, value):
        return value


@pytest.fixture
def group():
    with WorkerGroup(Scaler, 2, backend="local") as group:
        yield group


def test_a_typed_group_is_the_group(group):
    assert typed(group).scale(3) == [6, 6]


def test_help_shows_the_workers_signature_and_docstring(group):
    signature = "(value: float, *, factor: float = 2) -> float"
    assert str(inspect.signature(group.scale)) == signature
    text = pydoc.plain(pydoc.render_doc(group.scale))
    assert f"scale{signature}" in text and "Multiply by the factor." in text
    assert {"scale", "total"} <= set(dir(group))


@pytest.mark.parametrize("args, kwargs", [((), {}), ((1, 2), {}), ((1,), {"factr": 2})])
def test_a_wrong_argument_is_refused_on_the_driver(group, args, kwargs):
    with pytest.raises(WorkerError, match="scale was not sent: TypeError"):
        group.scale.submit(*args, **kwargs)
    assert [worker.calls for worker in group.workers] == [0, 0]


def test_a_custom_pair_takes_the_arguments_of_its_dispatch_fn(group):
    assert group.total("a label", 3) == 6
