"""What a chat and a gateway cost the driver, with an engine that answers at once.

The tokenizer is a byte-level BPE that is trained here on this library's source, which also supplies
the messages. The template is ChatML with tools. Each turn is a tool call and its result. Times are
the CPU time of the whole process, and medians of contenders that take turns.

A short turn is one of the first eight of an episode, whose results have 50 tokens; making the chat
and its rows is counted too. The long history has 30,000 tokens, in turns whose results have 500 or
50. The gateway's client is aiohttp's, in the same process, and its time is counted too. Memory is
what the process gains after its first 1,000 episodes.
"""

import asyncio
import gc
import itertools
import resource
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import tokenizers
import transformers

from benchmarks.measuring import process_bytes, race, show, target
from controller.chat import Chat, Gateway

TURNS, HISTORY, AT_ONCE, EPISODES = 8, 30_000, 1_000, 10_000
TEMPLATE = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + "\\n" + (m.content or "") }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
REPLY = 'I will look.<tool_call>{"name": "read", "arguments": {"path": "a.py"}}</tool_call>'

Ask = Callable[[list[dict]], Awaitable[dict]]


class Bench:
    def __init__(self, gateway: Gateway, http: aiohttp.ClientSession) -> None:
        self.gateway, self.http, self.seeds = gateway, http, itertools.count()
        files = sorted(Path(__file__).parents[1].glob("dataproto/**/*.py"))
        source = "".join(each.read_text() for each in files)
        backend = tokenizers.ByteLevelBPETokenizer()
        special = ["<|im_start|>", "<|im_end|>"]
        backend.train_from_iterator([source], 16_000, 1, False, special_tokens=special)
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
            eos_token="<|im_end|>",
            chat_template=TEMPLATE,
        )
        self.source = self.tokenizer.encode(source)
        self.sampled = self.tokenizer.encode(REPLY + "<|im_end|>")
        self.prompt_length, self.short_results = 0, self.results(50)[:TURNS]

    def results(self, size: int) -> list[str]:
        starts = range(0, HISTORY, size)
        return [self.tokenizer.decode(self.source[start : start + size]) for start in starts]

    async def generate(self, tokens: list[int], **_: Any) -> tuple[list[int], list[float]]:
        self.prompt_length = len(tokens)
        return self.sampled, [-1.0] * len(self.sampled)

    def chat(self, generate: Any = None) -> Chat:
        return Chat(self.tokenizer, generate or self.generate, seed=next(self.seeds))

    async def direct(self) -> None:
        chat = self.chat()
        await agent(lambda messages: chat.reply(messages, TOOLS), self.short_results)
        assert len(chat.rows(reward=1.0)) == 1

    async def served(self, turns: int = TURNS, generate: Any = None) -> None:
        async def ask(messages: list[dict]) -> dict:
            url, key = f"{endpoint.url}/chat/completions", {"x-api-key": endpoint.key}
            body = {"messages": messages, "tools": TOOLS}
            async with self.http.post(url, json=body, headers=key) as answer:
                return (await answer.json())["choices"][0]["message"]

        chat = self.chat(generate)
        async with self.gateway.serve(chat) as endpoint:
            await agent(ask, self.short_results[:turns])
        assert len(chat.rows(reward=1.0)) == 1


async def agent(ask: Ask, results: list[str], messages: list[dict] | None = None) -> list[dict]:
    messages = messages or [{"role": "user", "content": "Find the bug."}]
    for text in results:
        reply = await ask(messages)
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}
        messages += reply, result
    return messages


def short_turns(bench: Bench, run: Callable[[Any], Any]) -> None:
    episodes = {"reply": lambda: run(bench.direct()), "gateway": lambda: run(bench.served())}
    times = race(episodes, 30, inner=3, clock=time.process_time)
    times = {name: seconds / TURNS for name, seconds in times.items()}
    show("a short turn, CPU", times)
    target("a short turn, ms", times["reply"] * 1e3, most=1.5)
    target("more through the gateway, ms", (times["gateway"] - times["reply"]) * 1e3, most=3)


def long_history(bench: Bench, run: Callable[[Any], Any], size: int) -> None:
    chat, messages, results = bench.chat(), None, iter(bench.results(size))
    bench.prompt_length = 0
    while bench.prompt_length < HISTORY:
        messages = run(agent(lambda each: chat.reply(each, TOOLS), [next(results)], messages))
    contenders = {
        "rendering and tokenizing": lambda: bench.tokenizer.apply_chat_template(
            messages, TOOLS, add_generation_prompt=True
        ),
        "reply": lambda: run(chat.reply(messages, TOOLS)),
    }
    times = race(contenders, 20, clock=time.process_time)
    job = f"{HISTORY:,} tokens in {len(messages)} messages"
    show(f"{job}, CPU", times)
    target(f"{job}, over rendering", times["reply"] / times["rendering and tokenizing"], most=0.2)


async def all_at_once(bench: Bench) -> None:
    """The engine answers nobody until it has a request of every episode."""
    everyone, start = asyncio.Barrier(AT_ONCE), time.process_time()

    async def generate(tokens: list[int], **_: Any) -> tuple[list[int], list[float]]:
        await everyone.wait()
        return await bench.generate(tokens)

    episodes = [asyncio.create_task(bench.served(2, generate)) for _ in range(AT_ONCE)]
    done, _ = await asyncio.wait(episodes, timeout=120)
    show(f"a turn of {AT_ONCE:,} at once, CPU", {"gateway": (time.process_time() - start) / 2e3})
    target("episodes served at once", sum(not each.exception() for each in done), least=AT_ONCE)


async def memory(bench: Bench) -> None:
    async def bytes_after(episodes: int) -> int:
        for _ in range(episodes // 50):
            await asyncio.gather(*(bench.served(2) for _ in range(50)))
        gc.collect()
        return process_bytes("RssAnon")

    before = await bytes_after(1_000)
    target(
        f"MB gained in {EPISODES:,} episodes", (await bytes_after(EPISODES) - before) / 1e6, most=2
    )


def run() -> None:
    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with Gateway() as gateway, asyncio.Runner() as runner:
        bench, run = Bench(gateway, runner.run(connect())), runner.get_loop().run_until_complete
        short_turns(bench, run)
        for size in (500, 50):
            long_history(bench, run, size)
        run(memory(bench))
        run(all_at_once(bench))
        run(bench.http.close())
