"""Interleaved timing, targets, and the chart."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

missed: list[str] = []


def columns(rows: int, width: int) -> dict[str, torch.Tensor]:
    """A PPO batch: 134 MB at 1,024 rows by 4,096."""
    generator = torch.Generator().manual_seed(0)
    widths = {
        "input_ids": width,
        "attention_mask": width,
        "position_ids": width,
        "responses": width // 2,
    }
    whole = {k: torch.randint(50_000, (rows, w), generator=generator) for k, w in widths.items()}
    floats = {k: torch.rand(rows, width // 2, generator=generator) for k in ("log_probs", "values")}
    return whole | floats


def race(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, inner: int = 1
) -> dict[str, float]:
    """Each contender's median seconds. They take turns in random order, so all meet one noise."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            job, start = contenders[name], time.perf_counter()
            for _ in range(inner):
                job()
            times[name].append((time.perf_counter() - start) / inner)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def show(job: str, times: Mapping[str, float]) -> None:
    print(
        f"{job}: " + ", ".join(f"{name} {t * 1e3:.4g} ms" for name, t in times.items()), flush=True
    )


def target(
    name: str, value: float, least: float = float("-inf"), most: float = float("inf")
) -> None:
    holds = least <= value <= most
    bound = f"at least {least:g}" if most == float("inf") else f"at most {most:g}"
    print(f"    {'ok    ' if holds else 'MISSED'} {name}: {value:.2f} ({bound})", flush=True)
    if not holds:
        missed.append(name)


def draw(results: Mapping[str, Mapping[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 4.6), layout="tight")
    for axes, (job, times) in zip(figure.subplots(2, 2).flat, results.items()):
        colors = ["C0" if name == "dataproto" else "silver" for name in times]
        bars = axes.barh(list(times), [seconds * 1e3 for seconds in times.values()], color=colors)
        axes.bar_label(
            bars, fmt=lambda ms: f"{ms:,.0f} ms" if ms > 20 else f"{ms:.1f} ms", padding=3
        )
        axes.set(title=job, xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
