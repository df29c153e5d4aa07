"""`ModelSpec`: which model a role loads."""

from dataclasses import dataclass

from workers import huggingface, tiny
from workers.interfaces import LanguageModel, Tokenizer


@dataclass(frozen=True)
class ModelSpec:
    """A model that each rank loads for itself. Give every role of a run the same one.

    `name` is a Hugging Face name or folder, which needs the extra `hf`. None is the built-in
    model, a tiny transformer that answers in digits, with weights drawn from `seed`. The logits are
    divided by `temperature`, both to sample a response and to score it.

    >>> ModelSpec().tokenizer().encode("12")
    ('12', [1, 2])
    """

    name: str | None = None
    seed: int = 0
    temperature: float = 1.0

    def tokenizer(self) -> Tokenizer:
        """Load the tokenizer alone.

        Its `encode(prompt, tools=None)` takes text or chat messages, and returns the text that the
        model sees and its tokens. Its `decode(tokens, after=())` returns the text that `tokens` add
        to the tokens `after`. It also has `context`, `has_chat_template` and `special_tokens`.
        """
        return tiny.ByteTokenizer() if self.name is None else huggingface.HfTokenizer(self.name)

    def model(self) -> LanguageModel:
        """Load the model on the CPU, in float32 and with dropout off."""
        model = tiny.TinyModel(self.seed) if self.name is None else huggingface.HfModel(self.name)
        return model.eval()  # Dropout would make a ratio of probabilities mean nothing.
