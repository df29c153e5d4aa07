"""Recording one measurement, beside torchmetrics, ddsketch and the first release."""

import importlib
import math
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from ddsketch import DDSketch
from torchmetrics import MeanMetric

from benchmarks.measuring import process_bytes, race, reset_peak, show, target
from benchmarks.operations import count_operations
from dataproto import Metrics, reduce_metrics

FIRST_RELEASE = "fa45888"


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


def released_metrics() -> Any:
    """The first release's `Metrics`, from this clone's history, loaded beside today's."""
    command = ["git", "archive", FIRST_RELEASE, "dataproto"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(sys.modules):
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in [name for name in sys.modules if name.partition(".")[0] == "dataproto"]:
            del sys.modules[name]
        with mock.patch.object(sys, "path", [folder, *sys.path]):
            return importlib.import_module("dataproto").Metrics


def compare_with_release(job: str, released: Any, value: Any, mask: torch.Tensor | None) -> None:
    ours, theirs = Metrics(), released()
    contenders = {
        "first release": lambda: theirs.add("x", value, mask=mask),
        "dataproto": lambda: ours.add("x", value, mask=mask),
    }
    times = race(contenders, 41, 5 if mask is not None and mask.numel() > 10**5 else 200)
    show(job, times)
    ratio = times["dataproto"] / times["first release"]
    target(f"{job}, time over the first release's", ratio, most=1.1)


def labels(
    job: str, values: torch.Tensor, mask: torch.Tensor | None, most: float | None = 5
) -> None:
    sources = np.array([f"source {row % 20}" for row in range(len(values))], dtype=object)
    plain, labelled = Metrics(), Metrics()
    contenders = {
        "plain": lambda: plain.add("x", values, mask=mask),
        "20 labels": lambda: labelled.add("x", values, mask=mask, by=sources),
    }
    times = race(contenders, 21, 5 if values.numel() > 10**5 else 50)
    expected = values[3::20] if mask is None else values[3::20][mask[3::20]]
    if not math.isclose(reduce_metrics(labelled)["x/by/source 3"], expected.mean(), rel_tol=1e-5):
        raise AssertionError(f"A label's mean is wrong in {job}")
    show(job, times)
    name, ratio = f"{job}, time over a plain add's", times["20 labels"] / times["plain"]
    if most is None:
        print(f"           {name}: {ratio:.2f} (no target)", flush=True)
    else:
        target(name, ratio, most=most)


def on_a_device() -> None:
    values = torch.empty(256, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
    mask, job = torch.empty_like(values, dtype=torch.bool), "masked mean of bf16 on a device"
    operations, allocated = count_operations(lambda: Metrics().add("x", values, mask=mask))
    target(f"{job}, operations", operations, most=30)
    target(f"{job}, bytes allocated over the input's", allocated / values.nbytes, most=24)


def large_distribution() -> None:
    values, before = torch.randn(2**24), reset_peak()
    Metrics().add("x", values, reduce="distribution")
    grown = process_bytes("VmHWM") - before
    target("distribution of 64 MB, peak memory over the input's", grown / values.nbytes, most=2)


def distribution() -> None:
    values = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    numbers = values.tolist()  # ddsketch takes one number at a time.

    def recorded() -> Metrics:
        metrics = Metrics()
        metrics.add("x", values, reduce="distribution")
        return metrics

    def by_ddsketch() -> float:
        sketch = DDSketch(relative_accuracy=0.01)
        for number in numbers:
            sketch.add(number)
        return sketch.get_quantile_value(0.99)

    contenders = {
        "numpy": lambda: np.quantile(values, 0.99, method="inverted_cdf"),
        "ddsketch": by_ddsketch,
        "dataproto": lambda: recorded().quantile("x", 0.99),
    }
    exact, *estimates = (job() for job in contenders.values())
    if not np.allclose(estimates, exact, rtol=0.01):
        raise AssertionError(f"The quantiles {estimates} are not within 1% of {exact}")
    show(job := "distribution of a million values", times := race(contenders, 5))
    target(f"{job}, speed over ddsketch", times["ddsketch"] / times["dataproto"], least=20)
    target(f"{job}, kB when sent", len(pickle.dumps(recorded())) / 1000, most=40)


def masked(rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(rows, width), torch.arange(width) < torch.randint(width, (rows, 1))


def run() -> None:
    released = released_metrics()
    compare("add of a number", 0.5, None, least=10)
    compare_with_release("add of a number", released, 0.5, None)
    for rows, width in ((16, 256), (256, 2048)):
        job, given = f"add of a masked {rows} x {width} tensor", masked(rows, width)
        compare(job, *given, least=1)
        compare_with_release(job, released, *given)
    labels("by= of 256 rewards", torch.rand(256), None)
    labels("by= of 4,096 rewards", torch.rand(4096), None, most=None)
    for rows, width in ((64, 256), (256, 2048)):
        labels(f"by= of a masked {rows} x {width} tensor", *masked(rows, width))
    distribution()
    large_distribution()
    on_a_device()
