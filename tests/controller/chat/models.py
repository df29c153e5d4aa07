"""Small tokenizers with several kinds of chat template, and an engine that logs what it does."""

import asyncio
import functools
import itertools
import json
from collections import Counter
from typing import NamedTuple

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

CHATML = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}
{%- if m.role == "tool" %}
  {%- if loop.first or loop.previtem.role != "tool" %}<|im_start|>user{% endif %}
  {{- "\\n<tool_response>" + m.content + "</tool_response>" }}
  {%- if loop.last or loop.nextitem.role != "tool" %}<|im_end|>\n{% endif %}
{%- else %}<|im_start|>{{ m.role + "\\n" }}
  {%- if m.reasoning_content and KEEPS %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- "<|im_end|>\\n" }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""

# It closes a turn that has calls with another token, and names the function of each result.
HEADERS = """
{{- bos_token }}
{%- if tools %}<|head|>tools<|body|>\n\n{{ tools | tojson }}<|eot|>{% endif %}
{%- set calls = messages | selectattr("tool_calls") | sum(attribute="tool_calls", start=[]) %}
{%- for m in messages %}<|head|>{{ m.role }}
  {%- for call in calls if call.id == m.tool_call_id %} {{ call.function.name }}{% endfor %}
  {{- "<|body|>\\n\\n" }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content | trim }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- "<|eom|>\\n" if m.tool_calls else "<|eot|>" }}
{%- endfor %}
{%- if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"""

# It numbers the turns, and does not show calls.
NO_SYSTEM = """
{{- bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if m.role == "system" %}{{ raise_exception("There is no system role.") }}
{%- elif m.role == "assistant" %}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content + eos_token }}
{%- else %}[{{ m.role }} {{ loop.index }}] {{ m.content }} [end]
{%- endif %}
{%- endfor %}"""

# As SmolLM2's does, it ignores tools and raises on content that is no string.
PLAIN = """
{%- for m in messages %}{{ "<|im_start|>" + m.role + "\\n" + m.content + "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""

TEMPLATES = {
    "chatml": (CHATML.replace("KEEPS", "true"), "<|im_end|>"),
    "forgetful": (CHATML.replace("KEEPS", "loop.last"), "<|im_end|>"),  # strips earlier reasoning
    "headers": (HEADERS, "<|eot|>"),
    "no system": (NO_SYSTEM, "</s>"),
    "plain": (PLAIN, "<|im_end|>"),
}
SPECIAL = [
    "<s>",
    "</s>",
    *(f"<|{n}|>" for n in ["im_start", "im_end", "head", "body", "eot", "eom"]),
]
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "ran", "to", "see"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {}, "b": {}}},
        },
    }
]


def new_tokenizer(kind):
    """Byte-level BPE, but for "no system", which adds a space at the start like SentencePiece."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "no system":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS], trainer)
    backend.add_tokens(["<think>", "</think>", "<tool_response>", "</tool_response>"])
    template, end = TEMPLATES[kind]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=end, chat_template=template
    )


tokenizer_of = functools.cache(new_tokenizer)


def user(text):
    return {"role": "user", "content": text}


def result(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def call_text(**arguments):
    call = json.dumps({"name": "add", "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


class Call(NamedTuple):
    prompt: list
    seed: int
    max_tokens: int
    stop: list
    tokens: list
    log_probs: list


class Engine:
    """Says its `script` in turn, and then "the cat". Each token has its own log-probability.

    An entry is a text that ends its turn, a list of tokens, an error, or a function of the seed.
    """

    def __init__(self, *script, kind="chatml"):
        self.tokenizer, self.script, self.log = tokenizer_of(kind), list(script), []
        self.numbers = itertools.count(1)
        self.may_answer, self.is_asked, self.cancelled = asyncio.Event(), asyncio.Event(), 0
        self.may_answer.set()

    async def __call__(self, prompt, seed, max_tokens, stop):
        said = self.script.pop(0) if self.script else "the cat"
        said = said(seed) if callable(said) else said
        if isinstance(said, BaseException):
            raise said
        tokens = self.encode(said + self.tokenizer.eos_token) if isinstance(said, str) else said
        tokens = tokens[:max_tokens]
        log_probs = [-float(next(self.numbers)) for _ in tokens]
        self.log.append(Call(prompt, seed, max_tokens, stop, tokens, log_probs))
        self.is_asked.set()
        try:
            await self.may_answer.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return tokens, log_probs

    def encode(self, text):
        return self.tokenizer.encode("<s>" + text, add_special_tokens=False)[1:]

    def prompt(self, at=-1):
        return self.tokenizer.decode(self.log[at].prompt)


def check_the_law(batch, calls):
    """Each token of `calls` is trained on once, after exactly what its engine had been given."""
    origins = {p: (call, at) for call in calls for at, p in enumerate(call.log_probs)}
    seen = Counter()
    columns = ("tokens", "attention_mask", "loss_mask", "log_probs")
    for tokens, attention, mask, log_probs in zip(*(batch.batch[c].tolist() for c in columns)):
        length = sum(attention)
        assert attention == [1] * length + [0] * (len(tokens) - length)
        assert not any(tokens[length:] + mask[length:])
        for place, (is_trained, log_prob) in enumerate(zip(mask, log_probs)):
            if is_trained:
                call, at = origins[log_prob]
                assert tokens[: place + 1] == call.prompt + call.tokens[: at + 1]
                seen[log_prob] += 1
            else:
                assert log_prob == 0
    assert seen == dict.fromkeys(origins, 1)
