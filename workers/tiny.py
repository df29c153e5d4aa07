"""The built-in model: a two-layer transformer that reads any text and answers in digits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from workers.interfaces import LanguageModel, Prompt, plain_text, positions

_CONTEXT, _WIDTH, _HEADS, _LAYERS = 512, 64, 4, 2


class ByteTokenizer:
    """A token is a byte, shifted so that the digits are tokens 0 to 9."""

    context = _CONTEXT
    has_chat_template = False
    special_tokens: Sequence[str] = ()

    def encode(self, prompt: Prompt, tools: list[Any] | None = None) -> tuple[str, list[int]]:
        text = plain_text(prompt)
        return text, [(byte - ord("0")) % 256 for byte in text.encode(errors="replace")]

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        return bytes((token + ord("0")) % 256 for token in tokens).decode(errors="replace")


class TinyModel(LanguageModel):
    width = _WIDTH

    def __init__(self, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
            self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
            self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 10, bias=False)
            nn.init.normal_(self.head.weight, std=0.01)

    def features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        visible = (mask[:, None, None, :] | itself).tril()
        hidden = self.tokens(tokens) + self.places(positions(mask))
        for block in self.blocks:
            hidden = block(hidden, visible)
        return self.norm(hidden)

    def logits(self, tokens: Tensor, mask: Tensor, last: int) -> Tensor:
        return self.head(self.features(tokens, mask)[:, -last:])

    def save(self, folder: Path) -> None:
        safetensors.torch.save_model(self, str(folder / "model.safetensors"))

    def load(self, folder: Path) -> None:
        safetensors.torch.load_model(self, folder / "model.safetensors")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False))
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 2 * _WIDTH),
            nn.GELU(),
            nn.Linear(2 * _WIDTH, _WIDTH),
        )

    def forward(self, hidden: Tensor, visible: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, visible)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
