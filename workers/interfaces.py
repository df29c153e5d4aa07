"""What the roles need of a model and its tokenizer."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dataproto import DataProtoError

Messages = list[dict[str, Any]]
Prompt = str | Messages


class Tokenizer(Protocol):
    """Turns prompts into tokens, and tokens into text."""

    context: int  # the most tokens that the model takes
    has_chat_template: bool
    special_tokens: Sequence[str]

    def encode(self, prompt: Prompt, tools: list[Any] | None = None) -> tuple[str, list[int]]:
        """The text that the model sees, and its tokens. Only a chat template shows `tools`."""

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to the tokens `after`, with every space and special token."""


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


@torch.no_grad()
def sampling_gap(model: LanguageModel, device: str) -> float:
    """How far a padded row's log-probabilities, sampled or rescored, are from the bare row's.

    Each token counts by its probability, since rounding is largest where nothing is sampled.
    """
    tokens = torch.tensor([[0, 0, 3, 1, 2, 3], [1, 2, 3, 2, 1, 3]], device=device)
    mask, cache, steps = tokens != 0, None, []
    for end in (4, 5, 6):
        logits, cache = model.next_logits(tokens[:, :end], mask[:, :end], cache)
        steps.append(logits[0])
    found = torch.stack([torch.stack(steps), model.logits(tokens, mask, 3)[0]]).log_softmax(-1)
    bare = model.logits(tokens[:1, 2:], mask[:1, 2:], 3).log_softmax(-1)
    gaps = torch.where(found == bare, 0, found - bare).abs()  # Both may be -inf.
    return float((gaps * bare.exp()).sum(-1).max())


def positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def plain_text(prompt: Prompt) -> str:
    """For a model with no chat template: the messages' contents, one a line."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(str(message["content"]) for message in as_text(prompt))


def as_text(messages: Messages) -> Messages:
    """With each content as one string, since many templates would print a list's repr."""

    def content(message: dict[str, Any]) -> Any:
        is_tool_result = message["role"] == "tool" and isinstance(message.get("content"), dict)
        return message["content"] if is_tool_result else _text(message.get("content"))

    return [{**message, "content": content(message)} for message in messages]


def _text(content: Any) -> str:
    match content:
        case list():
            return "".join(map(_text, content))
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case int() | float():
            return str(content)
        case None:  # beside a tool call
            return ""
    raise DataProtoError(f"A message holds {reprlib.repr(content)}, which is not text.")
