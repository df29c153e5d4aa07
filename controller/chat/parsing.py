"""A reply's text to its content, reasoning and tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from controller.chat.request import Json, shallow, tool_call

MALFORMED = (ValueError, LookupError, TypeError, RecursionError)
CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)


class Parsed(NamedTuple):
    content: str
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()  # each one's name, and its arguments as JSON
    bad_calls: int = 0

    def message(self, new_id: Callable[[int], str]) -> Json:
        """In OpenAI's form."""
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            calls = [tool_call(new_id(at), *call) for at, call in enumerate(self.calls)]
            message |= {"content": self.content or None, "tool_calls": calls}
        return message


def parse_with(parse: Callable[[str], Mapping[str, Any]], text: str) -> Parsed:
    """By a function that returns a message, as a tokenizer's `parse_response` does."""
    try:
        message = parse(text)
        calls = [_call(each.get("function", each)) for each in message.get("tool_calls") or ()]
    except MALFORMED:
        return Parsed(text, bad_calls=1)
    names = ("reasoning_content", "reasoning", "thinking")
    reasoning = next(filter(None, map(message.get, names)), "")
    return Parsed(message.get("content") or "", reasoning, tuple(calls))


def parse_hermes(text: str, prompt: str, has_tools: bool) -> Parsed:
    """The form of Qwen and Hermes. An agent that offers no tools gets any calls as text."""
    was_opened = prompt.rstrip().endswith("<think>")
    reasoning, content = split_reasoning("<think>" + text if was_opened else text)
    if not has_tools:
        return Parsed(content, reasoning)
    calls = []

    def take(found: re.Match[str]) -> str:
        try:
            calls.append(_call(json.loads(found[1])))
        except MALFORMED:
            return found[0]
        return ""

    rest = CALL.sub(take, content)
    content = rest.strip() if calls else content
    return Parsed(content, reasoning, tuple(calls), bad_calls=rest.count("<tool_call>"))


def split_reasoning(text: str) -> tuple[str, str]:
    """The `<think>` block that a text starts with, which may be unfinished, and the rest."""
    if not text.lstrip().startswith("<think>"):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def _call(function: Any) -> tuple[str, str]:
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call has a name, and an object of arguments.")
    text = json.dumps(shallow(name, arguments), ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # A client could not send a lone surrogate back.
    return name, text
