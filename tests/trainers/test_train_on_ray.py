"""The command as a user runs it, with a Ray of its own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.trainers.runs import COMMAND, gain, log_of, train, without_times, write_config

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("no_shared_ray")]


def start(out, *options, prefix=(), **popen):
    # A file of the user's that has the name of one of the packages must not get in the way.
    (out.parent / "workers.py").write_text("raise ImportError")
    command = [*prefix, COMMAND[0], "-P", *COMMAND[1:], "train", "--out", out, *options]
    return subprocess.Popen(
        command, cwd=out.parent, start_new_session=True, preexec_fn=heed_ctrl_c, **popen
    )


def heed_ctrl_c():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def await_step(process, out, step):
    path = out / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None
        time.sleep(0.02)
    return psutil.Process(process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def traced_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("traced") / "run"
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", out.parent / "trace"]
    assert start(out, "--steps", "25", prefix=strace if shutil.which("strace") else ()).wait() == 0
    return out


@pytest.mark.cold
def test_the_reward_rises_on_two_actor_ranks(traced_run):
    assert gain(traced_run) > 0.4
    assert "rank_time/actor_update/1" in log_of(traced_run)[0]


@pytest.mark.cold
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_but_loopback_is_bound_or_contacted(traced_run):
    trace = (traced_run.parent / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.cold
def test_a_killed_worker_changes_nothing_and_ctrl_c_leaves_no_process(tmp_path, traced_run):
    out = tmp_path / "run"
    process = start(out, "--steps", "100000", stderr=subprocess.PIPE, text=True)
    children = await_step(process, out, 11)
    next(c for c in children if "ray::Actor" in " ".join(c.cmdline())).kill()
    children += await_step(process, out, 20)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130
    assert "Restarting from the last checkpoint" in errors
    alive = psutil.wait_procs(children, timeout=15)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert without_times(out)[:20] == without_times(traced_run)[:20]


FAULTY = """
import time
def f(prompt, response, row):
    if prompt == "hang":
        time.sleep(1000)
    return int(response) / 1000
"""


def test_generating_ahead_with_a_reward_that_hangs_is_as_on_the_local_backend(tmp_path):
    """Neither the worker that gets a piece nor its replacement changes a number."""
    (tmp_path / "p.txt").write_text("\n".join(["hang", *map(str, range(15))]))
    (tmp_path / "hangs.py").write_text(FAULTY)
    (tmp_path / "raises.py").write_text(FAULTY.replace("time.sleep(1000)", "raise OSError"))
    settings = {"ahead": 1, "batch_size": 4, "algorithm": "grpo", "group_size": 2}
    settings |= {"steps": 7, "prompts": str(tmp_path / "p.txt"), "reward_fallback": -1}
    config = write_config(tmp_path / "c.toml", reward_timeout=3, **settings)
    assert start(tmp_path / "ray", "--config", config, "--reward", "hangs.py:f").wait() == 0
    assert train(tmp_path / "local", "--reward", tmp_path / "raises.py:f", **settings) == 0
    on_ray, local = log_of(tmp_path / "ray"), log_of(tmp_path / "local")
    assert sum(row.get("queue/fallbacks", 0) for row in on_ray) == 2
    for key in ("reward/mean", "response/entropy", "staleness/max"):
        assert [row[key] for row in on_ray] == pytest.approx([row[key] for row in local], 1e-3)


def can_make_namespaces():
    tools = shutil.which("ip") and shutil.which("unshare") and shutil.which("nsenter")
    return tools and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
def test_training_across_two_hosts(tmp_path):
    (tmp_path / "where.py").write_text(
        "import ray\n"
        "def host(prompt, response, row):\n"
        "    return int(ray.util.get_node_ip_address()[-1])\n"
    )
    config = write_config(tmp_path / "c.toml", steps=3, algorithm="grpo", batch_size=32)
    options = [
        "--out",
        tmp_path / "run",
        "--config",
        config,
        "--reward",
        tmp_path / "where.py:host",
    ]
    script = Path(__file__).with_name("two_hosts.sh")
    # As the first process of a PID namespace, the script takes every Ray process with it.
    alone = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [*alone, "bash", script, *COMMAND, "train", *options]
    subprocess.run(command, check=True, env={**os.environ, "PATH": path, "HOME": str(tmp_path)})
    assert [(row["reward/min"], row["reward/max"]) for row in log_of(tmp_path / "run")] == [
        (1, 2)
    ] * 3
