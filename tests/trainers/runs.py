import json
import sys

from trainers.cli import main

COMMAND = [sys.executable, "-m", "trainers"]
SMALL = {"batch_size": 16, "checkpoint_every": 2, "validate_every": 3}


def write_config(path, **settings):
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return str(path)


def train(out, *options, **settings):
    """Run the command in this process, on the local backend. Returns its exit code."""
    config = write_config(out.with_suffix(".toml"), **settings)
    return main(
        ["train", "--backend", "local", "--out", str(out), "--config", config, *map(str, options)]
    )


def log_of(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=int) for line in lines]  # int() refuses NaN.


def without_times(out):
    timed = ("time/", "lag/", "rank_time/", "tokens/per_second", "stream/wait")
    return [{k: v for k, v in row.items() if not k.startswith(timed)} for row in log_of(out)]


def gain(out):
    rewards = [row["reward/mean"] for row in log_of(out)]
    return (sum(rewards[-3:]) - sum(rewards[:3])) / 3
