"""A request in one spelling, whichever way a client wrote it."""

import contextlib
import json
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from dataproto import DataProtoError

Json = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
MAX_DEPTH = 100


class RequestError(DataProtoError):
    """A request that gets no reply. `status` and `code` are what a gateway answers with."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Request(NamedTuple):
    messages: list[Json]  # as chat templates take them: content is a string, and arguments a dict
    tools: list[Json]
    max_tokens: int | None
    stop: list[str]

    @classmethod
    def of(cls, messages: Any, tools: Any, max_tokens: Any, stop: Any) -> Self:
        """Check a request that has OpenAI's form."""
        if not objects("messages", messages):
            raise RequestError("`messages` is empty. Give at least one.")
        stop = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stop, list | tuple):
            raise RequestError(f"`stop` must be a string or a list of them, not {stop!r:.60}.")
        return cls(
            [read_message(each) for each in messages],
            [_read_tool(each) for each in objects("tools", tools)],
            None if max_tokens is None else positive("max_tokens", max_tokens),
            [each for each in stop if _string("stop", each)],
        )


def read_message(given: Mapping[str, Any]) -> Json:
    role = "system" if given.get("role") == "developer" else given.get("role")
    if role not in ROLES:
        raise RequestError(f"A message has the role {role!r:.60}. Use one of {', '.join(ROLES)}.")
    message: Json = {"role": role, "content": text_of(given.get("content"))}
    if role != "assistant":
        extras = ("name", "tool_call_id")
        return message | {key: _string(key, given[key]) for key in extras if given.get(key)}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = text_of(reasoning)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_read_call(each) for each in objects("tool_calls", calls)]
    return message


def text_of(content: Any) -> str:
    """Content is None, a string, or a list of text parts in the form of any of the APIs."""
    if isinstance(content, str):
        return content
    texts = []
    for part in objects("content", content):
        if part.get("type") not in ("text", "input_text", "output_text", "reasoning_text"):
            raise unsupported(f"Content of type {part.get('type')!r:.60}", "Send only text.")
        texts.append(_string("text", part.get("text")))
    return "".join(texts)


def objects(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise RequestError(f"`{name}` must be a list of objects, not {value!r:.60}.")
    return list(value)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise RequestError(f"`{name}` must be a whole number above 0, not {value!r:.60}.")
    return int(value)


def shallow(name: str, value: Any) -> Any:
    """`value`, which is JSON's, unless it is nested too deep to be walked by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return value
        level = [
            v for each in containers for v in (each.values() if isinstance(each, dict) else each)
        ]
    raise too_deep(name)


def too_deep(name: str) -> RequestError:
    return RequestError(f"{name} is nested more than {MAX_DEPTH} deep.")


def unsupported(what: str, advice: str = "Leave it out.") -> RequestError:
    return RequestError(f"{what} is not supported. {advice}", code="unsupported_value")


def tool_call(id: Any, name: Any, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_call(call: Mapping[str, Any]) -> Json:
    function = _function_of("tool call", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # Then the model sees the string.
            arguments = json.loads(arguments)
    return tool_call(
        _string("id", call.get("id") or ""), function["name"], shallow("A tool call", arguments)
    )


def _read_tool(tool: Mapping[str, Any]) -> Json:
    function = _function_of("tool", tool)
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _function_of(noun: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    if (kind := given.get("type") or "function") != "function":
        raise unsupported(f"A {noun} of type {kind!r:.60}", "Use functions that the agent runs.")
    function = given.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"A {noun} needs a `function` with a `name`, but is {given!r:.100}.")
    return function


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"`{name}` must be a string, not {value!r:.60}.")
    return value
