"""The command on the local backend."""

import dataclasses
import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dataproto import DataProto
from tests.trainers.runs import SMALL, gain, log_of, train, without_times, write_config
from trainers import run_folder
from trainers.cli import main
from trainers.config import Config

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert train(out, "--steps", 8, **SMALL) == 0
    return out


@pytest.mark.parametrize(("algorithm", "seed"), [("ppo", 1), ("ppo", 2), ("grpo", 0)])
def test_the_reward_rises(tmp_path, algorithm, seed):
    assert train(tmp_path / "run", "--algorithm", algorithm, "--seed", seed, "--steps", 26) == 0
    assert gain(tmp_path / "run") > 0.4


def test_the_log_counts_tokens_and_every_held_out_row(unbroken):
    log = log_of(unbroken)
    assert [(row["step"], row["tokens/total"]) for row in log] == [
        (n, n * 16 * 7) for n in range(1, 9)
    ]
    assert {row["step"]: row["val/tokens"] for row in log if "val/tokens" in row} == {
        3: 700,
        6: 700,
        8: 700,
    }
    assert {"tokens/per_second", "time/generate", "lag/reward", "actor/kl"} <= log[0].keys()
    assert log[0]["response/length"] == log[0]["response/tokens/p99"] == 3


def test_the_best_and_the_last_checkpoints_are_kept(unbroken):
    best = max(
        (r for r in log_of(unbroken) if "val/tokens" in r), key=lambda r: r["val/reward/mean"]
    )
    kept = sorted(path.name for path in (unbroken / "checkpoints").iterdir())
    assert kept == [f"step-{best['step']:06d}", "step-000008"]


@pytest.mark.parametrize("log_every", [1, 5])
def test_a_finished_run_carries_on_as_an_unbroken_one(tmp_path, unbroken, log_every):
    if log_every > 1:
        assert train(unbroken := tmp_path / "a", "--steps", 8, log_every=log_every, **SMALL) == 0
    assert train(tmp_path / "b", "--steps", 4, log_every=log_every, **SMALL) == 0
    assert main(["train", "--out", str(tmp_path / "b"), "--resume", "--steps", "8"]) == 0
    assert without_times(tmp_path / "b") == without_times(unbroken)


def test_a_driver_killed_during_a_checkpoint_resumes_exactly(tmp_path, unbroken):
    script = """
import os, sys
from trainers import cli, run_folder
write = run_folder.write_files
def write_then_die(folder, files):
    write(folder, files)
    if "step-000004" in str(folder):
        os.kill(os.getpid(), 9)
run_folder.write_files = write_then_die
cli.main(sys.argv[1:])
"""
    config = write_config(tmp_path / "c.toml", steps=8, backend="local", **SMALL)
    options = ["train", "--out", str(tmp_path / "run"), "--config", config]
    assert subprocess.run([sys.executable, "-c", script, *options]).returncode == -9
    assert main([*options, "--resume"]) == 0
    assert without_times(tmp_path / "run") == without_times(unbroken)
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken, monkeypatch, capsys):
    def fill_up(path, content):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    assert train(tmp_path / "run", "--steps", 4, **SMALL) == 0
    with monkeypatch.context() as patch:
        write = run_folder._write_versioned
        patch.setattr(
            run_folder,
            "_write_versioned",
            lambda p, c: (fill_up if p.name == "state.json" else write)(p, c),
        )
        assert train(tmp_path / "run", "--resume", "--steps", 8) == 1
    assert "No space left on device. Earlier checkpoints are whole" in capsys.readouterr().err
    assert train(tmp_path / "run", "--resume") == 0
    assert without_times(tmp_path / "run") == without_times(unbroken)


def test_a_version_1_run_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "run-version-1.tar.xz", tmp_path, filter="data")
    assert train(tmp_path / "run", "--resume", "--steps", 3) == 0
    assert [row["tokens/total"] for row in log_of(tmp_path / "run")] == [112, 224, 336]


def test_resuming_a_finished_run_changes_no_log(tmp_path):
    out = tmp_path / "run"
    assert train(out, "--steps", 2, log_every=5, **SMALL) == 0
    before = without_times(out), (out / "samples.jsonl").read_text()
    assert train(out, "--resume") == 0
    assert (without_times(out), (out / "samples.jsonl").read_text()) == before


def test_a_damaged_or_missing_checkpoint_costs_no_log(tmp_path, unbroken, capsys):
    out = Path(shutil.copytree(unbroken, tmp_path / "run"))
    (out / "checkpoints/step-000008/critic/training.pt").write_text("cut")
    assert train(out, "--resume") == 1
    assert "checkpoint is damaged" in capsys.readouterr().err
    shutil.rmtree(out / "checkpoints")
    assert train(out, "--resume") == 1
    assert "checkpoints are gone" in capsys.readouterr().err
    assert log_of(out) == log_of(unbroken)


def test_a_model_may_move_but_not_change(tmp_path, tiny_gpt2, capsys):
    out, model = tmp_path / "run", Path(shutil.copytree(tiny_gpt2, tmp_path / "model"))
    assert train(out, "--model", model, "--steps", 2, lr=0.01, entropy_coef=0.1) == 0
    assert train(out, "--resume", "--model", out / "checkpoints/step-000002/actor") == 1
    assert "not the model that the run began with" in capsys.readouterr().err
    assert train(out, "--resume") == 0
    assert train(out, "--resume", "--steps", 3, "--model", model.rename(tmp_path / "moved")) == 0


def test_a_checkpoint_with_no_probe_knows_its_model_by_name(tmp_path, tiny_gpt2, capsys):
    out, other = tmp_path / "run", shutil.copytree(tiny_gpt2, tmp_path / "other")
    assert train(out, "--model", tiny_gpt2, "--steps", 1) == 0
    path = out / "checkpoints/step-000001/state.json"
    state = json.loads(path.read_text())
    del state["reference"], state["checksum"]
    path.write_text(json.dumps(state | {"version": 1}))
    assert train(out, "--resume", "--model", other) == 1
    assert "not the model that the run began with" in capsys.readouterr().err
    assert train(out, "--resume", "--steps", 2) == 0


def test_a_changed_reward_is_pointed_out(tmp_path, unbroken, capsys):
    out = Path(shutil.copytree(unbroken, tmp_path / "run"))
    (tmp_path / "r.py").write_text("def flat(prompt, response, row): return 1")
    assert train(out, "--resume", "--reward", tmp_path / "r.py:flat") == 0
    assert "The reward has changed" in capsys.readouterr().err


def test_a_reward_may_change_its_row(tmp_path):
    (tmp_path / "r.py").write_text("def f(p, r, row): return len(row.pop('answer', ''))")
    options = "--reward", tmp_path / "r.py:f", "--algorithm", "grpo", "--steps", 1
    assert train(tmp_path / "run", *options, **SMALL) == 0
    assert log_of(tmp_path / "run")[0]["reward/mean"] == 3


def test_early_stopping(tmp_path):
    (tmp_path / "r.py").write_text("def flat(prompt, response, row): return 1")
    settings = {"patience": 1, "validate_every": 2, "batch_size": 64}
    assert train(tmp_path / "run", "--reward", tmp_path / "r.py:flat", **settings) == 0
    last = log_of(tmp_path / "run")[-1]
    assert (last["step"], last["val/best_step"]) == (6, 2)


def test_a_hugging_face_model_learns_from_two_chat_prompts_and_is_saved(tmp_path, tiny_gpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = [{"prompt": [{"role": "user", "content": c}], "want": "good"} for c in ("a", "a day")]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    (tmp_path / "r.py").write_text(
        "def f(prompt, response, row):\n"
        "    assert prompt in ('user: a bot:', 'user: a day bot:')\n"
        "    return response.count(row['want']) / 4\n"
    )
    options = [
        "--model",
        tiny_gpt2,
        "--prompts",
        tmp_path / "p.json",
        "--reward",
        tmp_path / "r.py:f",
    ]
    settings = {"lr": 0.01, "response_tokens": 4}
    assert train(tmp_path / "a", *options, **settings) == 0
    assert gain(tmp_path / "a") > 0.4
    assert train(tmp_path / "b", *options, "--steps", 4, **settings) == 0
    assert train(tmp_path / "b", "--resume", "--steps", 6) == 0
    assert without_times(tmp_path / "b") == without_times(tmp_path / "a")[:6]
    saved = tmp_path / "a/checkpoints/step-000030/actor"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(saved),
        AutoTokenizer.from_pretrained(saved),
    )
    logits = model(torch.tensor([tokenizer.encode("user: a bot:")])).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == "good"


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["--prompts", "none.csv", "--reward", "r.py:f"], {}, "none.csv: No such file"),
        (["--prompts", "p.txt"], {}, "--reward"),
        (["--reward", "r.py"], {}, "file.py:function"),
        (["--reward", "r.py:g"], {}, "no function 'g'"),
        (["--reward", "r.py:f"], {}, "raised KeyError: 'label' (/"),
        (["--reward", "r.py:f"], {}, "r.py:1), for the prompt"),
        ([], {"response_tokens": 600}, "leaves no room"),
        ([], {"lr": 1e30, "critic_lr": 1e30}, "Training diverged"),
        (["--prompts", "empty.json", "--reward", "r.py:f"], {}, "has no tokens"),
        (["--prompts", "image.json", "--reward", "r.py:f"], {}, "which is not text"),
        (
            ["--prompts", "p.txt", "--reward", "r.py:two"],
            {},
            "It must take (prompt, response, row)",
        ),
        (["--prompts", "p.txt", "--reward", "r.py:verls"], {}, "line 1: The reward function takes"),
        (["--prompt-key", "question"], {}, "Give that with --prompts"),
        (["--batch-size", 10**30], {}, "batch_size must be at most"),
        (["--clip", "1e300"], {}, "clip must be at most"),
        (["--temperature", "nan"], {}, "temperature must be more than 0"),
        (["--temperature", "1e-300"], {}, "Training diverged"),
        ([], {"lr": 10**400}, "lr must be at most"),
        ([], {"prompt_key": [1]}, "prompt_key must be of type str"),
        ([], {"reward": "a\0.py:f"}, "zero byte"),
        (["--reward", "~nobody-at-all/r.py:f"], {}, "No such file"),
        (["--workers", "0"], {}, "workers must be more than 0"),
        (["--ahead", "-1"], {}, "ahead must be 0 or more"),
        (["--ahead", "2"], {"max_staleness": 1}, "max_staleness must be at least ahead"),
        ([], {"max_staleness": 1}, "With ahead = 0 nothing is stale"),
        (["--filter-groups"], {}, "Set algorithm = grpo"),
        (["--reward-fallback", "nan"], {}, "reward_fallback must be a score"),
        (["--resume"], {}, "holds no run"),
        ([], {"batchsize": 4}, "Did you mean 'batch_size'?"),
        ([], {"lr": "fast"}, "lr must be of type float"),
        (["--prompts", "p.txt", "--reward", "r.py:f"], {"max_prompt_tokens": 3}, "p.txt, line 2)"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, capsys, options, settings, message):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(
        "def f(prompt, response, row): return row['label']\n"
        "def two(prompt, response): return 0\n"
        "def verls(solution_str, ground_truth): return 0\n"
    )
    Path("p.txt").write_text("abc\nabcd\n")
    for name, content in {"empty": "", "image": [{"type": "image"}]}.items():
        Path(f"{name}.json").write_text(json.dumps([{"role": "user", "content": content}]))
    assert train(tmp_path / "run", *options, **settings) == 1
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1] and "Traceback" not in error
    assert run_folder.RunFolder(tmp_path / "run").is_new()  # so the mended command can use it


def test_a_run_is_never_overwritten_or_resumed_as_another(unbroken, capsys):
    before = log_of(unbroken)
    assert train(unbroken) == train(unbroken, "--resume", "--seed", 5) == 1
    assert "--resume" in (error := capsys.readouterr().err) and "seed = 5" in error
    assert log_of(unbroken) == before


def test_prompts_and_inspect_print_what_is_there(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("Prompt;n\nhi;1\n")
    DataProto({"x": torch.tensor([[1, 2]])}, metrics={"loss": [1, 2]}).save_to_disk(tmp_path / "b")
    assert main(["prompts", str(tmp_path / "p.csv")]) == main(["inspect", str(tmp_path / "b")]) == 0
    first, *rest = capsys.readouterr().out.splitlines()
    assert json.loads(first) == {"prompt": "hi", "n": "1"}
    assert {"  loss: 1.5", "  x: [1, 2]"} <= set(rest)


def test_any_setting_is_an_option_that_wins_over_the_file(tmp_path, capsys):
    options = "--steps", 1, "--batch-size", 4, "--no-skip-overlong", "--temperature", 0.5
    assert train(tmp_path / "run", *options, batch_size=8, skip_overlong=True) == 0
    saved = run_folder.RunFolder(tmp_path / "run").settings()
    assert (saved["batch_size"], saved["skip_overlong"], saved["temperature"]) == (4, False, 0.5)
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    assert all(f"--{f.name.replace('_', '-')}" in shown for f in dataclasses.fields(Config))


@pytest.mark.parametrize(("score", "times"), [("0.1 * len(p) % 0.1", 1), ("int(r)", 0)])
def test_steps_with_no_advantage_are_pointed_out_once(tmp_path, capsys, score, times):
    (tmp_path / "r.py").write_text(f"def f(p, r, row): return {score}")
    options = "--reward", tmp_path / "r.py:f", "--algorithm", "grpo", "--steps", 4
    assert train(tmp_path / "run", *options, batch_size=8, validate_every=0) == 0
    assert capsys.readouterr().err.count("Every advantage has been zero for 3 steps") == times


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "p.parquet").touch()
    monkeypatch.delitem(sys.modules, "trainers.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert main(["prompts", str(tmp_path / "p.parquet")]) == 1
    assert "pip install '.[parquet]'" in capsys.readouterr().err
