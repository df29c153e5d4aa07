"""Runs that generate ahead, or filter their groups."""

import json
import shutil

import pytest
import torch

from controller import Weights, WorkerDiedError
from dataproto import DataProto
from tests.trainers.runs import SMALL, log_of, train, without_times
from tests.trainers.test_train import FIXTURES
from trainers.ppo import Trainer
from workers import Generator

GROUPS = {"algorithm": "grpo", "group_size": 4, **SMALL}


def column(out, key):
    return [row.get(key) for row in log_of(out)]


def task(folder, reward, prompts=("1", "22", "333", "4444", "55555")):
    (folder / "p.txt").write_text("\n".join(prompts))
    (folder / "r.py").write_text(f"def f(prompt, response, row): return {reward}")
    return "--prompts", folder / "p.txt", "--reward", folder / "r.py:f"


def test_a_synchronous_run_logs_the_rewards_of_the_first_release(tmp_path):
    shutil.unpack_archive(FIXTURES / "run-version-1.tar.xz", tmp_path, filter="data")
    settings = json.loads((tmp_path / "run/run.json").read_text())["config"]
    assert train(tmp_path / "now", **{k: v for k, v in settings.items() if v is not None}) == 0
    for key in ("reward/mean", "actor/grad_norm"):
        assert column(tmp_path / "now", key) == pytest.approx(column(tmp_path / "run", key), 1e-4)


def test_a_version_1_run_goes_on_with_the_next_prompts(tmp_path):
    shutil.unpack_archive(FIXTURES / "run-version-1.tar.xz", tmp_path, filter="data")
    assert train(tmp_path / "run", "--resume", steps=3) == 0
    assert train(tmp_path / "now", steps=3, algorithm="grpo", batch_size=16) == 0
    old, new = ((tmp_path / name / "samples.jsonl").read_text() for name in ("run", "now"))
    assert old.splitlines()[-4:] == new.splitlines()[-4:]


@pytest.mark.parametrize(("version", "units"), [(2, "units"), (3, "stream/stream-units-0")])
def test_a_saved_run_resumes_with_the_rollouts_that_it_holds(tmp_path, version, units):
    shutil.unpack_archive(FIXTURES / f"run-version-{version}.tar.xz", tmp_path, filter="data")
    held = DataProto.load_from_disk(tmp_path / f"run/checkpoints/step-000002/{units}/2.safetensors")
    assert train(tmp_path / "run", "--resume", steps=4) == 0
    assert column(tmp_path / "run", "tokens/total") == [112, 224, 336, 448]
    assert column(tmp_path / "run", "staleness/max") == [0, 1, 1, 1]
    assert log_of(tmp_path / "run")[2]["reward/mean"] == pytest.approx(held.batch["scores"].mean())


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_batch_is_sampled_with_the_weights_of_as_many_steps_ago(tmp_path, monkeypatch, ahead):
    step, weights, ages = Trainer.step, [], []

    def find_the_sampler(trainer, batch):
        [actor], data = trainer.groups["actor"].workers, batch.get()
        weights.append({name: each.clone() for name, each in actor.share_weights().items()})
        for age, candidate in enumerate(reversed(weights)):
            (judge := Generator(actor.spec)).model.load_state_dict(candidate)
            if torch.allclose(
                judge.generate(data).batch["old_log_probs"], data.batch["old_log_probs"], atol=1e-5
            ):
                ages.append(age)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", find_the_sampler)
    assert train(tmp_path / "run", steps=4, ahead=ahead, batch_size=16, validate_every=0) == 0
    assert ages == column(tmp_path / "run", "staleness/max") == [min(n, ahead) for n in range(4)]


@pytest.mark.parametrize(
    "settings", [{"ahead": 2, **SMALL}, {"ahead": 1, "filter_groups": True, **GROUPS}]
)
def test_a_resume_and_a_restart_change_nothing(tmp_path, monkeypatch, settings):
    options = task(tmp_path, "response < '3'")
    assert train(tmp_path / "whole", *options, steps=6, **settings) == 0
    assert train(tmp_path / "run", *options, steps=1, **settings) == 0
    step, calls = Trainer.step, []

    def die_in_the_second(trainer, batch):
        calls.append(batch)
        if len(calls) == 2:
            raise WorkerDiedError("Rank 0 died.")
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", die_in_the_second)
    assert train(tmp_path / "run", "--resume", steps=6) == 0
    assert without_times(tmp_path / "run") == without_times(tmp_path / "whole")


def test_groups_of_equal_rewards_are_replaced_and_still_measured(tmp_path):
    # Two prompts in five score 0 whatever the response. The others' rewards all but never tie.
    options = task(tmp_path, "0 if len(prompt) < 3 else 1 + int(response)")
    assert train(tmp_path / "run", *options, steps=3, filter_groups=True, **GROUPS) == 0
    log = log_of(tmp_path / "run")
    assert sum(row["stream/rejected"] for row in log) in (6, 7, 8)  # in four passes
    for row in log:
        assert row["advantages/nonzero"] == 1
        assert (row["reward/min"] == 0) == (row["stream/rejected"] > 0)
    # Before the first update the actor rescores as it sampled, whatever the prompts' lengths.
    assert train(tmp_path / "one", *options, steps=1, epochs=1, filter_groups=True, **GROUPS) == 0
    assert log_of(tmp_path / "one")[0]["actor/loss"] == pytest.approx(-0.05 * 2.3, abs=1e-3)


def test_with_a_larger_bound_each_prompt_is_a_unit(tmp_path):
    assert (
        train(tmp_path / "run", steps=2, ahead=1, max_staleness=3, batch_size=4, validate_every=0)
        == 0
    )
    units = (tmp_path / "run/checkpoints/step-000002/stream").glob("*/*")
    assert [len(DataProto.load_from_disk(path)) for path in units] == [1] * 4


def test_a_filter_that_keeps_nothing_ends_the_run(tmp_path, capsys):
    settings = {"algorithm": "grpo", "batch_size": 2, "group_size": 2, "filter_groups": True}
    assert train(tmp_path / "run", *task(tmp_path, "1"), **settings) == 1
    assert "filter_groups has rejected 20 groups in a row" in capsys.readouterr().err


PAIRS = {"algorithm": "grpo", "batch_size": 2, "group_size": 2, "filter_groups": True}


def test_a_judge_that_always_fails_is_named_and_not_the_task(tmp_path, capsys):
    assert train(tmp_path / "run", *task(tmp_path, "1 / 0"), reward_fallback=0, **PAIRS) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert "40 of their 40 responses were not scored" in said and "ZeroDivisionError" in said


def test_a_failure_among_equal_rewards_is_no_signal(tmp_path, capsys):
    options = task(tmp_path, "1 / next(calls)\ncalls = iter([1, 1, 1, 0] * 20)")
    assert train(tmp_path / "run", *options, reward_fallback=0, workers=1, steps=1, **PAIRS) == 1
    assert "either learned or too hard" in capsys.readouterr().err


def test_the_filter_can_compare_an_extra(tmp_path, capsys):
    # The score has a small penalty that all but never ties. Only one prompt is ever answered.
    acc = "prompt == '22' and next(calls)"
    reward = f"{{'score': -int(response) / 1e4, 'acc': {acc}}}\ncalls = iter([0, 1] * 20)"
    options, settings = task(tmp_path, reward, ("1", "22", "333")), {"workers": 1, **PAIRS}
    assert train(tmp_path / "run", *options, steps=3, filter_key="acc", **settings) == 0
    samples = map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines())
    assert [sample["prompt"] for sample in samples] == ["22"] * 6
    assert train(tmp_path / "typo", *options, filter_key="ac", **settings) == 1
    assert "with no finite number 'ac'" in capsys.readouterr().err


def test_no_checkpoint_is_written_while_a_rollout_has_failed(tmp_path, capsys):
    options = task(tmp_path, "1 / next(calls)\ncalls = iter([1, 1, 1, 0, 1, 1, 1, 1])")
    settings = {"ahead": 2, "batch_size": 1, "workers": 1, "checkpoint_every": 1}
    assert train(tmp_path / "run", *options, **settings) == 1
    assert "raised ZeroDivisionError" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000001"]


def test_weights_that_the_generator_fails_to_load_stop_the_run(tmp_path, monkeypatch, capsys):
    def refuse(weights, state_dict):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(Weights, "load_into", refuse)
    assert train(tmp_path / "run", steps=1, ahead=1, **SMALL) == 1
    assert "load_weights failed" in capsys.readouterr().err
    assert not (tmp_path / "run/checkpoints").exists()
