"""What the roles need of a model and its tokenizer."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from dataproto import DataProtoError

Prompt = str | list[dict[str, Any]]  # text, or chat messages


class Tokenizer(Protocol):
    context: int  # the most tokens that the model takes
    has_chat_template: bool

    def encode(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The text that the model sees, and its tokens."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class LanguageModel(nn.Module, ABC):
    """A causal model. Its inputs are padded on the left, where `mask` is False."""

    width: int
    stop_tokens: Sequence[int] = ()

    @abstractmethod
    def features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The last hidden state of every position."""

    @abstractmethod
    def logits(self, tokens: Tensor, mask: Tensor, last: int) -> Tensor:
        """The logits of the `last` positions."""

    def next_logits(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The last position's logits, and a cache for the call with one more token."""
        return self.logits(tokens, mask, 1)[:, 0], None

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...


def positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def plain_text(prompt: Prompt) -> str:
    """For a model with no chat template: the messages' contents, one a line."""
    return prompt if isinstance(prompt, str) else "\n".join(_text(m["content"]) for m in prompt)


def _text(content: Any) -> str:
    match content:
        case list():
            return "".join(map(_text, content))
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case int() | float():
            return str(content)
    raise DataProtoError(f"A message holds {reprlib.repr(content)}, which is not text.")
