"""Hugging Face causal models, through the extra `hf`."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dataproto import DataProtoError
from workers.interfaces import LanguageModel, Prompt, plain_text, positions


class HfTokenizer:
    def __init__(self, name: str) -> None:
        config = _pretrained("AutoConfig", name).get_text_config()
        self._tokenizer = _pretrained("AutoTokenizer", name)
        self.context = getattr(config, "max_position_embeddings", self._tokenizer.model_max_length)
        self.has_chat_template = bool(self._tokenizer.chat_template)

    def encode(self, prompt: Prompt) -> tuple[str, list[int]]:
        is_chat = self.has_chat_template and not isinstance(prompt, str)
        if is_chat:
            template = self._tokenizer.apply_chat_template
            text = template(prompt, add_generation_prompt=True, tokenize=False)
        else:
            text = plain_text(prompt)
        return text, self._tokenizer(text, add_special_tokens=not is_chat, verbose=False).input_ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


class HfModel(LanguageModel):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._tokenizer = _pretrained("AutoTokenizer", name)
        self.model = _causal_model(name)
        self.width = self.model.get_output_embeddings().weight.shape[1]
        takes = inspect.signature(self.model.forward).parameters  # transformers renamed this one.
        self._cache = "cache" if "cache" in takes else "past_key_values"
        stops = self.model.generation_config.eos_token_id
        stops = [*(stops if isinstance(stops, list) else [stops]), self._tokenizer.eos_token_id]
        self.stop_tokens = [token for token in stops if token is not None]

    def features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.model.base_model(**_inputs(tokens, mask), use_cache=False).last_hidden_state

    def logits(self, tokens: Tensor, mask: Tensor, last: int) -> Tensor:
        output = self.model(**_inputs(tokens, mask), use_cache=False, logits_to_keep=last)
        return output.logits[:, -last:]

    def next_logits(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        inputs = _inputs(tokens, mask, start=0 if cache is None else -1)
        output = self.model(**inputs, **{self._cache: cache}, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], getattr(output, self._cache)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self.model.load_state_dict(_causal_model(str(folder)).state_dict())


def _inputs(tokens: Tensor, mask: Tensor, start: int = 0) -> dict[str, Tensor]:
    return {
        "input_ids": tokens[:, start:],
        "position_ids": positions(mask)[:, start:],
        "attention_mask": mask.long(),
    }


def _causal_model(name: str) -> Any:
    return _pretrained("AutoModelForCausalLM", name, dtype=torch.float32)


def _pretrained(loader: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise DataProtoError(
            f"A Hugging Face model needs transformers ({error}). Install the extra 'hf': "
            "run pip install '.[hf]' in a clone of dataproto."
        ) from error
    transformers.logging.disable_progress_bar()  # One from every rank would bury the run's own.
    try:
        return getattr(transformers, loader).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise DataProtoError(
            f"Cannot load the model {name!r}, which must be a folder or the name of a causal "
            f"model on huggingface.co: {str(error).splitlines()[0]}"
        ) from error
