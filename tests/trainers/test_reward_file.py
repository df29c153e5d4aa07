import asyncio
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from tests.trainers.runs import log_of, train, without_times
from trainers.reward_file import RewardFile

POOL = """
import asyncio, multiprocessing
from concurrent.futures import ProcessPoolExecutor

def length(text):
    return len(text)

async def f(prompt, response, row):
    with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
        score = await asyncio.wrap_future(pool.submit(length, prompt))
    return {{"score": score, "hit_max_length": row["long"], "verdict": "saw " + prompt}}
"""


@pytest.mark.parametrize(("method", "file"), [("fork", "math.py"), ("spawn", "math.py")])
def test_an_async_reward_with_a_process_pool_and_extras(tmp_path, method, file):
    rows = [{"prompt": "a", "long": False}, {"prompt": "abc", "long": True}]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    (tmp_path / file).write_text(POOL.format(method=method))
    options = "--prompts", tmp_path / "p.json", "--reward", f"{tmp_path / file}:f"
    assert train(tmp_path / "run", *options, steps=1, batch_size=2) == 0
    [logged] = log_of(tmp_path / "run")
    assert (logged["reward/mean"], logged["reward/hit_max_length"]) == (2, 0.5)
    samples = map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines())
    assert {s["prompt"]: s["reward/verdict"] for s in samples} == {"a": "saw a", "abc": "saw abc"}


def test_a_spawned_pool_works_on_a_node_that_lacks_the_file(tmp_path):
    (file := tmp_path / "judge.v2.py").write_text(POOL.format(method="spawn"))
    sent = pickle.dumps(RewardFile(f"{file}:f"))
    file.unlink()
    assert asyncio.run(pickle.loads(sent)("four", "", {"long": False}))["score"] == 4


TRL = """
def f(prompts, completions, completion_ids, answer, **kwargs):
    assert len(completions) == 4 and len(set(prompts)) == 1
    assert ["".join(map(str, ids)) for ids in completion_ids] == completions
    return answer
"""


def test_a_trl_reward_gets_whole_groups_and_their_tokens(tmp_path):
    (tmp_path / "r.py").write_text(TRL)
    (tmp_path / "p.json").write_text(json.dumps([{"prompt": str(n), "answer": n} for n in (1, 4)]))
    options = "--prompts", tmp_path / "p.json", "--reward", tmp_path / "r.py:f"
    settings = {"algorithm": "grpo", "batch_size": 8, "group_size": 4}
    assert train(tmp_path / "run", *options, steps=1, **settings) == 0
    assert log_of(tmp_path / "run")[0]["reward/mean"] == 2.5


def test_a_verl_reward_scores_a_published_file_and_verls_layout_alike(tmp_path, tiny_gpt2):
    (tmp_path / "r.py").write_text(
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return solution_str.count(ground_truth)\n"
    )
    pairs = {"a": "good", "a day": "bad"}
    published = [{"question": question, "answer": answer} for question, answer in pairs.items()]
    (tmp_path / "p.json").write_text(json.dumps(published))
    verls = [
        {"prompt": [{"role": "user", "content": q}], "reward_model": {"ground_truth": answer}}
        for q, answer in pairs.items()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verls), tmp_path / "p.parquet")
    common = "--model", tiny_gpt2, "--reward", tmp_path / "r.py:f", "--algorithm=grpo", "--steps=1"
    as_published = "--prompts", tmp_path / "p.json", "--prompt-key", "question", "--chat"
    assert train(tmp_path / "a", *common, *as_published) == 0
    assert train(tmp_path / "b", *common, "--prompts", tmp_path / "p.parquet") == 0
    assert log_of(tmp_path / "a")[0]["reward/mean"] > 0
    assert without_times(tmp_path / "a") == without_times(tmp_path / "b")
