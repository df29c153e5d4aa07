"""The official clients, unchanged. They check each answer and event against their own types."""

import asyncio
import sys

import anthropic
import openai
import pytest

from controller.chat import Chat
from tests.controller.chat.models import TOOLS, Engine, call_text, check_the_law, user

FUNCTION = TOOLS[0]["function"]
SCRIPT = [f"<think>a mat</think>so{call_text(a=1, b=2)}{call_text(a=3, b=4)}", "the cat é"]


def client_of(library, endpoint, **options):
    kind = openai.AsyncOpenAI if library is openai else anthropic.AsyncAnthropic
    options |= {"base_url": endpoint.url, "api_key": endpoint.key}
    return kind(**options, _strict_response_validation=True)


async def completions(client, streams, **options):
    """Each of these three gives its last text, the reasons for ending, and the last usage."""
    messages, reasons = [{"role": "system", "content": "Be brief."}, user("hi")], []
    while True:
        request = {"model": "any", "messages": messages, "tools": TOOLS, "seed": 1, **options}
        if streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            request |= {"stream": True, "stream_options": {"include_usage": True}}
            async for chunk in await client.chat.completions.create(**request):
                state.handle_chunk(chunk)
            answer = state.current_completion_snapshot
        else:
            answer = await client.chat.completions.create(**request)
        message, usage = answer.choices[0].message, answer.usage
        reasons.append(answer.choices[0].finish_reason)
        if not message.tool_calls:
            return message.content, reasons, (usage.prompt_tokens, usage.completion_tokens)
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "sum"})


async def responses(client, streams, by_id=False, **options):
    items, reasons = [user("hi")], []
    options |= {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    while True:
        if streams:
            async with client.responses.stream(model="any", input=items, **options) as stream:
                events = [event async for event in stream]
            answer = events[-1].response
            deltas = (e.delta for e in events if e.type == "response.output_text.delta")
            assert "".join(deltas) == answer.output_text
        else:
            answer = await client.responses.create(model="any", input=items, **options)
        reasons.append(answer.status)
        if not (calls := [item for item in answer.output if item.type == "function_call"]):
            usage = answer.usage
            return answer.output_text, reasons, (usage.input_tokens, usage.output_tokens)
        if by_id:
            items, options["previous_response_id"] = [], answer.id
        else:
            items += answer.output
        items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "sum"}
            for call in calls
        ]


async def responses_by_id(client, streams):
    return await responses(client, streams, by_id=True)


async def messages(client, streams, **options):
    history, reasons = [user("hi")], []
    tool = {"name": "add", "description": "Adds.", "input_schema": FUNCTION["parameters"]}
    options = {"model": "any", "max_tokens": 999, "system": "Be brief.", "tools": [tool]} | options
    while True:
        if streams:
            async with client.messages.stream(messages=history, **options) as stream:
                answer = await stream.get_final_message()
        else:
            answer = await client.messages.create(messages=history, **options)
        reasons.append(answer.stop_reason)
        if not (calls := [block for block in answer.content if block.type == "tool_use"]):
            usage = answer.usage
            return answer.content[0].text, reasons, (usage.input_tokens, usage.output_tokens)
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "sum"} for c in calls]
        history += [{"role": "assistant", "content": answer.content}, user(results)]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "library, agent, reasons",
    [
        (openai, completions, ["tool_calls", "stop"]),
        (openai, responses, ["completed", "completed"]),
        (openai, responses_by_id, ["completed", "completed"]),
        (anthropic, messages, ["tool_use", "end_turn"]),
    ],
)
async def test_a_task_with_tools_is_one_row(gateway, library, agent, reasons, streams):
    engine = Engine(*SCRIPT, kind="forgetful")
    chat = Chat(engine.tokenizer, engine, seed=0)
    async with gateway.serve(chat) as endpoint, client_of(library, endpoint) as client:
        outcome = await agent(client, streams)
    assert outcome == ("the cat é", reasons, (len(engine.log[1].prompt), len(engine.log[1].tokens)))
    first = [{"role": "system", "content": "Be brief."}, user("hi")]
    assert engine.prompt() == (
        engine.tokenizer.apply_chat_template(first, TOOLS, tokenize=False)
        + f"<|im_start|>assistant\n{SCRIPT[0]}<|im_end|>\n<|im_start|>user"
        + "\n<tool_response>sum</tool_response>" * 2
        + "<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(chat.rows()) == 1
    check_the_law(chat.rows(), engine.log)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "library, agent, options, reason",
    [
        (openai, completions, {"max_completion_tokens": 1}, "length"),
        (openai, completions, {"stop": " cat", "tool_choice": "required"}, "stop"),
        (openai, responses, {"max_output_tokens": 1, "temperature": 0}, "incomplete"),
        (anthropic, messages, {"max_tokens": 1}, "max_tokens"),
        (anthropic, messages, {"stop_sequences": [" cat"]}, "stop_sequence"),
    ],
)
async def test_a_cut_reply_says_why(gateway, library, agent, options, reason, streams):
    engine = Engine()
    chat = Chat(engine.tokenizer, engine, seed=0)
    async with gateway.serve(chat) as endpoint, client_of(library, endpoint) as client:
        assert (await agent(client, streams, **options))[:2] == ("the", [reason])


@pytest.mark.parametrize(
    "library, agent", [(openai, completions), (openai, responses), (anthropic, messages)]
)
async def test_each_client_raises_its_own_errors(gateway, library, agent):
    engine = Engine()
    async with gateway.serve(Chat(engine.tokenizer, engine, seed=0, max_length=9)) as endpoint:
        client = client_of(library, endpoint)
        assert [model.id async for model in client.models.list()] == ["policy"]
        with pytest.raises(library.BadRequestError, match="too long") as caught:
            await agent(client, streams=True)
    body = caught.value.body
    if library is anthropic:
        anthropic.types.ErrorResponse.model_validate(body)
    assert body.get("error", body)["code"] == "context_length_exceeded"
    with pytest.raises(library.AuthenticationError):
        await agent(client, streams=False)
    await client.close()


async def test_anthropics_tool_runner_continues_a_thread(gateway):
    @anthropic.beta_async_tool
    async def add(a: int, b: int):
        return f"sum {a + b}"

    engine = Engine(call_text(a=1, b=2), call_text(a=3, b=4))
    chat = Chat(engine.tokenizer, engine, seed=0)
    request = {"model": "any", "max_tokens": 999, "system": "Be brief.", "messages": [user("hi")]}
    async with gateway.serve(chat) as endpoint, client_of(anthropic, endpoint) as client:
        answer = await client.beta.messages.tool_runner(tools=[add], **request).until_done()
    assert (answer.content[0].text, len(chat.rows())) == ("the cat", 1)
    assert all(text in engine.prompt() for text in ["Be brief.", "sum 3", "sum 7"])


async def test_a_clients_retry_after_a_timeout_counts_once(gateway):
    engine, tries = Engine(), []
    engine.may_answer.clear()

    async def before_sending(request):
        tries.append(request)
        if len(tries) > 1:
            engine.may_answer.set()

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [before_sending]})
    chat = Chat(engine.tokenizer, engine, seed=0)
    async with (
        gateway.serve(chat) as endpoint,
        client_of(openai, endpoint, timeout=0.5, max_retries=5, http_client=http) as client,
    ):
        assert (await completions(client, streams=False))[0] == "the cat"
    assert len(tries) > 1 and len(engine.log) == 1
    check_the_law(chat.rows(), engine.log)


SUBPROCESS = """
import anthropic, openai

messages = [{"role": "user", "content": "hi"}]
reply = openai.OpenAI().chat.completions.create(model="any", messages=messages).choices[0].message
messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "on"}]
answer = anthropic.Anthropic().messages.create(model="any", max_tokens=9, messages=messages)
print(answer.content[0].text)
"""


async def test_a_subprocess_needs_only_the_endpoints_variables(gateway):
    engine = Engine("the cat", "a mat")
    chat = Chat(engine.tokenizer, engine, seed=0)
    async with gateway.serve(chat) as endpoint:
        agent = await asyncio.create_subprocess_exec(
            sys.executable, "-c", SUBPROCESS, env=endpoint.env, stdout=asyncio.subprocess.PIPE
        )
        assert (await agent.communicate())[0] == b"a mat\n"
    assert len(chat.rows()) == 1
