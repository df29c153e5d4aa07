import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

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


def pytest_configure(config):
    """Ray's workers start by way of `forking/`, unless they may use a GPU."""
    os.environ["TEST_FORKS"] = folder = tempfile.mkdtemp(prefix="forks-")
    config.add_cleanup(lambda: shutil.rmtree(folder))
    if sys.platform == "linux" and not torch.cuda.is_available():
        paths = [str(Path(__file__).with_name("forking")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if hasattr(config, "workerinput"):  # Each core has a process already.
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # A subprocess then rounds as this one does.
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  Else the other tests starve them.


def pytest_collection_finish():
    """Many tests collect garbage, which is slow if it goes through all that has been imported."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """There is one Ray at a time, so one process runs the tests that need it, beside the others.

    So that the shared Ray starts once, a module with a Ray of its own comes first or last. It comes
    last if its workers start cold, which needs both cores, since the other process has then ended.
    """
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))
    alone = {item.module for item in items if "no_shared_ray" in item.fixturenames}
    cold = {item.module for item in items if item.get_closest_marker("cold")}
    places = {module: 1 if module in cold else -1 for module in alone}
    items.sort(key=lambda item: places.get(item.module, 0))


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


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    flag = Path(os.environ["TEST_FORKS"], "cold")
    flag.unlink(missing_ok=True)
    if item.get_closest_marker("cold"):
        flag.touch()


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
