"""Interleaved timing, memory, and targets."""

import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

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
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    inner: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each contender's median seconds. They take turns in random order, so all meet one noise."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            job, start = contenders[name], clock()
            for _ in range(inner):
                job()
            times[name].append((clock() - start) / inner)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def show(job: str, times: Mapping[str, float], cold: Mapping[str, float] | None = None) -> None:
    figures = (
        f"{name} {seconds * 1e3:.4g} ms" + (f" (cold {cold[name] * 1e3:.4g})" if cold else "")
        for name, seconds in times.items()
    )
    print(f"{job}: {', '.join(figures)}", flush=True)


def target(
    name: str, value: float, least: float = float("-inf"), most: float = float("inf")
) -> None:
    holds = least <= value <= most
    bound = f"at least {least:g}" if most == float("inf") else f"at most {most:g}"
    print(f"    {'ok    ' if holds else 'MISSED'} {name}: {value:.2f} ({bound})", flush=True)
    if not holds:
        missed.append(name)


def reset_peak() -> int:
    """This process's resident bytes now, from which Linux counts its peak anew."""
    Path("/proc/self/clear_refs").write_text("5")
    return process_bytes("VmRSS")


def process_bytes(field: Literal["VmRSS", "VmHWM", "RssAnon"]) -> int:
    """This process's resident bytes, their peak, or those that it shares with no file."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
