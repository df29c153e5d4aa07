"""Rows become tokens. What the model would not see as it was written is refused or remarked on."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dataproto import DataProtoError
from trainers.config import Config
from trainers.prompts import Row, with_fields
from workers import ModelSpec, Reward

_MEDIA = ("images", "videos", "audios")
_OFTEN_SHOWN = (
    *("system", "system_prompt", "instruction", "input", "context", "documents"),
    *("image", "video", "audio", "chat_template_kwargs"),
)
_REQUEST = ("instructions", "system", "tools")  # beside the messages of a request to an API
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")


class Example(NamedTuple):
    text: str
    tokens: list[int]
    row: Row


class Encoder:
    def __init__(self, config: Config, reward: Reward, say: Callable[[str], None]) -> None:
        self._config, self._reward, self._say = config, reward, say
        self._tokenizer = ModelSpec(config.model).tokenizer()
        if config.response_tokens >= self._tokenizer.context:
            raise DataProtoError(
                f"response_tokens = {config.response_tokens} leaves no room for a prompt: the "
                f"model takes {self._tokenizer.context} tokens."
            )

    def encode(self, rows: dict[str, Row]) -> list[Example]:
        """The rows that fit the model. Each remark is made once, with the first row's place."""
        examples, remarks = {}, defaultdict(list)
        for place, row in rows.items():
            try:
                examples[place] = example = self._example(row)
                for remark in {*self._remarks(example), *self._reward.review(row)}:
                    remarks[remark].append(place)
            except DataProtoError as error:
                raise DataProtoError(f"{place}: {error}") from error
            except Exception as error:  # A chat template may raise anything.
                raise DataProtoError(f"{place}: cannot tokenize the prompt: {error}") from error
        for remark, places in sorted(remarks.items()):
            self._say(f"{remark} ({len(places)} of {len(rows)} rows; the first is {places[0]}).")
        return self._fitting(examples)

    def _example(self, row: Row) -> Example:
        if media := [name for name in _MEDIA if _has(row, name)]:
            raise DataProtoError(
                f"the row has {media[0]!r}, but the model is shown text alone. Leave out the rows "
                "that need it, and drop the column."
            )
        text, tokens = self._tokenizer.encode(self._prompt(row), self._tools(row))
        if not tokens:
            raise DataProtoError(
                "the prompt has no tokens. Is it empty, or does the model's folder lack its "
                "tokenizer?"
            )
        return Example(text, tokens, row)

    def _prompt(self, row: Row) -> Any:
        is_wrapped = self._config.chat and isinstance(row["prompt"], str)
        return [{"role": "user", "content": row["prompt"]}] if is_wrapped else row["prompt"]

    def _tools(self, row: Row) -> list[Any] | None:
        """Data sets often store them as JSON text, since each tool has other fields."""
        tools = row.get("tools")
        if isinstance(tools, str) and re.match(r"\s*\[\s*[{\]]", tools):
            tools = json.loads(tools)
        are_schemas = isinstance(tools, list) and {*map(type, tools)} == {dict}
        return tools if are_schemas else None

    def _remarks(self, example: Example) -> Iterator[str]:
        tokenizer, (text, tokens, row) = self._tokenizer, example
        prompt, tools = self._prompt(row), self._tools(row)
        keys = row.prompt_keys
        nested = [f"{key.rpartition('.')[0]}.{n}" for key in keys if "." in key for n in _REQUEST]
        columns = Row(with_fields(row, keys))
        for name in (*_OFTEN_SHOWN, *nested):
            if name not in keys and _has(columns, name):
                yield f"The model is not shown the column {name!r}"
        if _has(row, "tools") and tokenizer.encode(prompt)[0] == text:
            yield "The model is not shown the tools: only a chat template that takes them can"
        if "".join(text.split()) not in "".join(tokenizer.decode(tokens).split()):
            yield "The tokenizer changes or drops some characters of the prompt"
        if isinstance(row["prompt"], str) and _MESSAGES_AS_TEXT.match(row["prompt"]):
            yield "The prompt is text that looks like chat messages; store them as a JSON list"
        if not isinstance(prompt, str):
            yield from self._chat_remarks(prompt, tools, text)
        elif tokenizer.has_chat_template:
            yield "The chat template is not applied to a text prompt unless --chat is given"

    def _chat_remarks(self, messages: list[Any], tools: Any, text: str) -> Iterator[str]:
        if not self._tokenizer.has_chat_template:
            yield "The model has no chat template, so messages are joined as plain text"
        if messages[-1]["role"] == "assistant":
            yield "The prompt ends in an assistant message, which the model continues"
        if any(message.get("tool_calls") for message in messages):
            bare = [{k: v for k, v in each.items() if k != "tool_calls"} for each in messages]
            if self._tokenizer.encode(bare, tools)[0] == text:
                yield "The model is not shown the tool calls"
        for message in messages:
            content = message.get("content")
            if message["role"] not in _ROLES:
                yield f"A message has the role {message['role']!r}, which is none of {_ROLES}"
            if message["role"] == "user" and not str(content or "").strip():
                yield "A user's message is empty"
            parts = content if isinstance(content, list) else [content]
            for part in (each.get("text") if isinstance(each, dict) else each for each in parts):
                if isinstance(part, str) and part.strip() not in text:
                    yield f"The chat template changes or drops a {message['role']} message"
            if any(token in str(content) for token in self._tokenizer.special_tokens):
                yield "A message holds a special token. Has a chat template been applied already?"

    def _fitting(self, examples: dict[str, Example]) -> list[Example]:
        config = self._config
        room = self._tokenizer.context - config.response_tokens
        limit = min(room, config.max_prompt_tokens or room)
        overlong = [place for place, example in examples.items() if len(example.tokens) > limit]
        if overlong:
            found = (
                f"{len(overlong)} of {len(examples)} prompts are too long, over {limit} tokens; "
                f"the first has {len(examples[overlong[0]].tokens)} ({overlong[0]})."
            )
            if not config.skip_overlong or len(overlong) == len(examples):
                raise DataProtoError(f"{found} Shorten them, or set skip_overlong = true.")
            self._say(f"{found} They are left out.")
        return [example for example in examples.values() if len(example.tokens) <= limit]


def _has(row: Row, column: str) -> bool:
    return row.get(column) not in (None, "", "[]", [], {})
