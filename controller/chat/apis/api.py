"""What an adapter does, and what the adapters share."""

import abc
import json
from collections.abc import Iterable

from controller.chat.record import Exchange
from controller.chat.request import Json, Request, RequestError, unsupported

MODEL = "policy"  # A request may name any model.
MODELS = {  # with the fields of both OpenAI's list and Anthropic's
    "object": "list",
    "has_more": False,
    "data": [
        {"id": MODEL, "object": "model", "created": 0, "owned_by": "dataproto", "type": "model"}
        | {"display_name": MODEL, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    ],
}


class Api(abc.ABC):
    """Each chat that is served has its own instance."""

    @abc.abstractmethod
    def read(self, body: Json) -> Request:
        """Raises `RequestError` for what is malformed or cannot be served."""

    @abc.abstractmethod
    def write(self, exchange: Exchange, body: Json) -> Json:
        """The answer to the request that `body` holds."""

    @abc.abstractmethod
    def stream(self, answer: Json, body: Json) -> str:
        """The same answer, as server-sent events."""

    @staticmethod
    def error(error: RequestError) -> Json:
        """In OpenAI's form."""
        kind = "server_error" if error.status == 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def refuse(body: Json, *names: str) -> None:
    for name in names:
        if body.get(name) not in (None, False, []):
            raise unsupported(f"`{name}`")


def named_events(events: Iterable[Json]) -> str:
    return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
