"""Rewards that fail, and rewards by source."""

import asyncio
import json

import pytest
import torch

from controller import WorkerGroup
from dataproto import DataProto
from tests.trainers.runs import log_of, train
from trainers.config import Config
from trainers.scoring import Scoring

FAILS = """
tries = []
{prefix}def f(prompt, response, row):
    tries.append(prompt)
    if prompt == "never" or (prompt == "second" and tries.count(prompt) == 1):
        raise OSError("no sandbox")
    return {{"score": 1, "checked": 1}}
"""


def run(folder, reward, rows, *options, **settings):
    (folder / "r.py").write_text(reward)
    (folder / "p.json").write_text(json.dumps(rows))
    files = "--prompts", folder / "p.json", "--reward", folder / "r.py:f"
    settings = {"steps": 1, "batch_size": len(rows), "workers": 1} | settings
    return train(folder / "run", *files, *options, **settings)


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_failing_row_is_retried_alone_and_then_gets_the_fallback(tmp_path, capsys, prefix):
    rows = ["a", "never", "second", "b"]
    assert (
        run(tmp_path, FAILS.format(prefix=prefix), rows, reward_retries=2, reward_fallback=-1) == 0
    )
    [logged] = log_of(tmp_path / "run")
    assert (logged["queue/retries"], logged["queue/fallbacks"]) == (3, 1)
    assert logged["advantages/nonzero"] == 0  # The three that were scored are alike.
    assert (logged["reward/mean"], logged["reward/min"], logged["reward/checked"]) == (0.5, -1, 1)
    samples = map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines())
    [failed] = [sample for sample in samples if "reward/failure" in sample]
    assert failed["prompt"] == "never" and "OSError: no sandbox" in failed["reward/failure"]
    assert f"queue/fallbacks. {failed['reward/failure']}" in capsys.readouterr().err


@pytest.mark.ray
def test_without_a_fallback_the_row_stops_the_run_and_is_named(tmp_path, capsys):
    assert run(tmp_path, FAILS.format(prefix=""), ["a", "never"], reward_retries=1) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert "for the prompt 'never'" in said and "set reward_fallback" in said
    assert train(tmp_path / "run", "--resume", reward_fallback=0) == 0
    assert log_of(tmp_path / "run")[0]["reward/mean"] == 0.5


@pytest.mark.ray
def test_on_ray_an_async_reward_awaits_the_rows_of_several_units_at_once():
    meeting = asyncio.Barrier(4)

    async def reward(prompt, response, row):
        await asyncio.wait_for(meeting.wait(), 30)
        return 1

    rows = {"prompt": ["p"] * 2, "response": ["r"] * 2, "row": [{}] * 2, "seed": [0, 1]}
    tokens = torch.ones(2, 1, dtype=torch.long)
    unit = DataProto({"responses": tokens, "response_mask": tokens > 0}, rows)
    scorings = [
        Scoring(Config(workers=1, **settings), reward, None)
        for settings in ({"ahead": 1}, {"filter_groups": True})
    ]
    [role] = {scoring.role for scoring in scorings}
    with WorkerGroup(role, 1, args=(reward,)) as group:
        for scoring in scorings:
            futures = [scoring.submit(group, unit, 2) for _ in range(2)]
            assert [future.get().batch["scores"].tolist() for future in futures] == [[1, 1]] * 2


def test_the_reward_is_logged_by_source_in_training_and_validation(tmp_path):
    sources = ["max-flow", "max-flow", "max-flow", 7, None]
    rows = [{"prompt": str(n), "data_source": source} for n, source in enumerate(sources)]
    reward, options = (
        "def f(p, r, row): return int(p)",
        ("--validation-prompts", tmp_path / "p.json"),
    )
    assert run(tmp_path, reward, rows, *options, workers=2) == 0
    wanted = {"reward/mean": 2, "reward/mean/by/max-flow": 1, "reward/mean/by/7": 3}
    found = {k: v for k, v in log_of(tmp_path / "run")[0].items() if "reward/mean" in k}
    assert found == pytest.approx(wanted | {f"val/{key}": value for key, value in wanted.items()})


def test_what_lies_beside_a_nested_prompt_gets_a_notice(tmp_path, capsys):
    rows = [{"request": {"input": "1", "tools": [{"name": "add"}]}}]
    assert run(tmp_path, "def f(p, r, row): return 1", rows, "--prompt-key", "request.input") == 0
    assert "not shown the column 'request.tools'" in capsys.readouterr().err


def test_too_many_sources_get_a_notice_and_still_train(tmp_path, capsys):
    rows = [{"prompt": "1", "data_source": n} for n in range(1001)]
    assert run(tmp_path, "def f(p, r, row): return 1", rows, batch_size=4) == 0
    assert "over 1000 data sources" in capsys.readouterr().err
    assert not [key for key in log_of(tmp_path / "run")[0] if "/by/" in key]


DRAWS = """
import random
def f(prompt, response, row):
    with open(row["log"], "a") as file:
        print(random.random(), file=file)
    raise OSError("no sandbox")
"""


def test_a_retry_draws_anew_and_the_run_still_repeats(tmp_path):
    drawn = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        rows = [{"prompt": "a", "log": str(folder / "log")}]
        assert run(folder, DRAWS, rows, reward_retries=2, reward_fallback=0) == 0
        drawn.append((folder / "log").read_text().split())
    assert len(set(drawn[0])) == 3 and drawn[0] == drawn[1]


def test_a_column_of_a_list_of_rows_is_not_said_to_be_hidden(tmp_path, capsys):
    rows = {"name": "sums", "examples": [{"input": "1+1", "target": "2"}]}
    reward = "def f(prompt, response, row): return row['target'] == '2'"
    assert run(tmp_path, reward, rows, "--prompt-key", "examples.input") == 0
    assert "not shown" not in capsys.readouterr().err
    assert log_of(tmp_path / "run")[0]["reward/mean"] == 1
