"""The `dataproto` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import dataclasses
import json
import math
import os
import reprlib
import signal
import sys
import time
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from trainers.config import CHOICES, PRETRAINED_DEFAULTS, Config
from trainers.help import PROMPT_FILES, RUN_FOLDER, SETTINGS, TRAINING

# Every setting is an option. These are the ones that need more than their type and their help.
_SPELLED: dict[str, dict[str, Any]] = {
    "model": {"metavar": "NAME_OR_DIR"},
    "prompts": {"metavar": "FILE"},
    "validation_prompts": {"metavar": "FILE"},
    "prompt_key": {"action": "append", "type": str, "metavar": "NAME"},
    "reward": {"metavar": "FILE.py:FUNCTION"},
}
_EXTRAS = {"matplotlib": "report", "pyarrow": "parquet"}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return _run(options)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Let Ray's processes be ended in peace.
        print("dataproto: interrupted", file=sys.stderr)
        return 130


def _run(options: argparse.Namespace) -> int:
    from controller import ResourceError, WorkerError
    from dataproto import DataProtoError

    try:
        options.run(options)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except WorkerError as error:
        # A worker's traceback helps with a fault, but not with bad input.
        message = str(error.__cause__ if isinstance(error.__cause__, DataProtoError) else error)
    except ImportError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        message = (
            f"This needs {error.name}, which cannot be imported ({error}). Install the extra "
            f"{extra!r}: run pip install '.[{extra}]' in a clone of dataproto."
        )
    except MemoryError:
        message = "Out of memory. Lower batch_size or response_tokens, or give a smaller file."
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (DataProtoError, ResourceError) as error:
        message = str(error)
    print(f"dataproto: error: {message}", file=sys.stderr)
    return 1


def _train(options: argparse.Namespace) -> None:
    from dataproto import DataProtoError
    from trainers.loop import train
    from trainers.run_folder import RunFolder
    from trainers.settings import make_config, read_toml

    given = read_toml(options.config) if options.config else {}
    given |= {
        name: value for name in vars(Config()) if (value := getattr(options, name)) is not None
    }
    if options.resume and not options.out:
        raise DataProtoError("--resume needs --out, the folder of the run to carry on.")
    folder = RunFolder(options.out or time.strftime("runs/%Y%m%d-%H%M%S"))
    if not options.resume and not folder.is_new():
        raise DataProtoError(
            f"{folder.path} is not empty. Add --resume to carry its run on, or give another --out."
        )
    train(make_config(given, folder.settings() if options.resume else None), folder)


def _prompts(options: argparse.Namespace) -> None:
    from trainers.prompts import read_prompts

    for row in read_prompts(options.file, options.prompt_key).values():
        line = json.dumps(_strict(row), ensure_ascii=False, default=str)
        is_safe = line.isprintable() and sys.stdout.encoding.lower() == "utf-8"
        print(line if is_safe else json.dumps(_strict(row), default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are printed as the logs spell them."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _report(options: argparse.Namespace) -> None:
    from trainers.report import write_report
    from trainers.run_folder import RunFolder

    print(write_report(RunFolder(options.dir)))


def _inspect(options: argparse.Namespace) -> None:
    from dataproto import DataProto, DataProtoError, reduce_metrics

    try:
        batch = DataProto.load_from_disk(options.file, options.allow_pickle)
    except DataProtoError as error:
        raise DataProtoError(str(error).replace("allow_pickle=True", "--allow-pickle")) from None
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    sections: dict[str, Any] = {
        "meta_info": batch.meta_info,
        "metrics": reduce_metrics(batch.metrics),
    }
    for number, row in enumerate(batch[: max(options.rows, 0)]):
        tensors = () if row.batch is None else row.batch.items(True, leaves_only=True)
        sections[f"row {number}"] = {**dict(tensors), **row.non_tensor_batch}
    lines = repr(batch).split("\n")
    for title, values in sections.items():
        lines += ["", title] if values else []
        for key, value in values.items():
            if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
                value = value.astype(str)  # tolist() would give nanoseconds.
            plain = value.tolist() if hasattr(value, "tolist") else value
            lines.append(f"  {key}: {short.repr(plain)}")
    # A stranger's column name must not reach the terminal as a control sequence.
    print("\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines))


def _option(setting: dataclasses.Field) -> dict[str, Any]:
    """The arguments of `add_argument` for a field of `Config`."""
    name = setting.name
    kind: Any = (typing.get_args(setting.type) or [setting.type])[0]  # int, of `int | None`
    with_model = (
        f"; with --model, {PRETRAINED_DEFAULTS[name]}" if name in PRETRAINED_DEFAULTS else ""
    )
    default = "" if setting.default is None else f" (default: {setting.default}{with_model})"
    option: dict[str, Any] = {"help": SETTINGS[name] + default}
    if kind is bool:
        option["action"] = argparse.BooleanOptionalAction
    elif name in CHOICES:
        option["choices"] = CHOICES[name]
    else:
        option |= {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "NAME")}
    return option | _SPELLED.get(name, {})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dataproto: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dataproto", description="Train with PPO or GRPO on Ray workers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, help: str, notes: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        added.epilog, added.formatter_class = notes, argparse.RawDescriptionHelpFormatter
        added.set_defaults(run=run)
        return added

    train = command("train", _train, "train a model; with no options, a built-in one", TRAINING)
    for setting in dataclasses.fields(Config):
        train.add_argument(f"--{setting.name.replace('_', '-')}", **_option(setting))
    train.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/DATE-TIME)")
    train.add_argument("--resume", action="store_true", help="carry on the run in --out")
    train.add_argument("--config", metavar="FILE.toml", help="any setting; an option here wins")
    prompts = command("prompts", _prompts, "print a file's rows as train reads them", PROMPT_FILES)
    prompts.add_argument("file")
    prompts.add_argument("--prompt-key", help=SETTINGS["prompt_key"], **_SPELLED["prompt_key"])
    report = command("report", _report, "write DIR/report.html", RUN_FOLDER)
    report.add_argument("dir", metavar="DIR")
    inspect = command("inspect", _inspect, "show a saved batch")
    inspect.add_argument("file")
    inspect.add_argument("--rows", type=int, default=3, metavar="N", help="default: 3")
    inspect.add_argument("--allow-pickle", action="store_true", help="let the file run code")
    return parser
