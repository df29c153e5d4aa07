"""Runs every benchmark in a virtual environment with the peers, making it first if need be."""

import argparse
import importlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = (
    "step",
    "weights",
    "sharded_weights",
    "checkpoints",
    "hosts",
    "balance",
    "queue",
    "stream",
    "episodes",
    "replicas",
    "chat",
    "driver",
    "tracing",
    "startup",
    "calls",
    "memory",
    "container",
    "metrics",
    "micro_batches",
    "growth",
)
PEERS = ("verl==0.9.1", "TransferQueue==0.1.11", "torchmetrics", "ddsketch")


def has_peers() -> bool:
    try:
        return all(importlib.metadata.version(peer.partition("==")[0]) for peer in PEERS)
    except importlib.metadata.PackageNotFoundError:
        return False


def enter_the_peers_environment() -> None:
    home = ROOT / ".venv-verl"
    python, stamp = str(home / "bin" / "python"), home / "ready"
    if not stamp.exists() or stamp.read_text() != str(PEERS):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        project = ["ray==2.61.0", "-e", f"{ROOT}[report]"]
        for wanted in (["torch==2.13.0"], [*PEERS, *project]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(str(PEERS))
    os.execv(python, [python, "-m", "benchmarks", *sys.argv[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--chart",
        type=Path,
        default="benchmark.png",
        help="where to draw the step; the stream is drawn beside it, with -stream in its name",
    )
    parser.add_argument("--cold", action="store_true", help="never warm the store for `calls`")
    options = parser.parse_args()
    if not has_peers():
        enter_the_peers_environment()
    from benchmarks import charts, measuring

    for part in (part for part in PARTS if part in options.only):
        print(f"\n## {part}", flush=True)
        run = importlib.import_module(f"benchmarks.{part}").run
        if part == "step":
            charts.draw_step(run(), options.chart)
        elif part == "stream":
            charts.draw_stream(run(), options.chart.with_stem(f"{options.chart.stem}-stream"))
        elif part == "calls":
            run(options.cold)
        else:
            run()
    print(
        f"\nMissed: {'; '.join(measuring.missed)}" if measuring.missed else "\nEvery target holds."
    )
    sys.exit(bool(measuring.missed))


if __name__ == "__main__":
    main()
