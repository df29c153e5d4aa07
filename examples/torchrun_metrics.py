"""Exact metrics in a program with no driver.

torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/torchrun_metrics.py
"""

import json

import torch
import torch.distributed as dist

from dataproto import MetricAccumulator, Metrics

dist.init_process_group("gloo")
rank = dist.get_rank()
interval = MetricAccumulator(counters=["tokens"], skip_nan=True)

for _step in range(10):
    metrics = Metrics()
    if rank < 2:  # Rank 0 has 2 tokens of loss 1, and rank 1 has 8 tokens of loss 0.
        mask = torch.arange(8) < (2, 8)[rank]
        metrics.add("loss", torch.full((8,), 1.0 - rank), mask=mask)
        metrics.add("tokens", mask, reduce="sum")
        metrics.add(f"task_{rank}/accuracy", 0.5)
    else:
        metrics.add("loss", float("nan"))
    interval.add(metrics)  # No rank waits here.

result = interval.flush(group=dist.group.WORLD)  # The same on every rank.
if rank == 0:
    print(json.dumps(result))
dist.destroy_process_group()
