import pytest
import torch

from controller import WorkerError, WorkerGroup
from dataproto import reduce_metrics
from tests.devices import with_gpus
from tests.workers.test_roles import ARGS, rollout
from workers import Actor

pytestmark = pytest.mark.ray
GPUS = torch.cuda.device_count()


@pytest.mark.parametrize(("where", "gpus"), [("cpu", 0), with_gpus(2, "cuda", 1)])
def test_two_ranks_learn_as_one_on_the_cpu(where, gpus):
    one = Actor(*ARGS)
    with WorkerGroup(Actor, 2, args=(*ARGS, where), gpus=gpus, timeout=120) as two:
        for rows in (7, 5):
            alone, shared = (reduce_metrics(g.update(rollout(rows)).metrics) for g in (one, two))
            for key in ("actor/loss", "actor/grad_norm"):
                assert shared[key] == pytest.approx(alone[key], rel=0.02), key
        two.finish()


@pytest.mark.cuda
@pytest.mark.skipif(GPUS != 1, reason="needs exactly one GPU")
def test_two_ranks_on_one_gpu_are_refused():
    with pytest.raises(WorkerError, match="are on one GPU"):
        WorkerGroup(Actor, 2, args=(*ARGS, "cuda"), gpus=0.5)
