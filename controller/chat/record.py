"""The record of what was sampled, and the rows that are made of it."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from controller.chat.parsing import split_reasoning
from controller.chat.request import Json, Request, read_message
from dataproto import DataProto

PADDING = {"tokens": 0, "attention_mask": 0, "loss_mask": False, "log_probs": 0.0}
"""What fills a chat's rows on the right. Give it to `Stream` or `concat` as `pad_values`."""


@dataclass(eq=False)
class Exchange:
    """One call of the engine. Its prompt is the tokens of `parent`, and then `added`."""

    place: tuple[int, str, int]  # its prompt's length and digest, and which sample of that it is
    parent: Exchange | None
    added: array[int]
    sampled: array[int]
    log_probs: array[float]
    id: str
    message: Json
    finish: Literal["stop", "length", "tool_calls"]
    stop: str | None  # the string that ended it
    bad_calls: int
    request_key: str  # from `Record.match`

    @property
    def prompt_length(self) -> int:
        return self.place[0]

    def tokens(self) -> array[int]:
        """Its prompt and its reply."""
        parts: list[array[int]] = []
        exchange: Exchange | None = self
        while exchange is not None:
            parts += exchange.sampled, exchange.added
            exchange = exchange.parent
        return array("q", b"".join(reversed(parts)))


class Match(NamedTuple):
    key: str  # the digest of what the whole request means
    at: int  # the last of its messages that is a reply of this chat
    exchanges: list[Exchange]  # that gave this reply: several samples may mean the same


@dataclass
class Row:
    tokens: array[int] = field(default_factory=lambda: array("q"))
    exchanges: list[Exchange] = field(default_factory=list)


class Record:
    def __init__(self) -> None:
        # By what a request and its reply mean. Each has its reasoning, which is not in the key.
        self._replies: dict[str, list[tuple[Exchange, str]]] = {}

    def add(self, exchange: Exchange) -> None:
        meaning, reasoning = _meaning(read_message(exchange.message))
        key = digest(exchange.request_key, meaning)
        self._replies.setdefault(key, []).append((exchange, reasoning))

    def match(self, request: Request) -> Match:
        """Find the longest start of the request that is an earlier exchange."""
        key, last, exchanges = digest(_canonical(request.tools)), 0, []
        for at, message in enumerate(request.messages):
            meaning, reasoning = _meaning(message)
            key = digest(key, meaning)
            if known := self._replies.get(key):
                if same := [each for each, own in known if reasoning in ("", own)]:
                    last, exchanges = at, same
                else:  # Reasoning may be dropped, but other reasoning makes another conversation.
                    key = digest(key, reasoning)
        return Match(key, last, sorted(exchanges, key=lambda each: each.place))

    def batch(self) -> DataProto:
        rows = self._rows()
        shape = len(rows), max((len(row.tokens) for row in rows), default=0)
        columns = {name: torch.full(shape, value) for name, value in PADDING.items()}
        tokens, attention_mask, loss_mask, log_probs = (each.numpy() for each in columns.values())
        for at, row in enumerate(rows):
            tokens[at, : len(row.tokens)] = row.tokens
            attention_mask[at, : len(row.tokens)] = 1
            for each in row.exchanges:
                reply = at, slice(each.prompt_length, each.prompt_length + len(each.sampled))
                loss_mask[reply], log_probs[reply] = True, each.log_probs
        batch, exchanges = DataProto(columns), [each for row in rows for each in row.exchanges]
        for name, count in {
            "replies": len(exchanges),
            "rows": len(rows),
            "cut_replies": sum(each.finish == "length" for each in exchanges),
            "bad_tool_calls": sum(each.bad_calls for each in exchanges),
        }.items():
            batch.metrics.add(f"chat/{name}", count, reduce="sum")
        return batch

    def _rows(self) -> list[Row]:
        """Each exchange goes on the longest row that its prompt starts with, or else on a new one.

        This compares tokens alone, so the law holds however a prompt was made.
        """
        rows: list[Row] = []
        exchanges = (each for known in [*self._replies.values()] for each, _ in known)
        for exchange in sorted(exchanges, key=lambda each: each.place):
            tokens = exchange.tokens()
            shorter = (row for row in rows if len(row.tokens) <= exchange.prompt_length)
            starts = (row for row in shorter if starts_with(tokens, row.tokens))
            if (row := max(starts, key=lambda row: len(row.tokens), default=None)) is None:
                rows.append(row := Row())
            row.tokens = tokens
            row.exchanges.append(exchange)
        return rows


def starts_with(tokens: array[int], start: array[int]) -> bool:
    return tokens[: len(start)] == start


def digest(*values: Any) -> str:
    """The same in every process, unlike `hash`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _meaning(message: Json) -> tuple[Any, str]:
    """What a message says, however it is spelled, and apart from that its reasoning."""
    role, content = message["role"], message["content"]
    if role != "assistant":
        return (role, content.strip(), message.get("name"), message.get("tool_call_id")), ""
    inline, content = split_reasoning(content)  # Some clients put it back into the content.
    calls = [
        (call["id"], call["function"]["name"], _canonical(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    return (role, content.strip(), calls), message.get("reasoning_content", inline).strip()


def _canonical(value: Any) -> Any:
    """JSON's values, whatever the order of keys, and with 1.0 as 1."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _canonical(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_canonical(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
