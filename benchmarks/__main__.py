"""Runs every benchmark in a virtual environment that has verl, making it first if need be."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = ("startup", "calls", "memory", "container", "metrics", "growth")


def enter_verls_environment() -> None:
    home = ROOT / ".venv-verl"
    python = str(home / "bin" / "python")
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for wanted in (["torch==2.13.0"], ["verl==0.9.1", "torchmetrics", "-e", f"{ROOT}[report]"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        (home / "ready").touch()
    os.execv(python, [python, "-m", "benchmarks", *sys.argv[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--chart", default="benchmark.png", help="where to draw the calls")
    parser.add_argument("--cold", action="store_true", help="time calls on an unused object store")
    options = parser.parse_args()
    if importlib.util.find_spec("verl") is None:
        enter_verls_environment()
    from benchmarks import measuring

    for part in (part for part in PARTS if part in options.only):
        print(f"\n## {part}", flush=True)
        module = importlib.import_module(f"benchmarks.{part}")
        if part == "calls":
            measuring.draw(module.run(options.cold), options.chart)
        else:
            module.run()
    print(
        f"\nMissed: {'; '.join(measuring.missed)}" if measuring.missed else "\nEvery target holds."
    )
    sys.exit(bool(measuring.missed))


if __name__ == "__main__":
    main()
