"""Hugging Face folders with random weights, and a tokenizer that behaves as Llama's does."""

import tokenizers
import torch
import transformers

WORDS = ["<unk>", "<s>", "</s>", "<think>", "▁a", "▁b", "▁.", "▁"]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}"
    "{% for m in messages if m.role != 'system' %}{{ m.role + ': ' + m.content }}"
    "{% for call in m.tool_calls %}<{{ call.name }}>{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tokenizer(folder, template="<s> $A"):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<think>"],
        clean_up_tokenization_spaces=True,
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)


def save_model(folder, kind="llama"):
    shapes = {
        "llama": {"num_attention_heads": 2, "intermediate_size": 16},
        "bert": {"num_attention_heads": 2, "intermediate_size": 16},
        "mamba": {"state_size": 4},
    }
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=2,
        initializer_range=0.5,
        bos_token_id=1,
        eos_token_id=2,
        **shapes[kind],
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)
