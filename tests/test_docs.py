"""The examples of the README, the docs, the docstrings and `examples/`."""

import dataclasses
import doctest
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dataproto import container
from dataproto.metrics import accumulator, best, record
from tests.trainers.test_train_on_ray import can_make_namespaces
from trainers.cli import main
from trainers.config import Config
from trainers.help import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def marked(page):
    """A page needs Ray if one of its examples makes a group that is not local."""
    code = "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
    code = re.sub("#.*|return WorkerGroup", "", code)  # Such a function is only defined.
    is_local = code.count("WorkerGroup(") == len(re.findall('backend=(?:"local"|BACKEND)', code))
    return pytest.param(page, id=page.name, marks=() if is_local else pytest.mark.ray)


@pytest.mark.parametrize("page", [*map(marked, PAGES)])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, tiny_gpt2):
    """`dataproto train` runs on the local backend, for two steps, with a tiny model."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "toml":
            Path(code.split()[1]).write_text(code)  # The first line is "# NAME".
        elif language == "sh":
            for line in re.findall(r"^dataproto (.*)", code.replace("\\\n", ""), re.M):
                words = shlex.split(
                    line.replace("distilbert/distilgpt2", str(tiny_gpt2)), comments=True
                )
                short = ["--backend", "local", "--steps", "2"] if words[0] == "train" else []
                assert main(words + short) == 0, line
    for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()


def test_every_setting_is_documented():
    assert list(SETTINGS) == [field.name for field in dataclasses.fields(Config)]


@pytest.mark.parametrize("module", [accumulator, best, container, record])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.ray
def test_the_example_in_verls_spellings(capsys):
    runpy.run_path(str(ROOT / "examples/verl_style.py"))["group"].close()
    assert "[('a!', 21), ('b!', 25), ('c!', 29)]\n" in capsys.readouterr().out


@pytest.mark.skipif(not can_make_namespaces(), reason="torchrun listens on every interface")
def test_the_torchrun_example():
    script = ROOT / "examples/torchrun_metrics.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    alone = [
        "unshare",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && GLOO_SOCKET_IFNAME=lo "$@"',
        "sh",
    ]
    result = json.loads(
        subprocess.check_output([*alone, *torchrun, "--master-addr=127.0.0.1", script])
    )
    assert (result["loss"], result["tokens/total"], result["task_1/accuracy"]) == (0.2, 100, 0.5)
