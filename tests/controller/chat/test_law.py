"""The law, on random conversations, against the log of what the engine was given."""

import asyncio
import copy
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.chat import Chat
from dataproto import reduce_metrics
from tests.controller.chat.models import (
    SPECIAL,
    TOOLS,
    WORDS,
    Engine,
    call_text,
    check_the_law,
    result,
    user,
)

KINDS = ["chatml", "forgetful", "headers", "no system"]


def words(rng):
    return " ".join(rng.choices([*WORDS, "é"], k=rng.randint(1, 4)))


def random_reply(rng, engine, kind, may_be_broken):
    """Its text without the end of the turn, and its tokens, which may not be the canonical ones."""
    text = rng.choice(["", f"<think>{words(rng)}</think>"])
    calls = [call_text(a=rng.randrange(9), b=words(rng)) for _ in range(rng.choice([0, 0, 1, 2]))]
    text += (words(rng) if rng.random() < 0.5 or not calls else "") + "".join(calls)
    if may_be_broken and rng.random() < 0.1:
        text += "<tool_call>{oops</tool_call>"
    tokens = []
    for token in engine.encode(text):
        letters = engine.tokenizer.convert_ids_to_tokens(token)
        is_spelled = rng.random() < 0.3
        tokens += engine.tokenizer.convert_tokens_to_ids([*letters]) if is_spelled else [token]
    end = "<|eom|>" if kind == "headers" and calls else engine.tokenizer.eos_token
    return text, tokens + engine.encode(end)


def respelled(rng, message):
    """As some client might send it back."""
    message = copy.deepcopy(dict(rng.sample(list(message.items()), len(message))))
    text = message.pop("content") or ""
    cut = rng.randint(0, len(text))
    parts = [{"type": "text", "text": each} for each in (text[:cut], text[cut:])]
    if text or rng.random() < 0.5:
        message["content"] = rng.choice([text or None, f" {text}\n", parts])
    if rng.random() < 0.5:
        message.pop("reasoning_content", None)
    for call in message.get("tool_calls", ()):
        arguments = dict(reversed(json.loads(call["function"]["arguments"]).items()))
        arguments["a"] = float(arguments["a"])
        call["function"]["arguments"] = rng.choice([arguments, json.dumps(arguments, indent=1)])
    return message


def answers_to(rng, reply):
    results = [result(call, words(rng)) for call in reply.get("tool_calls", ())]
    return results + [user(words(rng)) for _ in range(rng.choice([0, 1]) if results else 1)]


def opening(rng):
    return [{"role": "system", "content": words(rng)}] * rng.randrange(2) + [user(words(rng))]


def kept(engine, call):
    """The call, up to the token that completes a stop string. This engine does not stop there."""
    for length in range(len(call.tokens)):
        if any(stop in engine.tokenizer.decode(call.tokens[:length]) for stop in call.stop):
            return call._replace(tokens=call.tokens[:length], log_probs=call.log_probs[:length])
    return call


@pytest.mark.parametrize("splice", [True, False])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_each_sampled_token_is_trained_on_once_after_what_the_engine_saw(kind, splice, seed):
    rng, engine = random.Random(seed), Engine(kind=kind)
    chat, histories, calls = Chat(engine.tokenizer, engine, seed=seed, splice=splice), [], []
    for turn in range(10):
        move = rng.choice(["go on"] * 4 + ["branch", "again", "rewrite", "new"]) if turn else "new"
        if move == "new":
            messages, parent = opening(rng), None
        else:
            history, parent = histories[-1] if move == "go on" else rng.choice(histories)
            messages = history + answers_to(rng, history[-1])
        if move == "again":
            messages, parent = history[:-1], None
        elif move == "rewrite":
            at, parent = rng.randrange(len(history)), None
            messages[at] = messages[at] | {"content": f"{words(rng)} {rng.choice(SPECIAL)} {turn}"}
        old = len(history) if parent else 0
        sent = [respelled(rng, each) for each in messages[:old]] + messages[old:]
        engine.script.append(random_reply(rng, engine, kind, may_be_broken=True)[1])
        limit, stop = (
            rng.choice([None, None, rng.randint(1, 30)]),
            rng.choice([[], [], ["t a", "n"]]),
        )
        reply = asyncio.run(chat.reply(sent, TOOLS, limit, stop))
        calls.append(kept(engine, engine.log[-1]))
        histories.append(([*messages, reply], calls[-1]))
        if parent and splice:  # It continues its parent, or another sample that means the same.
            prompt = calls[-1].prompt
            peers = [c.prompt + c.tokens for h, c in histories if len(h) == len(history)]
            assert any(prompt[: len(peer)] == peer for peer in peers)
    batch = chat.rows()
    check_the_law(batch, calls)
    assert reduce_metrics(batch.metrics)["chat/replies"] == 10


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_an_agent_that_only_appends_makes_one_row_with_the_text_of_a_fresh_rendering(kind, seed):
    rng, engine = random.Random(seed), Engine(kind=kind)
    chat = Chat(engine.tokenizer, engine, seed=seed)
    messages = [user(words(rng))]
    as_sampled = messages.copy()
    for _ in range(5):
        text, tokens = random_reply(rng, engine, kind, may_be_broken=False)
        is_cut = "<" not in text and rng.random() < 0.5  # just before the end of its turn
        engine.script.append(tokens[:-1] if is_cut else tokens)
        sent = [respelled(rng, each) if each["role"] == "assistant" else each for each in messages]
        reply = asyncio.run(chat.reply(sent, TOOLS))
        fresh = engine.tokenizer.apply_chat_template(
            as_sampled, TOOLS, add_generation_prompt=True, tokenize=False
        )
        assert engine.prompt() == fresh
        answers = answers_to(rng, reply)
        messages += [reply, *answers]
        # With reasoning in its content, a reply is rendered as sampled by each of the templates.
        whole = {"role": "assistant", "content": text}
        if kind != "no system":
            whole["content"] = text.partition("<tool_call>")[0]
            whole["tool_calls"] = copy.deepcopy(reply.get("tool_calls", []))
            for function in (call["function"] for call in whole["tool_calls"]):
                function["arguments"] = json.loads(function["arguments"])
        as_sampled += [whole, *answers]
    assert len(chat.rows()) == 1
    check_the_law(chat.rows(), engine.log)
