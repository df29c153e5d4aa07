"""`Chat`: messages in, messages out, and exactly what was sampled in between."""

from __future__ import annotations

import copy
import hashlib
import itertools
import numbers
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from controller.chat.parsing import Parsed, parse_hermes, parse_with
from controller.chat.record import PADDING, Exchange, Match, Record, digest, starts_with
from controller.chat.request import Json, Request, RequestError, positive
from controller.chat.template import Cut, Template
from dataproto import DataProto, DataProtoError

PROMPT_END = 64  # The tokens that a parser is shown, since a template may begin the reply.


class Prompt(NamedTuple):
    tokens: array[int]
    parent: Exchange | None  # whose tokens it starts with
    key: str  # the same for identical requests


class Chat:
    """Turns one episode's messages into tokens and back, and remembers exactly what was sampled.

    In its `rows`, each sampled token is under `loss_mask` exactly once, with its log-probability,
    and what precedes it in its row is exactly what the engine was given.

    ```python
    chat = Chat(tokenizer, engine.generate.submit, seed=unit)
    message = await chat.reply([{"role": "user", "content": "What is 6 times 7?"}])
    batch = chat.rows(reward=float("42" in message["content"]))
    ```

    A request is matched to an earlier exchange by meaning. These do not count: the order of keys,
    absent or empty content, a list of text parts, the JSON spelling of arguments, surrounding white
    space and dropped reasoning. A conversation that branches gets a new row.

    If the template has no system role, the system prompt joins the user's message. If it does not
    show earlier tool calls, they are written into their message's text. The spelling of a special
    token in a message stays text. `<tool_call>` is read as a call only if tools were offered.

    Timing changes no seed and no order of rows. The nth of identical requests gets the nth sample,
    though which of several parallel callers gets it is open. Serving two chats at once with one
    seed and first request raises, since they would sample the same replies.

    Args:
        tokenizer: A Hugging Face tokenizer.
        generate: `generate(tokens, seed=, max_tokens=, stop=)` returns an awaitable of two lists:
            the sampled tokens, with the end-of-turn token if that was sampled, and their
            log-probabilities. It may ignore `stop`, since the chat cuts the reply anyway.
        seed: A number or a string that stands for the episode, and not for its task. The seeds
            that `generate` gets, and the ids of tool calls, follow from it and the conversation.
        max_tokens: The most tokens of a reply.
        max_length: The most tokens of a prompt with its reply. A prompt that leaves no room raises.
        splice: Whether a request that continues an exchange continues its tokens. With False every
            prompt is a fresh rendering, and a row goes on only if that extends it.
        parse: `parse(text)` returns a reply's `content`, `reasoning_content` and `tool_calls` as a
            dict, and raises `ValueError` if a call is malformed. The default is the tokenizer's
            `parse_response` if it has a `response_template`, and else reads `<think>` and
            `<tool_call>` as Qwen and Hermes write them.
        **template_options: For `apply_chat_template`, such as `chat_template` or
            `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: Any,
        generate: Callable[..., Awaitable[tuple[Sequence[int], Sequence[float]]]],
        *,
        seed: int | str,
        max_tokens: int = 1024,
        max_length: int | None = None,
        splice: bool = True,
        parse: Callable[[str], Mapping[str, Any]] | None = None,
        **template_options: Any,
    ) -> None:
        if not isinstance(seed, numbers.Integral | str):
            raise DataProtoError(f"`seed` must be a whole number or a string, not {seed!r:.60}.")
        self._template, self._generate = Template(tokenizer, template_options), generate
        self._seed, self._splice, self._parse = str(seed), splice, parse
        self._max_tokens = positive("max_tokens", max_tokens)
        self._max_length = None if max_length is None else positive("max_length", max_length)
        self._record = Record()
        self._samples: defaultdict[str, set[int]] = defaultdict(set)  # taken, by a prompt's key

    async def reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> dict[str, Any]:
        """The assistant's next message. Messages and tools have OpenAI's form.

        `max_tokens` can only lower the chat's. The reply is cut after the token that completes a
        `stop` string, and its text before that string. If this fails or is cancelled it leaves no
        trace, so the same request then gets the same seed.
        """
        request = Request.of(messages, tools, max_tokens, stop)
        exchange = await self._sample(request, *self._prepare(request))
        self._record.add(exchange)
        return copy.deepcopy(exchange.message)

    def rows(self, **columns: Any) -> DataProto:
        """A batch of all replies so far, with each given value in every row.

        It has `tokens`, `attention_mask`, `loss_mask` and `log_probs`, padded on the right with
        `PADDING`. A number, an array or a tensor becomes a tensor column, and any other value a
        column of objects. A chat that has given no reply has no rows.
        """
        if taken := sorted(columns.keys() & PADDING.keys()):
            raise DataProtoError(f"A chat's rows have their own {taken[0]!r}. Use another name.")
        batch = self._record.batch()
        given = DataProto.from_single_dict({name: _one_row(v) for name, v in columns.items()})
        return batch.union(given.repeat(len(batch))) if columns else batch

    # A gateway takes these steps itself, and records a reply only when it writes it.

    def _prepare(self, request: Request) -> tuple[Match, Prompt]:
        match = self._record.match(request)
        prompts = []
        for tokens, parent in self._spliced(request, match) or [self._fresh(request, match)]:
            key = digest(hashlib.sha256(tokens).digest(), request.max_tokens, request.stop)
            prompts.append(Prompt(tokens, parent, key))
        # If several samples mean the same, identical requests continue each of them in turn.
        prompt = min(prompts, key=lambda each: len(self._samples[each.key]))
        if self._max_length is not None and len(prompt.tokens) >= self._max_length:
            raise RequestError(
                f"The prompt is too long: {len(prompt.tokens)} tokens leave no room for a reply in "
                f"the maximum context length of {self._max_length}. Shorten the messages, or "
                "raise the chat's max_length.",
                code="context_length_exceeded",
            )
        return match, prompt

    def _spliced(self, request: Request, match: Match) -> list[tuple[array[int], Exchange | None]]:
        if not (self._splice and match.exchanges):
            return []
        after = self._template.after_reply(request.messages, match.at, request.tools)
        if after is None:
            return []
        return [
            (each.tokens() + array("q", self._template.still_due(after, each.sampled)), each)
            for each in match.exchanges
        ]

    def _fresh(self, request: Request, match: Match) -> tuple[array[int], Exchange | None]:
        tokens = array("q", self._template.prompt(request.messages, request.tools))
        parents = (each for each in match.exchanges if starts_with(tokens, each.tokens()))
        return tokens, next(parents, None)

    async def _sample(self, request: Request, match: Match, prompt: Prompt) -> Exchange:
        length, taken = len(prompt.tokens), self._samples[prompt.key]
        limit = min(self._max_tokens, request.max_tokens or self._max_tokens)
        if self._max_length is not None:
            limit = min(limit, self._max_length - length)
        taken.add(number := next(n for n in itertools.count() if n not in taken))
        id = digest(self._seed, prompt.key, number)
        try:
            seed = int(id[:8], 16) >> 1  # 31 bits suit every engine.
            pending = self._generate(
                prompt.tokens.tolist(), seed=seed, max_tokens=limit, stop=list(request.stop)
            )
            sampled, log_probs = _checked(await pending)
        except BaseException:
            taken.remove(number)
            raise
        reply = self._template.cut(sampled, limit, request.stop)
        parsed = self._parsed(reply, prompt, request.tools)
        inherited = prompt.parent.prompt_length + len(prompt.parent.sampled) if prompt.parent else 0
        return Exchange(
            place=(length, prompt.key, number),
            parent=prompt.parent,
            added=prompt.tokens[inherited:],
            sampled=sampled[: reply.length],
            log_probs=log_probs[: reply.length],
            id=id[:32],
            message=parsed.message(lambda at: digest(id, at)[:9]),  # Mistral's templates need 9.
            finish="length" if reply.is_unfinished else "tool_calls" if parsed.calls else "stop",
            stop=reply.stop,
            bad_calls=parsed.bad_calls,
            request_key=match.key,
        )

    def _parsed(self, reply: Cut, prompt: Prompt, tools: list[Json]) -> Parsed:
        if self._parse is not None:
            return parse_with(self._parse, reply.text)
        tokenizer = self._template.tokenizer
        before = self._template.decode(prompt.tokens[-PROMPT_END:])
        if not getattr(tokenizer, "response_template", None):
            return parse_hermes(reply.text, before, bool(tools))
        return parse_with(
            lambda text: tokenizer.parse_response(text + reply.end, prefix=before, tools=tools),
            reply.text,
        )


def _checked(result: Any) -> tuple[array[int], array[float]]:
    try:
        tokens, log_probs = result
        if len(tokens) == len(log_probs):
            return array("q", tokens), array("f", log_probs)
    except (TypeError, ValueError):
        pass
    raise DataProtoError(
        "generate must give two lists of one length, the sampled tokens and their "
        f"log-probabilities, but gave {result!r:.200}."
    )


def _one_row(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_numeric or isinstance(value, int | float | torch.Tensor):
        return torch.as_tensor(value)[None]
    return [value]
