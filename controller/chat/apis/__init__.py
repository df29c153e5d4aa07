"""A thin adapter for each API that a gateway speaks."""

from controller.chat.apis.api import MODELS, Api
from controller.chat.apis.completions import Completions
from controller.chat.apis.messages import Messages
from controller.chat.apis.responses import Responses

APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}

__all__ = ["APIS", "MODELS", "Api"]
