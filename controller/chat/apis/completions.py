"""OpenAI's Chat Completions, whose messages are the chat's own."""

import json
import time

from controller.chat.apis.api import MODEL, Api, refuse
from controller.chat.record import Exchange
from controller.chat.request import Json, Request, unsupported


class Completions(Api):
    def read(self, body: Json) -> Request:
        refuse(body, "audio", "functions", "logprobs", "web_search_options")
        if body.get("n") not in (None, 1):
            raise unsupported(f"`n` of {body['n']!r:.60}", "Send one request for each sample.")
        limit = body.get("max_completion_tokens")
        limit = body.get("max_tokens") if limit is None else limit
        return Request.of(body.get("messages"), body.get("tools"), limit, body.get("stop"))

    def write(self, exchange: Exchange, body: Json) -> Json:
        given, sampled = exchange.prompt_length, len(exchange.sampled)
        return {
            "id": f"chatcmpl-{exchange.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body.get("model") or MODEL,
            "choices": [
                {"index": 0, "message": exchange.message, "finish_reason": exchange.finish}
            ],
            "usage": {
                "prompt_tokens": given,
                "completion_tokens": sampled,
                "total_tokens": given + sampled,
            },
        }

    def stream(self, answer: Json, body: Json) -> str:
        [choice] = answer["choices"]
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(calls)]
        chunk = answer | {"object": "chat.completion.chunk", "usage": None}
        chunks = [
            chunk | {"choices": [{"index": 0, "delta": part, "finish_reason": finish}]}
            for part, finish in [(delta, None), ({}, choice["finish_reason"])]
        ]
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            chunks.append(chunk | {"choices": [], "usage": answer["usage"]})
        return "".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks), "[DONE]"])
