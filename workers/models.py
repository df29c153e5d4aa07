"""`ModelSpec`: which model a role loads."""

from dataclasses import dataclass

from workers import huggingface, tiny
from workers.interfaces import LanguageModel, Tokenizer


@dataclass(frozen=True)
class ModelSpec:
    """A Hugging Face name or folder; or None, for the built-in model with weights from `seed`."""

    name: str | None = None
    seed: int = 0

    def tokenizer(self) -> Tokenizer:
        return tiny.ByteTokenizer() if self.name is None else huggingface.HfTokenizer(self.name)

    def model(self) -> LanguageModel:
        model = tiny.TinyModel(self.seed) if self.name is None else huggingface.HfModel(self.name)
        return model.eval()  # Dropout would make a ratio of probabilities mean nothing.
