"""What the model is shown for a row, and what is said of it."""

import json

import pytest

from dataproto import DataProtoError
from tests.workers.models import save_model
from trainers.config import Config
from trainers.task import Task

USER = {"role": "user", "content": "a"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": " b"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def shown(tmp_path, row, parameters="prompt, response, row", **settings):
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    (tmp_path / "r.py").write_text(f"def f({parameters}): return 0")
    said, files = [], {"prompts": str(tmp_path / "p.jsonl"), "reward": f"{tmp_path}/r.py:f"}
    [example] = Task(Config(**files, **settings), said.append).training
    return example.text, "\n".join(said)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "a"}, "user: a;assistant:"),
        ({"prompt": [USER, {"role": "assistant", "content": "b "}]}, "user: a;assistant: b "),
        ({"prompt": [USER], "tools": [{"name": "add"}]}, "[add]user: a;assistant:"),
        ({"prompt": [USER], "tools": '[{"name": "add"}]', "images": []}, "[add]user: a;assistant:"),
        ({"prompt": [{"role": "user", "content": PARTS}]}, "user: a b;assistant:"),
        (
            {"prompt": [USER, CALL, {"role": "tool", "content": "b"}]},
            "user: a;assistant: <add>;tool: b;assistant:",
        ),
    ],
)
def test_the_model_sees_what_the_row_says(tmp_path, llama, row, text):
    found, said = shown(tmp_path, row, model=llama, chat=True)
    assert found == text and "not shown" not in said and "chat template" not in said


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"prompt": "a"}, "unless --chat is given"),
        ({"prompt": "a z"}, "tokenizer changes or drops"),
        ({"prompt": "a", "tools": [{"name": "add"}]}, "not shown the tools"),
        ({"prompt": "a", "System": "Be brief"}, "not shown the column 'system'"),
        ({"prompt": str([USER])}, "looks like chat messages"),
        ({"prompt": [{"role": "system", "content": "b"}, USER]}, "drops a system message"),
        ({"prompt": [{"role": "human", "content": "a"}]}, "the role 'human'"),
        ({"prompt": [{"role": "user", "content": "<s> a"}]}, "holds a special token"),
        ({"prompt": [{"role": "user", "content": " "}]}, "message is empty"),
        ({"prompt": [USER, CALL]}, "not shown the tool calls"),
    ],
)
def test_what_looks_like_a_mistake_is_remarked_on(tmp_path, llama, row, remark):
    [line] = [each for each in shown(tmp_path, row, model=llama)[1].split("\n") if remark in each]
    assert line.endswith(f"(1 of 1 rows; the first is {tmp_path}/p.jsonl, line 1).")


@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        ("solution_str, ground_truth", "ground_truth is the column 'answer'"),
        ("data_source, solution_str", "data_source is None"),
        ("data_source, solution, truth", "(data_source, solution, truth) get the prompt"),
    ],
)
def test_how_a_row_reaches_a_verl_reward_is_said(tmp_path, parameters, said):
    assert said in shown(tmp_path, {"prompt": "a", "answer": 1}, parameters)[1]


def test_a_plain_row_gets_no_remark(tmp_path):
    assert shown(tmp_path, {"prompt": " Café?\n", "answer": 1}) == (" Café?\n", "")


def test_images_are_refused(tmp_path):
    with pytest.raises(DataProtoError, match="line 1: the row has 'images'"):
        shown(tmp_path, {"prompt": "<image> What is this?", "images": [{"path": "a.png"}]})
