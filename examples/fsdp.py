"""FSDP2 with uneven shards and micro-batches, whose gradients are those of one process.

    python examples/fsdp.py --workers 3          # gloo, on the CPU
    python examples/fsdp.py --workers 2 --gpus   # NCCL, with a GPU for each worker

The driver tells each rank the call's token count and gives all ranks equally many micro-batches, so
the only collectives are FSDP's own.
"""

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from controller import Dispatch, Worker, WorkerGroup, register
from dataproto import DataProto, reduce_metrics

VOCABULARY, WIDTH, LENGTH = 11, 7, 12  # Few worker counts divide these, so weights shard unevenly.


def make_model():
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), hidden, nn.Linear(WIDTH, VOCABULARY, bias=False)
    )


def make_batch(rows):
    """Rows that count upwards, of any length. The second half of each is its response."""
    random, places = torch.Generator().manual_seed(rows), torch.arange(LENGTH)
    tokens = torch.randint(VOCABULARY, (rows, 1), generator=random) + places
    lengths = torch.randint(2, LENGTH + 1, (rows, 1), generator=random)
    return DataProto(
        {
            "input_ids": tokens % VOCABULARY,
            "labels": (tokens + 1) % VOCABULARY,
            "attention_mask": places < lengths,
            "response_mask": (places < lengths) & (places >= lengths // 2),
        }
    )


def join_mesh(worker, meeting_place, use_gpus):
    """This worker's device, and a mesh of all the ranks of its group."""
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if use_gpus else "gloo"
    dist.init_process_group(backend, meeting_place, rank=worker.rank, world_size=worker.world_size)
    return device, init_device_mesh(device.type, (worker.world_size,))


class Learner(Worker):
    def __init__(self, meeting_place, use_gpus):
        self.device, mesh = join_mesh(self, meeting_place, use_gpus)
        self.register_mesh("actor", dp_rank=mesh.get_local_rank(), is_collect=True)
        self.model = make_model().to(self.device)
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh)
            # FSDP then divides by itself. In torch 2.8, gloo sums when it is asked for a mean.
            module.set_force_sum_reduction_for_comms(True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)

    @register(Dispatch.mesh("actor"), balance="attention_mask", totals=["response_mask"], pad=True)
    def update(self, data, max_tokens):
        """One optimizer step on the mean loss of all ranks' response tokens."""
        out = DataProto()
        self.optimizer.zero_grad()
        for part in data.micro_batches(max_tokens):
            batch = part.to(self.device).batch
            logits = self.model(batch["input_ids"])
            losses = nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
            # Filler rows go through the model too, since every pass is a collective.
            mask = batch["response_mask"] & part.row_mask.to(self.device)[:, None]
            loss = torch.where(mask, losses, 0).sum() / data.total("response_mask")
            (loss * self.world_size).backward()  # FSDP takes the mean over ranks, not the sum.
            out.metrics.add("loss", losses, mask=mask)
        self.optimizer.step()
        return out

    @register(Dispatch.ONE_TO_ALL)
    def gradients(self):
        """This rank's shard of each gradient of the last step. They join along dimension 0."""
        return [parameter.grad.to_local().cpu() for parameter in self.model.parameters()]


@contextmanager
def start(role, workers, use_gpus=False):
    """The ranks meet through a file, which opens no port. On several nodes, give them "env://"."""
    with tempfile.TemporaryDirectory() as folder:
        args = Path(folder, "store").as_uri(), use_gpus
        with WorkerGroup(role, workers, args=args, gpus=int(use_gpus), timeout=120) as group:
            yield group


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", action="store_true")
    options = parser.parse_args()
    with start(Learner, options.workers, options.gpus) as learner:
        for step in range(1, 11):
            print(step, reduce_metrics(learner.update(make_batch(13), max_tokens=24).metrics))
