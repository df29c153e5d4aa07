import gc
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from controller.call.runtime import Runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """There is one Ray at a time, so only a run without it is spread over the cores."""
    return None if config.option.markexpr == "not ray" else 0


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # Each core has a process already.
        torch.set_num_threads(1)


def pytest_collection_finish():
    """Many tests collect garbage, which is slow if it goes through all that has been imported."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Tests that start a Ray of their own come last, so that the shared one starts once."""
    alone = {item.module for item in items if "no_shared_ray" in item.fixturenames}
    items.sort(key=lambda item: item.module in alone)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keep `-m "not ray"` quick: a test without that mark may start no group on Ray."""
    start = Runtime.restart

    def start_if_local(runtime):
        if runtime.scheduler.group.has_processes:
            pytest.fail("This test starts a group on Ray. Mark it @pytest.mark.ray.")
        start(runtime)

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("ray"):
            patch.setattr(Runtime, "restart", start_if_local)
        return (yield)


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def backend(request):
    """Groups on "ray" share the Ray that the first of them starts."""
    return request.param


@pytest.fixture(scope="module")
def no_shared_ray():
    """For a module that starts a Ray of its own: there is one at a time."""
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """The folder of a Hugging Face model with random weights, eight words and a chat template."""
    import tokenizers
    import transformers

    words = {
        word: index
        for index, word in enumerate(["<end>", "<unk>", "user:", "bot:", "good", "bad", "day", "a"])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}bot:"
    )
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=8, bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("gpt2")
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
