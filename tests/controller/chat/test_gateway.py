"""The gateway's own rules, with a client that can hang up and send anything."""

import asyncio
import contextlib
import gc
import json
import threading
import urllib.error
import urllib.request
import weakref

import aiohttp
import pytest

from controller import Dispatch, Stream, Worker, WorkerError, WorkerGroup, register, session
from controller.chat import PADDING, Chat, Gateway, service
from dataproto import DataProtoError, reduce_metrics
from tests.controller.chat.models import Engine, check_the_law, tokenizer_of, user

HI = {"messages": [user("hi")]}
DEEP_CALL = {"type": "function_call", "name": "add", "arguments": "[" * 400 + "]" * 400}


def start(*script, seed=0):
    engine = Engine(*script)
    return Chat(engine.tokenizer, engine, seed=seed), engine


async def post(endpoint, body=HI, path="chat/completions", key=None):
    headers = {"Authorization": f"Bearer {endpoint.key if key is None else key}"}
    data = json.dumps(body) if isinstance(body, dict | list) else body
    async with aiohttp.request("POST", f"{endpoint.url}/{path}", data=data, headers=headers) as got:
        return got.status, await got.json()


def post_blocking(endpoint):
    headers = {"x-api-key": endpoint.key}
    url, data = f"{endpoint.url}/chat/completions", json.dumps(HI).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as got:
        return json.load(got)["choices"][0]["message"]["content"]


async def hang_up(endpoint, engine):
    """Send a request, and close its connection while the engine is at work."""
    engine.may_answer.clear()
    engine.is_asked.clear()
    asking = asyncio.create_task(post(endpoint))
    await engine.is_asked.wait()
    asking.cancel()
    await asyncio.wait([asking])


def nested(depth):
    return (
        f'{{"messages": {json.dumps(HI["messages"])}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'
    )


@pytest.mark.parametrize(
    "path, body, status, named",
    [
        ("chat/completions", HI | {"n": 2}, 400, "`n`"),
        ("chat/completions", HI | {"web_search_options": {}}, 400, "web_search_options"),
        ("chat/completions", HI | {"max_tokens": "9"}, 400, "max_tokens"),
        ("chat/completions", {"messages": [user([{"type": "image_url"}])]}, 400, "image_url"),
        ("chat/completions", {}, 400, "`messages`"),
        ("chat/completions", [], 400, "JSON object"),
        ("chat/completions", b"\xff{", 400, "not JSON"),
        pytest.param("chat/completions", nested(101), 400, "nested", id="deep"),
        pytest.param("chat/completions", nested(10**5), 400, "nested", id="very deep"),
        ("responses", {"input": "hi", "tools": [{"type": "web_search"}]}, 400, "web_search"),
        ("responses", {"input": [user([{"type": "input_image"}])]}, 400, "input_image"),
        ("responses", {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
        ("responses", {"input": "hi", "previous_response_id": "resp_1"}, 400, "resp_1"),
        ("messages", HI | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "bash_"),
        ("messages", {"messages": [user([{"type": "image"}])]}, 400, "image"),
        ("messages", {"messages": [user("hi"), {"role": "assistant"}]}, 400, "prefilled"),
        ("messages", HI | {"thread": {"type": "continue", "previous_message_id": "m"}}, 400, "'m'"),
        ("responses", {"input": [DEEP_CALL]}, 400, "nested"),
        ("embeddings", {}, 404, "/v1/responses"),
    ],
)
async def test_what_cannot_be_served_is_named_and_the_episode_goes_on(
    gateway, path, body, status, named
):
    chat, engine = start()
    async with gateway.serve(chat) as endpoint:
        got, answer = await post(endpoint, body, path)
        assert got == status and named in answer["error"]["message"]
        assert (await post(endpoint, nested(100)))[0] == 200
    assert len(engine.log) == 1


async def test_a_body_above_the_limit_is_refused(gateway):
    async def chunks():
        for _ in range(33):
            yield b" " * 2**20

    async with gateway.serve(start()[0]) as endpoint:
        assert (await post(endpoint, chunks()))[0] == 413
        host, port = endpoint.url.split("/")[2].split(":")
        reader, writer = await asyncio.open_connection(host, port)
        head = f"Host: {host}\r\nx-api-key: {endpoint.key}\r\nContent-Length: {2**25 + 1}"
        writer.write(f"POST /v1/messages HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()  # before any of the body is sent
        writer.close()


async def test_a_key_leads_to_its_own_chat_and_only_in_its_block(gateway):
    (one, _), (other, _) = start(seed=1), start(seed=2)
    async with gateway.serve(one) as first, gateway.serve(other) as second:
        assert [(await post(first, key=key))[0] for key in ("", first.key[:-1])] == [401, 401]
        assert (await post(first, key=second.key))[0] == 200
    assert (await post(second))[0] == 401
    assert (len(one.rows()), len(other.rows())) == (0, 1)


@pytest.mark.parametrize("is_ready", [False, True])
async def test_a_retry_takes_over_a_request_whose_connection_closed(gateway, is_ready):
    chat, engine = start("the cat", "a mat")
    async with gateway.serve(chat) as endpoint:
        await hang_up(endpoint, engine)
        asyncio.get_running_loop().call_later(0 if is_ready else 0.1, engine.may_answer.set)
        await asyncio.sleep(0.05)
        answers = [(await post(endpoint))[1] for _ in range(2)]
    assert [each["choices"][0]["message"]["content"] for each in answers] == ["the cat", "a mat"]
    check_the_law(chat.rows(), engine.log)


async def test_identical_requests_that_are_both_connected_get_a_sample_each(gateway):
    chat, engine = start()
    engine.may_answer.clear()
    async with gateway.serve(chat) as endpoint:
        both = asyncio.gather(post(endpoint), post(endpoint))
        while len(engine.log) < 2:
            await asyncio.sleep(0.01)
        engine.may_answer.set()
        await both
    assert len(chat.rows()) == len({call.seed for call in engine.log}) == 2


async def test_a_reply_that_was_never_written_is_not_trained_on(gateway):
    chat, engine = start()
    async with gateway.serve(chat) as endpoint:
        await hang_up(endpoint, engine)
        engine.may_answer.set()
        await post(endpoint, {"messages": [user("on")]})
    check_the_law(chat.rows(), engine.log[1:])


async def test_leaving_the_block_cancels_what_is_being_generated(gateway):
    chat, engine = start()
    engine.may_answer.clear()
    async with gateway.serve(chat) as endpoint:
        asking = asyncio.create_task(post(endpoint))
        await engine.is_asked.wait()
    assert engine.cancelled == 1
    assert ((await asking)[0], len(chat.rows())) == (401, 0)


@pytest.mark.parametrize("is_swallowed", [True, False])
@pytest.mark.parametrize("failure", [OSError(), DataProtoError(), asyncio.CancelledError()])
async def test_the_block_raises_a_failure_of_the_engine(gateway, failure, is_swallowed):
    chat, engine = start(failure)
    with pytest.raises(type(failure)) as caught:
        async with gateway.serve(chat) as endpoint:
            statuses = [(await post(endpoint))[0] for _ in range(2)]
            if not is_swallowed:
                raise RuntimeError("The agent gave up.")
    assert (caught.value, statuses, engine.log) == (failure, [500, 500], [])


async def test_two_chats_with_one_seed_and_first_request_raise(gateway):
    async def ask(body=HI):
        async with gateway.serve(start(seed=3)[0]) as endpoint:
            return (await post(endpoint, body))[0]

    async with gateway.serve(start(seed=3)[0]) as endpoint:
        await post(endpoint)
        assert await ask({"messages": [user("another task")]}) == 200
        for _ in range(2):
            with pytest.raises(DataProtoError, match="seed 3 and the same first request"):
                await ask()
    assert await ask() == 200  # as when a unit is tried again


async def test_a_blocking_client_works_in_a_thread_and_is_named_on_the_loop(gateway, monkeypatch):
    async with gateway.serve(start()[0]) as endpoint:
        assert await asyncio.to_thread(post_blocking, endpoint) == "the cat"
    monkeypatch.setattr(service, "BLOCKED_SECONDS", 0.05)
    with pytest.raises(DataProtoError, match="blocking client in asyncio.to_thread"):
        async with gateway.serve(start()[0]) as endpoint:
            with contextlib.suppress(urllib.error.HTTPError):
                post_blocking(endpoint)


async def test_a_gateway_has_one_thread_and_closing_it_fails_open_blocks():
    before, (chat, engine) = set(threading.enumerate()), start()
    engine.may_answer.clear()
    with Gateway() as gateway, pytest.raises(DataProtoError, match="closed while"):
        async with gateway.serve(chat) as endpoint:
            asking = asyncio.create_task(post(endpoint))
            await engine.is_asked.wait()
            [thread] = set(threading.enumerate()) - before
            gateway.close()
            await asyncio.gather(asking, return_exceptions=True)
    assert not thread.is_alive() and engine.cancelled == 1
    with pytest.raises(DataProtoError, match="is closed"):
        async with gateway.serve(chat):
            pass


async def test_a_chat_is_let_go_of_after_its_block(gateway):
    chat, engine = start()
    async with gateway.serve(chat) as endpoint:
        await post(endpoint, {"input": "hi"}, "responses")
        await hang_up(endpoint, engine)
    await post(endpoint)
    reference = weakref.ref(chat)
    del chat
    gc.collect()
    assert reference() is None


class Versioned(Worker):
    version = 0

    @register(Dispatch.queue(slots=4))
    async def generate(self, tokens, seed, max_tokens, stop):
        if self.version == 3:
            raise OSError("The engine is dead.")
        return [100 + self.version], [-1.0]

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, version):
        self.version = version


def test_a_streams_episodes_keep_their_weights_and_a_dead_engine_fails_the_unit(gateway, backend):
    async def episode(unit):
        with session(engines, stateful=False) as engine:
            chat = Chat(tokenizer, engine.generate.submit, seed=unit)
            async with gateway.serve(chat) as endpoint:
                for _ in range(unit % 2 + 1):
                    await post(endpoint)
        return chat.rows(reward=1.0)

    tokenizer = tokenizer_of("chatml")
    with (
        WorkerGroup(Versioned, 1, backend=backend) as engines,
        Stream(lambda unit: unit, episode, 2, pad_values=PADDING) as stream,
    ):
        for step, version in enumerate([0, 0, 1, 2], start=1):
            batch = next(stream).get()
            engines.load.submit(step)
            assert batch.batch["tokens"][batch.batch["loss_mask"]].tolist() == [100 + version] * 3
            assert reduce_metrics(batch.metrics)["chat/rows"] == 3
        with pytest.raises(WorkerError, match="The engine is dead"):
            next(stream)
