"""OpenAI's Responses, in which one reply is several items."""

import time
from collections.abc import Iterator

from controller.chat.apis.api import MODEL, Api, named_events, refuse
from controller.chat.record import Exchange
from controller.chat.request import Json, Request, RequestError, objects, tool_call, unsupported


class Responses(Api):
    def __init__(self) -> None:
        self._stored: dict[str, list[Json]] = {}  # all items up to the end of a response, by its id

    def read(self, body: Json) -> Request:
        refuse(body, "background", "conversation", "prompt")
        messages = _read_items(self._items(body))
        if instructions := body.get("instructions"):
            messages.insert(0, {"role": "system", "content": instructions})
        tools = [_read_tool(each) for each in objects("tools", body.get("tools"))]
        return Request.of(messages, tools, body.get("max_output_tokens"), None)

    def write(self, exchange: Exchange, body: Json) -> Json:
        id, is_cut = f"resp_{exchange.id}", exchange.finish == "length"
        status = "incomplete" if is_cut else "completed"
        output = [item | {"status": status} for item in _output(exchange)]
        if body.get("store") is not False:
            self._store(id, self._items(body) + output)
        given, sampled = exchange.prompt_length, len(exchange.sampled)
        return {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model") or MODEL,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "instructions": body.get("instructions"),
            "previous_response_id": body.get("previous_response_id"),
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": True,
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": given + sampled,
            },
        }

    def stream(self, answer: Json, body: Json) -> str:
        return named_events(
            {"type": f"response.{name}", "sequence_number": number, **fields}
            for number, (name, fields) in enumerate(_events(answer))
        )

    def _items(self, body: Json) -> list[Json]:
        given, previous = body.get("input"), body.get("previous_response_id")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if previous is None:
            return objects("input", items)
        if str(previous) not in self._stored:
            raise RequestError(
                f"`previous_response_id` is {previous!r:.60}, but this chat has stored no such "
                "response. Send the whole conversation as `input`.",
                code="previous_response_not_found",
            )
        return self._stored[previous] + objects("input", items)

    def _store(self, id: str, items: list[Json]) -> None:
        """Most clients send the whole history each time, so equal items are kept only once."""
        last: list[Json] = next(reversed(self._stored.values()), [])
        shared = [old if old == new else new for old, new in zip(last, items)]
        self._stored[id] = shared + items[len(shared) :]


def _read_items(items: list[Json]) -> list[Json]:
    messages: list[Json] = []

    def reply_without(*keys: str) -> Json:
        """The reply that an item belongs to: the last, unless that has one of `keys` already."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                reply_without("content")["content"] = item.get("content")
            case "message":
                messages.append(item)
            case "reasoning":
                reply_without("content", "tool_calls")["reasoning_content"] = item.get("content")
            case "function_call":
                call = tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
                reply_without().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case other:
                raise unsupported(f"An item of type {other!r:.60}")
    return messages


def _read_tool(tool: Json) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "parameters")}
    return {"type": tool.get("type"), "function": function}


def _output(exchange: Exchange) -> Iterator[Json]:
    message, id = exchange.message, exchange.id
    if reasoning := message.get("reasoning_content"):
        part = {"type": "reasoning_text", "text": reasoning}
        yield {"type": "reasoning", "id": f"rs_{id}", "summary": [], "content": [part]}
    if message["content"] is not None:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": [part]}
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, **call["function"]}


def _events(answer: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": answer | begun}
    yield "in_progress", {"response": answer | begun}
    for index, item in enumerate(answer["output"]):
        is_call, place = item["type"] == "function_call", {"output_index": index}
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        yield "output_item.added", place | {"item": item | empty | {"status": "in_progress"}}
        inside = place | {"item_id": item["id"]}
        if is_call:
            arguments, name = item["arguments"], item["name"]
            yield "function_call_arguments.delta", inside | {"delta": arguments}
            yield "function_call_arguments.done", inside | {"arguments": arguments, "name": name}
        else:
            [part], inside = item["content"], inside | {"content_index": 0}
            yield "content_part.added", inside | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", inside | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", inside | {"text": part["text"], "logprobs": []}
            yield "content_part.done", inside | {"part": part}
        yield "output_item.done", place | {"item": item}
    yield answer["status"], {"response": answer}
