"""Train an agent unchanged: a token-exact `Chat`, and a `Gateway` that speaks the agent's API.

The names here are the public interface; the modules behind them are private.
"""

try:
    import aiohttp  # noqa: F401
except ImportError as error:
    raise ImportError(
        "controller.chat needs the extra 'chat': run pip install '.[chat]' in a clone of dataproto."
    ) from error

from controller.chat.chat import Chat
from controller.chat.gateway import Gateway
from controller.chat.record import PADDING

__all__ = ["PADDING", "Chat", "Gateway"]
