"""Anthropic's Messages."""

import json
from collections.abc import Iterator

from controller.chat.apis.api import MODEL, Api, named_events, refuse
from controller.chat.record import Exchange
from controller.chat.request import (
    Json,
    Request,
    RequestError,
    objects,
    text_of,
    tool_call,
    unsupported,
)

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}


class Messages(Api):
    def __init__(self) -> None:
        self._threads: dict[str, Json] = {}  # the conversation up to a reply, by the reply's id

    def read(self, body: Json) -> Request:
        refuse(body, "compaction", "container", "mcp_servers")
        body = self._whole(body)
        given = objects("messages", body.get("messages"))
        if given and given[-1].get("role") == "assistant":
            raise unsupported("A prefilled reply", "End `messages` with the user's turn.")
        messages = [message for each in given for message in _read_message(each)]
        if messages and (system := body.get("system")):
            if isinstance(system, list):
                system = "\n".join(text_of([block]) for block in system)
            messages.insert(0, {"role": "system", "content": system})
        tools = [_read_tool(each) for each in objects("tools", body.get("tools"))]
        return Request.of(messages, tools, body.get("max_tokens"), body.get("stop_sequences"))

    def write(self, exchange: Exchange, body: Json) -> Json:
        id, message, blocks = f"msg_{exchange.id}", exchange.message, []
        if thinking := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": exchange.id})
        if message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if body.get("thread"):
            whole, reply = self._whole(body), {"role": "assistant", "content": blocks}
            held = {key: whole.get(key) for key in ("system", "tools")}
            self._threads[id] = held | {"messages": [*whole["messages"], reply]}
        stop = exchange.stop if exchange.finish == "stop" else None
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": body.get("model") or MODEL,
            "content": blocks,
            "stop_reason": "stop_sequence" if stop else STOP_REASONS[exchange.finish],
            "stop_sequence": stop,
            "usage": {
                "input_tokens": exchange.prompt_length,
                "output_tokens": len(exchange.sampled),
            },
        }

    def stream(self, answer: Json, body: Json) -> str:
        return named_events(_events(answer))

    @staticmethod
    def error(error: RequestError) -> Json:
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}

    def _whole(self, body: Json) -> Json:
        """A request that continues a thread holds only the new messages."""
        thread = body.get("thread")
        if not isinstance(thread, dict) or thread.get("type") != "continue":
            return body
        if (previous := str(thread.get("previous_message_id"))) not in self._threads:
            raise RequestError(f"No thread of this chat has the message {previous!r:.60}.")
        held, new = self._threads[previous], objects("messages", body.get("messages"))
        return body | held | {"messages": held["messages"] + new}


def _read_message(given: Json) -> Iterator[Json]:
    """Each result of a tool is a message of its own, before the rest of the user's turn."""
    if isinstance(given.get("content"), str):
        yield given
        return
    parts, thoughts, calls, has_results = [], [], [], False
    for block in objects("content", given.get("content")):
        match block.get("type"):
            case "tool_result":
                has_results, content = True, block.get("content")
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
            case "tool_use":
                calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
            case "thinking":
                thoughts.append({"type": "text", "text": block.get("thinking")})
            case "redacted_thinking":
                pass
            case _:
                parts.append(block)
    if parts or not has_results:
        yield given | {"content": parts, "reasoning_content": thoughts, "tool_calls": calls}


def _read_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool  # which is hosted, and will be refused by its type
    function = {key: tool.get(key) for key in ("name", "description")}
    return {"function": function | {"parameters": tool.get("input_schema")}}


def _events(answer: Json) -> Iterator[Json]:
    ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
    empty = {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": answer | dict.fromkeys(ending) | empty}
    for index, block in enumerate(answer["content"]):
        start: Json
        if block["type"] == "tool_use":
            start = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            start = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in start]
        yield {"type": "content_block_start", "index": index, "content_block": block | start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": answer["usage"]}
    yield {"type": "message_stop"}
