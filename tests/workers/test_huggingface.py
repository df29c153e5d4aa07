import json
import math

import pytest
import torch

from dataproto import DataProto, DataProtoError
from tests.workers.models import WORDS, save_model, save_tokenizer
from workers import Actor, ModelSpec, Reference, UpdateSettings


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def prompts(width):
    ids = torch.tensor([[0, 0, 1, 4], [1, 4, 5, 4]] * 4)
    noise = torch.rand(8, width, generator=torch.Generator().manual_seed(0))
    return DataProto({"prompt_ids": ids, "prompt_mask": ids > 0, "noise": noise})


def writing(llama, words):
    """An actor that writes these words, and the list of those that it has not written yet."""
    actor, left = Actor(ModelSpec(llama), UpdateSettings()), list(words)

    def force(module, inputs, logits):
        return torch.full_like(logits, -math.inf).index_fill(
            -1, torch.tensor(WORDS.index(left.pop(0))), 0
        )

    actor.model.model.lm_head.register_forward_hook(force)
    return actor, left


def test_a_response_keeps_its_special_tokens_and_spaces_but_not_its_stop_token(llama):
    actor, _ = writing(llama, ["▁b", "<think>", "▁a", "▁.", "</s>"])
    out = actor.generate(prompts(6))
    assert set(out.non_tensor_batch["response"]) == {" b<think> a ."}
    assert out.batch["response_mask"][0].tolist() == [True] * 5 + [False]


def test_generation_ends_when_every_response_has(llama):
    actor, left = writing(llama, ["</s>"] * 300)
    out = actor.generate(prompts(300))
    assert len(left) == 299
    assert out.batch["responses"].tolist() == [[2] + [0] * 299] * 8
    assert out.batch["response_mask"].sum(-1).tolist() == [1] * 8


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["a b", "<s> a b"])
def test_text_gets_one_bos_token_and_no_eos(tmp_path, text, template):
    save_model(tmp_path)
    save_tokenizer(tmp_path, template)
    assert ModelSpec(str(tmp_path)).tokenizer().encode(text) == (text, [1, 4, 5])


def test_a_mamba_model_samples_as_it_scores(tmp_path):
    actor, data = Actor(ModelSpec(save_model(tmp_path, "mamba")), UpdateSettings()), prompts(5)
    data.union(actor.generate(data))
    mask, rescored = data.batch["response_mask"], actor.log_probs(data).batch["old_log_probs"]
    assert mask[:, 1].any()
    assert torch.allclose(rescored[mask], data.batch["old_log_probs"][mask], atol=1e-4)


def test_a_model_that_does_not_is_refused_at_the_start(tmp_path):
    with pytest.raises(DataProtoError, match="Cannot train .* differ by"):
        Actor(ModelSpec(save_model(tmp_path, "bert")), UpdateSettings())  # It looks ahead.


def test_temperature_divides_the_logits_for_sampling_and_scoring(llama):
    spec, data = ModelSpec(llama, temperature=4.0), prompts(1)[1::2]
    actor = Actor(spec, UpdateSettings())
    data.union(actor.generate(data))
    expected = (actor.model.model(data.batch["prompt_ids"]).logits[:, -1] / 4).softmax(-1)
    tokens = torch.searchsorted(expected.cumsum(-1), data.batch["noise"].contiguous())
    assert torch.equal(data.batch["responses"], tokens)
    for found in (
        data.batch["old_log_probs"],
        actor.log_probs(data).batch["old_log_probs"],
        Reference(spec).log_probs(data).batch["ref_log_probs"],
    ):
        assert torch.allclose(found.exp(), expected.gather(-1, tokens), atol=1e-5)


def test_generation_settings_that_transformers_calls_invalid_are_saved(tmp_path):
    save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
    actor = Actor(ModelSpec(str(tmp_path)), UpdateSettings())
    actor.model.model.generation_config.top_p = 0.9  # Later releases check only a changed one.
    actor.load(files := actor.save())
    saved = json.loads(files["generation_config.json"].tobytes())
    assert (saved["temperature"], saved["eos_token_id"], saved.get("do_sample")) == (0.6, 2, None)
