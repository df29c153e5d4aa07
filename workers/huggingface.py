"""Hugging Face causal models, through the extra `hf`."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dataproto import DataProtoError
from workers.interfaces import LanguageModel, Prompt, as_text, plain_text, positions

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by release and architecture


class HfTokenizer:
    def __init__(self, name: str) -> None:
        config = _pretrained("AutoConfig", name).get_text_config()
        self._tokenizer = _pretrained("AutoTokenizer", name)
        self.context = getattr(config, "max_position_embeddings", self._tokenizer.model_max_length)
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.special_tokens: Sequence[str] = self._tokenizer.all_special_tokens

    def encode(self, prompt: Prompt, tools: list[Any] | None = None) -> tuple[str, list[int]]:
        if isinstance(prompt, str) or not self.has_chat_template:
            text = plain_text(prompt)
            tokens, start = self._tokens(text), self._start()
            return text, tokens if tokens[: len(start)] == start else start + tokens
        is_begun = prompt[-1]["role"] == "assistant"
        text = self._tokenizer.apply_chat_template(
            as_text(prompt),
            tools=tools,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
            tokenize=False,
        )
        return text, self._tokens(text)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        # SentencePiece drops the space before a first word, so decode the two together.
        before, whole = self._text(after), self._text([*after, *tokens])
        return whole[len(before) :] if whole.startswith(before) else self._text(tokens)

    def _start(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would end the prompt."""
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        return sample.input_ids[: [*sample.special_tokens_mask, 0].index(0)]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


class HfModel(LanguageModel):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._tokenizer = _pretrained("AutoTokenizer", name)
        self.model = _causal_model(name)
        self.width = self.model.get_output_embeddings().weight.shape[1]
        takes = inspect.signature(self.model.forward).parameters
        self._cache = next((name for name in _CACHE_NAMES if name in takes), None)
        stops = self.model.generation_config.eos_token_id
        stops = [*(stops if isinstance(stops, list) else [stops]), self._tokenizer.eos_token_id]
        self.stop_tokens = [token for token in stops if token is not None]

    def features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.model.base_model(**_inputs(tokens, mask), use_cache=False).last_hidden_state

    def logits(self, tokens: Tensor, mask: Tensor, last: int) -> Tensor:
        output = self.model(**_inputs(tokens, mask), use_cache=False, logits_to_keep=last)
        return output.logits[:, -last:]

    def next_logits(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if self._cache is None:
            return super().next_logits(tokens, mask, cache)
        # Each architecture knows what it needs beside its cache: Mamba, for one, takes no mask.
        inputs = self.model.prepare_inputs_for_generation(
            **_inputs(tokens, mask, start=0 if cache is None else -1),
            **{self._cache: cache},
            is_first_iteration=cache is None,
            use_cache=True,
            logits_to_keep=1,
        )
        output = self.model(**inputs)
        return output.logits[:, -1], getattr(output, self._cache)

    def save(self, folder: Path) -> None:
        # transformers loads generation settings that it then refuses to save, such as a
        # temperature without do_sample. They are the model's own, so write them as they are.
        generation = self.model.generation_config
        self.model.generation_config = type(generation)()
        try:
            self.model.save_pretrained(folder)
        finally:
            self.model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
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
    model, found = _pretrained(
        "AutoModelForCausalLM", name, dtype=torch.float32, output_loading_info=True
    )
    if found["missing_keys"]:  # Each rank would draw its own.
        raise DataProtoError(
            f"The model {name!r} has no weights for {sorted(found['missing_keys'])[:3]}. "
            "Give a model that was saved as a causal language model."
        )
    return model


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
    except Exception as error:  # Each file's reader has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        raise DataProtoError(
            f"Cannot load the model {name!r}, which must be a folder or the name of a causal "
            f"model on huggingface.co: {cause}"
        ) from error
