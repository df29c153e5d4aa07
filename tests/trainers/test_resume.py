"""A resume is whole or refused, and the loggers go on where they stopped."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from controller import WorkerDiedError
from tests.trainers.runs import log_of, train, without_times
from tests.trainers.test_train import FIXTURES
from trainers.ppo import Trainer

TINY = {"batch_size": 16, "algorithm": "grpo", "validate_every": 2, "checkpoint_every": 2}
TINY |= {"workers": 1}


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    out = tmp_path_factory.mktemp("three") / "run"
    assert train(out, steps=3, **TINY) == 0
    return out


@pytest.fixture
def out(three_steps, tmp_path):
    return Path(shutil.copytree(three_steps, tmp_path / "run"))


def validated(out):
    return [row["step"] for row in log_of(out) if "val/reward/mean" in row]


def test_the_last_step_is_validated_and_a_longer_run_is_as_an_unbroken_one(out, tmp_path, capsys):
    before = without_times(out)
    assert validated(out) == [2, 3]
    assert train(out, "--resume") == 0
    assert without_times(out) == before
    assert train(out, "--resume", steps=5) == train(tmp_path / "whole", steps=5, **TINY) == 0
    assert validated(out) == [2, 4, 5]
    assert without_times(out) == without_times(tmp_path / "whole")
    assert (out / "samples.jsonl").read_text() == (tmp_path / "whole/samples.jsonl").read_text()
    said = capsys.readouterr().err
    assert "run again" not in said and "lost" not in said


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("actor/model.safetensors", zero_half),
        ("actor/training.pt", Path.unlink),
        ("state.json", zero_half),
        ("state.json", lambda p: p.write_text(p.read_text().replace('"since": 0', '"since": 1'))),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_way_back(out, three_steps, capsys, file, damage):
    last = out / "checkpoints/step-000003"
    damage(last / file)
    assert train(out, "--resume") == 1
    said = capsys.readouterr().err
    assert str(last / file) in said and f"remove {last} to resume from step 2" in said
    assert log_of(out) == log_of(three_steps)
    shutil.rmtree(last)
    assert train(out, "--resume") == 0
    assert without_times(out) == without_times(three_steps)


def test_a_damaged_earlier_checkpoint_is_not_offered(out, capsys):
    for weights in out.rglob("model.safetensors"):
        zero_half(weights)
    assert train(out, "--resume") == 1
    assert "no earlier checkpoint is whole" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
def test_lines_lost_from_a_log_are_remarked_on(out, capsys, name):
    (out / name).write_text((out / name).read_text().partition("\n")[2])
    assert train(out, "--resume") == 0
    assert f"{name} has lost lines up to step 2" in capsys.readouterr().err


def test_a_changed_chat_template_is_remarked_on(tmp_path, tiny_gpt2, capsys):
    model = Path(shutil.copytree(tiny_gpt2, tmp_path / "model"))
    (tmp_path / "p.txt").write_text("a day")
    (tmp_path / "r.py").write_text("def f(prompt, response, row): return 0")
    options = "--model", model, "--prompts", tmp_path / "p.txt", "--reward", tmp_path / "r.py:f"
    assert train(tmp_path / "run", *options, "--chat", steps=1, algorithm="grpo") == 0
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert train(tmp_path / "run", "--resume") == 0
    assert "now shown other tokens" in capsys.readouterr().err


def test_a_version_1_run_keeps_the_defaults_of_newer_settings(tmp_path, capsys):
    shutil.unpack_archive(FIXTURES / "run-version-1.tar.xz", tmp_path, filter="data")
    assert train(tmp_path / "run", "--resume", temperature=0.5) == 1
    assert "temperature = 0.5: the run has 1.0" in capsys.readouterr().err


def test_a_driver_killed_while_it_first_writes_its_settings_starts_again(tmp_path):
    script = """
import os, sys
from trainers import cli
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
cli.main(["train", "--backend", "local", "--out", sys.argv[1]])
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "run"]).returncode == -9
    assert [path.suffix for path in (tmp_path / "run").iterdir()] == [".partial"]
    assert train(tmp_path / "run", steps=1, **TINY) == 0
    assert not list((tmp_path / "run").rglob("*.partial"))


def wandb_steps(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # After a 7-byte header come 32 kB blocks of pieces, each behind a checksum, length and type.
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        record += data[at + 7 : end]
        if data[at + 6] in (1, 4):  # a whole record, or its last piece
            items, record = Record.FromString(record).history.item, b""
            row = {item.key or item.nested_key[0]: item.value_json for item in items}
            if "reward/mean" in row:  # A step's histograms are in a row of their own.
                yield json.loads(row["step"])
        at = end if -end % 32768 >= 7 else end + -end % 32768


def test_dashboards_get_each_step_once_over_a_restart_and_a_resume(tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}
    quiet |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    for name, value in (
        quiet | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], tmp_path)
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    step, calls = Trainer.step, []

    def die_in_the_fourth(trainer, prompts):
        calls.append(prompts)
        if len(calls) == 4:
            raise WorkerDiedError("Rank 0 died.")
        return step(trainer, prompts)

    monkeypatch.setattr(Trainer, "step", die_in_the_fourth)
    out = tmp_path / "run"
    try:
        assert train(out, steps=5, tensorboard=True, wandb_project="test", **TINY) == 0
        assert train(out, "--resume", steps=6) == 0
    finally:
        wandb.teardown()
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("reward/mean")] == [1, 2, 3, 4, 5, 6]
    files = {file.resolve() for file in out.rglob("*.wandb")}
    assert len({file.name for file in files}) == 1  # The name holds the run's id.
    assert sorted(step for file in files for step in wandb_steps(file)) == [1, 2, 3, 4, 5, 6]
