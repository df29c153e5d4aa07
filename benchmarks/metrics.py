"""Recording one measurement, beside torchmetrics."""

import math

import torch
from torchmetrics import MeanMetric

from benchmarks.measuring import race, show, target
from dataproto import Metrics, reduce_metrics


def compare(job: str, value: torch.Tensor | float, mask: torch.Tensor | None, least: float) -> None:
    ours, theirs, weight = Metrics(), MeanMetric(), 1.0 if mask is None else mask
    contenders = {
        "torchmetrics": lambda: theirs.update(value, weight),
        "dataproto": lambda: ours.add("x", value, mask=mask),
    }
    times = race(contenders, 21, 5 if mask is not None and mask.numel() > 10**5 else 200)
    if not math.isclose(reduce_metrics(ours)["x"], theirs.compute(), rel_tol=1e-3):
        raise AssertionError(f"The means of {job} differ")
    show(job, times)
    target(f"{job}, speed over torchmetrics", times["torchmetrics"] / times["dataproto"], least)


def run() -> None:
    compare("add of a number", 0.5, None, least=10)
    for rows, width in ((16, 256), (256, 2048)):
        mask = torch.arange(width) < torch.randint(width, (rows, 1))
        compare(f"add of a masked {rows} x {width} tensor", torch.rand(rows, width), mask, least=1)
