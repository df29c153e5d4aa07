import pytest
import torch

from tests.devices import with_gpus
from tests.trainers.runs import SMALL, log_of, train

GPUS = torch.cuda.device_count()


@pytest.mark.skipif(GPUS >= 6, reason="needs too few GPUs")
@pytest.mark.ray
def test_ray_is_asked_for_all_roles_gpus_before_a_model_is_loaded(tmp_path, capsys):
    assert train(tmp_path / "run", "--backend", "ray", gpus=1) == 1
    assert "actor, reference, critic need 6 GPUs together" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_fraction_that_puts_two_learning_ranks_on_one_gpu_is_refused(tmp_path, capsys):
    assert train(tmp_path / "run", "--backend=ray", gpus=0.25) == 1
    assert "NCCL does not allow. Set gpus = 1, or workers = 1" in capsys.readouterr().err


@pytest.mark.skipif(GPUS > 0, reason="needs a machine with no GPU")
def test_a_torch_that_sees_no_gpu_is_refused(tmp_path, capsys):
    assert train(tmp_path / "run", gpus=1) == 1
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.ray
@pytest.mark.parametrize("gpus", [0, with_gpus(1, 0.3)])
def test_two_steps_on_ray_are_as_on_the_local_cpu(tmp_path, gpus):
    assert train(tmp_path / "cpu", steps=2, **SMALL) == 0
    assert train(tmp_path / "gpu", "--backend=ray", steps=2, workers=1, gpus=gpus, **SMALL) == 0
    cpu, gpu = log_of(tmp_path / "cpu"), log_of(tmp_path / "gpu")
    assert [row["step"] for row in gpu] == [1, 2]
    for key in ("reward/mean", "actor/grad_norm", "critic/loss"):
        assert gpu[0][key] == pytest.approx(cpu[0][key], rel=0.02), key
