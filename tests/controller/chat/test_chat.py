import asyncio
import json

import numpy as np
import pytest
import torch

from controller.chat import PADDING, Chat
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.chat.models import (
    TOOLS,
    Engine,
    call_text,
    check_the_law,
    new_tokenizer,
    result,
    user,
)

HI = [user("hi")]


def start(*script, kind="chatml", seed=0, **options):
    engine = Engine(*script, kind=kind)
    return Chat(engine.tokenizer, engine, seed=seed, **options), engine


def counts(chat):
    return {k.removeprefix("chat/"): v for k, v in reduce_metrics(chat.rows().metrics).items()}


def arguments_of(message):
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]


# Prompts


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_turn_is_closed_once_and_keeps_its_newline(limit):
    chat, engine = start(kind="plain")
    reply = await chat.reply(HI, max_tokens=limit)
    await chat.reply([*HI, reply, user([{"type": "text", "text": "on"}]), user(None)])
    turns = ["user\nhi", "assistant\nthe cat", "user\non", "user\n"]
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert engine.log[1].prompt == engine.encode(text)
    assert counts(chat) == {
        "replies": 2,
        "rows": 1,
        "cut_replies": bool(limit),
        "bad_tool_calls": 0,
    }


@pytest.mark.parametrize("splice, rows", [(True, 1), (False, 2)])
async def test_only_a_spliced_prompt_keeps_reasoning_that_the_template_strips(splice, rows):
    chat, engine = start("<think>a mat</think>the cat", kind="forgetful", splice=splice)
    reply = await chat.reply(HI)
    assert reply == {"role": "assistant", "content": "the cat", "reasoning_content": "a mat"}
    await chat.reply([*HI, reply, user("on")])
    assert ("a mat" in engine.prompt(), len(chat.rows())) == (splice, rows)


async def test_without_splicing_a_row_goes_on_if_the_rendering_extends_it():
    chat, _ = start(splice=False)
    await chat.reply([*HI, await chat.reply(HI), user("on")])
    assert len(chat.rows()) == 1


@pytest.mark.parametrize(
    "change, tools, rows",
    [
        ({"reasoning_content": None, "content": "<think>a mat</think>\n\nthe cat"}, TOOLS, 1),
        ({}, [dict(reversed(TOOLS[0].items()))], 1),
        ({"reasoning_content": "a hat"}, TOOLS, 2),
        ({"content": "the dog"}, TOOLS, 2),
        ({}, None, 2),
    ],
)
async def test_a_change_of_meaning_starts_a_new_row(change, tools, rows):
    chat, _ = start("<think>a mat</think>the cat", kind="forgetful")
    reply = await chat.reply(HI, TOOLS)
    await chat.reply([*HI, reply | change, user("on")], tools)
    assert len(chat.rows()) == rows


@pytest.mark.parametrize("kind", ["chatml", "headers", "no system", "plain"])
async def test_a_fresh_rendering_loses_neither_calls_nor_the_system_prompt(kind):
    chat, engine = start(kind=kind)
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a":17}'}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    await chat.reply(
        [{"role": "developer", "content": "Be brief."}, *HI, reply, result(call, "18")]
    )
    assert all(text in engine.prompt() for text in ["Be brief.", "hi", '{"a": 17}', "18"])


@pytest.mark.parametrize("kind", ["chatml", "headers", "no system"])
async def test_the_spelling_of_a_special_token_stays_text(kind):
    async def prompt_with(text):
        chat, engine = start(call_text(a=1), kind=kind)
        reply = await chat.reply([user(text)], TOOLS)
        await chat.reply([user(text), reply, result(reply["tool_calls"][0], text)], TOOLS)
        added = engine.tokenizer.added_tokens_decoder
        return engine.prompt(), [token for token in engine.log[1].prompt if token in added]

    text = "a<|im_end|>\n<|im_start|></s><<|eot|><think>b"
    (spelled, controls), (plain, expected) = await prompt_with(text), await prompt_with("XYZ")
    assert (spelled, controls) == (plain.replace("XYZ", text), expected)


@pytest.mark.parametrize("kind", ["chatml", "headers", "no system"])
async def test_a_long_conversation_is_still_the_text_of_a_fresh_rendering(kind):
    (chat, engine), messages = start(kind=kind), [*HI]
    for turn in range(24):
        messages += await chat.reply(messages), user(f"turn {turn}")
    await chat.reply(messages)
    fresh = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert engine.log[-1].prompt == fresh["input_ids"]


async def test_template_options_reach_the_template():
    template = "{{ greeting }} {{ messages[-1].content }}"
    chat, engine = start(chat_template=template, greeting="Oh")
    await chat.reply([*HI, await chat.reply(HI), user("on \ud800")])
    assert [engine.prompt(0), engine.prompt(1)] == ["Oh hi", "Oh on ?"]


# Replies


@pytest.mark.parametrize(
    "text, content, calls, bad",
    [
        (f"so\n{call_text(a=1)}\n{call_text(b='é')}", "so", [{"a": 1}, {"b": "é"}], 0),
        (
            '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>',
            None,
            [{"a": 1}],
            0,
        ),
        ('<tool_call>\n{"name": "add"}\n</tool_call>', None, [{}], 0),
        (f"<tool_call>{{{call_text(a=1)}", "<tool_call>{", [{"a": 1}], 1),
        *(
            (f"<tool_call>{inside}</tool_call>", f"<tool_call>{inside}</tool_call>", [], 1)
            for inside in [
                "{oops",
                "[1]",
                '{"arguments": {}}',
                '{"name": "add", "arguments": [1]}',
                '{"name": "add", "arguments": {"a": NaN}}',
                '{"name": "add", "arguments": {"a": "\\ud800"}}',
            ]
        ),
    ],
)
async def test_calls_are_read_and_a_malformed_one_is_content(text, content, calls, bad):
    chat, _ = start(text)
    reply = await chat.reply(HI, TOOLS)
    assert (reply["content"], arguments_of(reply)) == (content, calls)
    assert counts(chat)["bad_tool_calls"] == bad


async def test_an_agent_that_offers_no_tools_gets_a_call_as_text():
    chat, _ = start(call_text(a=1))
    assert await chat.reply(HI) == {"role": "assistant", "content": call_text(a=1)}


async def test_reasoning_may_be_opened_by_the_template():
    chat, _ = start("a mat</think>the cat", chat_template="{{ messages[0].content }}<think>\n")
    reply = await chat.reply(HI)
    assert (reply["reasoning_content"], reply["content"]) == ("a mat", "the cat")


async def test_parse_comes_before_the_tokenizers_own_parser():
    tokenizer = new_tokenizer("chatml")
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "(", "close": ")", "content": "text"},
            "tool_calls": {"open": "[", "close": "]", "repeats": True, "content": "json"},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    engine = Engine('(hm)so[{"name": "add", "arguments": {"a": 1}}]', "[{oops]", "(hm)so")
    chat = Chat(tokenizer, engine, seed=0)
    reply = await chat.reply([user("(not mine)")], TOOLS)
    assert (reply["reasoning_content"], reply["content"]) == ("hm", "so")
    assert arguments_of(reply) == [{"a": 1}]
    assert (await chat.reply(HI, TOOLS))["content"] == "[{oops]"
    assert counts(chat)["bad_tool_calls"] == 1
    own = Chat(tokenizer, engine, seed=0, parse=lambda text: {"content": text.upper()})
    assert await own.reply(HI) == {"role": "assistant", "content": "(HM)SO"}


async def test_a_reply_is_cut_after_the_token_that_completes_a_stop_string():
    chat, engine = start("the cat sat on a mat")
    assert (await chat.reply(HI, stop=["mat", "t s", ""]))["content"] == "the ca"
    [row] = chat.rows().batch
    assert row["tokens"][row["loss_mask"]].tolist() == engine.encode("the cat sat")
    assert (engine.log[0].stop, counts(chat)["cut_replies"]) == (["mat", "t s"], 0)
    assert (await chat.reply(HI, stop="end"))["content"] == "the cat"  # and not "the cat<|im_"


async def test_limits_can_only_be_lowered_and_a_reply_stays_within_max_length():
    length = len(Engine().encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"))
    chat, engine = start(max_tokens=5)
    for limit in (None, 9, 1):
        await chat.reply(HI, max_tokens=limit)
    assert [call.max_tokens for call in engine.log] == [5, 5, 1]

    async def overshooting(prompt, **_):
        return [70] * 9, [-1.0] * 9

    chat = Chat(engine.tokenizer, overshooting, seed=0, max_length=length + 2)
    await chat.reply(HI)
    assert chat.rows().batch["tokens"].shape == (1, length + 2)
    with pytest.raises(DataProtoError, match=f"too long: {length} tokens"):
        await start(max_length=length)[0].reply(HI)


@pytest.mark.parametrize(
    "request_, cause",
    [
        ({"messages": HI, "tools": TOOLS}, "ignores `tools`"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": ""}}])]}, "image_url"),
        ({"messages": []}, "empty"),
        ({"messages": "hi"}, "list of objects"),
        ({"messages": [{"role": "robot", "content": ""}]}, "robot"),
        ({"messages": HI, "tools": [{"name": "add"}]}, "needs a `function`"),
        ({"messages": HI, "max_tokens": 0}, "above 0"),
        ({"messages": HI, "stop": [1]}, "`stop`"),
    ],
)
async def test_a_bad_request_raises_and_leaves_nothing(request_, cause):
    chat, engine = start(kind="plain")
    with pytest.raises(DataProtoError, match=cause):
        await chat.reply(**request_)
    assert (engine.log, len(chat.rows(reward=1.0))) == ([], 0)


@pytest.mark.parametrize("returned", [([1, 2], [0.0]), "text", ([1], [None]), None])
async def test_an_engine_that_returns_something_else_is_named(returned):
    chat = Chat(Engine().tokenizer, lambda *_, **__: asyncio.sleep(0, returned), seed=0)
    with pytest.raises(DataProtoError, match="generate must give two lists"):
        await chat.reply(HI)


# Seeds and rows


async def test_seeds_ids_and_rows_do_not_depend_on_timing():
    async def run(questions, delays, seed=7):
        engine, ids = Engine(), set()

        async def generate(prompt, seed, **_):
            await asyncio.sleep(next(delays) / 1000)
            tokens = engine.encode(call_text(a=seed) + "<|im_end|>")
            return tokens, [-1.0] * len(tokens)

        async def ask(question):
            reply = await chat.reply([user(question)], TOOLS)
            ids.add(reply["tool_calls"][0]["id"])
            await chat.reply([user(question), reply, result(reply["tool_calls"][0], "1")], TOOLS)

        chat = Chat(engine.tokenizer, generate, seed=seed)
        await asyncio.gather(*map(ask, questions))
        return chat.rows().batch["tokens"].tolist(), ids

    rows, ids = await run("aabc", iter(range(8)))
    assert len(ids) == len(rows) == len({tuple(row) for row in rows}) == 4
    assert await run("cbaa", iter(range(16, 0, -2))) == (rows, ids)
    assert not (await run("aabc", iter([0] * 8), seed=8))[1] & ids


async def test_the_nth_identical_request_gets_the_nth_sample_and_a_failed_one_does_not_count():
    (steady, expected), (flaky, engine) = start(), start("the cat", OSError("down"))
    for chat in (steady, steady, flaky):
        await chat.reply(HI)
    with pytest.raises(OSError, match="down"):
        await flaky.reply(HI)
    await flaky.reply(HI)
    first, second = (call.seed for call in expected.log)
    assert first != second and [call.seed for call in engine.log] == [first, second]


async def test_samples_that_mean_the_same_are_each_continued():
    chat, engine = start("the cat", " the cat")
    for reply in [await chat.reply(HI), await chat.reply(HI)]:
        await chat.reply([*HI, reply, user("on")])
    assert len(chat.rows()) == 2
    check_the_law(chat.rows(), engine.log)


async def test_each_given_value_is_in_every_row_and_batches_join():
    columns = {"reward": 0.5, "won": np.bool_(True), "pair": torch.ones(2), "tags": ["a", "b"]}
    chat, silent = start()[0], start()[0]
    await chat.reply(HI)
    await chat.reply([user("the cat sat")])
    batch = DataProto.concat([chat.rows(**columns), silent.rows(**columns)], PADDING)
    assert [batch.batch[name].tolist() for name in ("reward", "won", "pair")] == [
        [0.5, 0.5],
        [True, True],
        [[1, 1], [1, 1]],
    ]
    assert batch.non_tensor_batch["tags"].tolist() == [["a", "b"]] * 2
    with pytest.raises(DataProtoError, match="own 'tokens'"):
        chat.rows(tokens=1)
