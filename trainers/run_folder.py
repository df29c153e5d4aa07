"""A run on disk: its settings, logs and checkpoints. `dataproto report --help` has the layout."""

import dataclasses
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dataproto import DataProtoError, atomic
from trainers.config import Config

VERSION = 3
METRICS, SAMPLES, TRACE = "metrics.jsonl", "samples.jsonl", "trace.json"
STREAM = "stream"  # in a checkpoint
_STATE_KEYS = {
    "step",
    "logged_step",
    "best_step",
    "prompts",
    "interval",
    "tracker",
}  # in any version
# What a run that fails before its first step may leave, beside empty logs.
_BEFORE_A_STEP = ("run.json", ".*.json.*.partial", ".*.jsonl.*.partial")
_DASHBOARDS = ("tensorboard", "wandb", "wandb.json")

Files = dict[str, np.ndarray]  # as a role saves and loads them: each file's bytes, by its path


class _Damaged(DataProtoError):
    """A file of the run is not as it was written."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: int | None = None

    def settings(self) -> dict[str, Any]:
        if not (self.path / "run.json").is_file():
            raise DataProtoError(f"{self.path} holds no run: it has no run.json.")
        if not isinstance(settings := _read_versioned(self.path / "run.json").get("config"), dict):
            raise DataProtoError(f"{self.path / 'run.json'} is damaged: it has no settings.")
        return settings

    def is_new(self) -> bool:
        """Whether there is nothing to lose: at most a run that failed before its first step."""
        is_run = (self.path / "run.json").is_file()
        return all(
            any(map(path.match, _BEFORE_A_STEP))
            or (is_run and path.name in _DASHBOARDS)
            or (path.name in (METRICS, SAMPLES) and not path.stat().st_size)
            for path in (self.path.iterdir() if self.path.exists() else ())
        )

    def claim(self) -> None:
        """Take the folder for this process."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataProtoError(f"Another run is writing to {self.path}. Wait for it.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        for leftover in list(self.path.rglob(".*.partial")):
            atomic.remove(leftover)

    def write_settings(self, config: Config) -> None:
        self.write_note("run.json", {"config": dataclasses.asdict(config)})

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    # Logs

    def read_log(self, name: str) -> list[dict[str, Any]]:
        """The lines, but for a last one that is still being written, or that a crash cut."""
        path, records = self.path / name, []
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    record = json.loads(line)
                    records.append(record | {"step": int(record["step"])})
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                if line.endswith(b"\n"):
                    raise DataProtoError(
                        f"{path}, line {number}: this is no logged step."
                    ) from None
        return records

    def append_log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))

    def log_lengths(self) -> dict[str, int]:
        return {name: (self.path / name).read_bytes().count(b"\n") for name in (METRICS, SAMPLES)}

    def rewind_logs(self, step: int) -> list[int]:
        """Forget and return the steps logged after `step`, so that each ends up logged once."""
        logs = {name: self.read_log(name) for name in (METRICS, SAMPLES)}
        for name, records in logs.items():
            kept = [record for record in records if record["step"] <= step]
            with atomic.replacing(self.path / name) as scratch:
                scratch.write_text("".join(json.dumps(record) + "\n" for record in kept))
        return [record["step"] for record in logs[METRICS] if record["step"] > step]

    def read_note(self, name: str) -> dict[str, Any]:
        """A small JSON file that a rewind leaves alone; empty if there is none."""
        return _read_versioned(self.path / name) if (self.path / name).exists() else {}

    def write_note(self, name: str, content: dict[str, Any]) -> None:
        with atomic.replacing(self.path / name) as scratch:
            _write_versioned(scratch, content)

    def replacing(self, name: str) -> AbstractContextManager[Path]:
        """A path to write to, which becomes the file `name` if the block ends well."""
        return atomic.replacing(self.path / name)

    # Checkpoints

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def last_state(self) -> dict[str, Any] | None:
        """The state in the last checkpoint, once all its files have been checked."""
        steps = self._saved_steps()
        try:
            return self._state(steps[-1]) if steps else None
        except _Damaged as error:
            raise DataProtoError(
                f"The last checkpoint is damaged: {error} Put back a whole copy, or "
                f"{self._way_back(steps)}."
            ) from None

    def role_files(self, step: int, role: str) -> Files:
        folder = self.checkpoint(step) / role
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): np.fromfile(path, np.uint8) for path in paths}

    def save(
        self,
        state: dict[str, Any],
        roles: Mapping[str, Callable[[], Files]],
        save_stream: Callable[[Path], None],
    ) -> None:
        """Add a checkpoint, then drop the earlier ones but the best step's."""
        target = self.checkpoint(state["step"])
        target.parent.mkdir(exist_ok=True)
        try:
            with atomic.replacing(target) as scratch:
                for role, files in roles.items():
                    write_files(scratch / role, files())
                save_stream(scratch / STREAM)
                state = {**state, "files": _checksums(scratch)}
                _write_versioned(scratch / "state.json", {**state, "checksum": _checksum(state)})
        except TimeoutError:  # a worker's, though Python counts it as an OSError
            raise
        except OSError as error:
            raise DataProtoError(
                f"Cannot write {target}: {error.strerror or error}. Earlier checkpoints are whole; "
                "make room, and run again with --resume."
            ) from error
        for step in set(self._saved_steps()) - {state["step"], state["best_step"]}:
            old = self.checkpoint(step)
            atomic.remove(old.rename(old.with_name(f".{old.name}.partial")))

    def _state(self, step: int) -> dict[str, Any]:
        folder = self.checkpoint(step)
        if not (folder / "state.json").is_file():
            raise _Damaged(f"{folder / 'state.json'} is missing.")
        state = _read_versioned(folder / "state.json")
        if _STATE_KEYS - state.keys() or state["step"] != step:
            raise _Damaged(f"{folder / 'state.json'} is not the state of step {step}.")
        if state["version"] > 1 or "checksum" in state:
            if state.get("checksum") != _checksum(state):
                raise _Damaged(f"{folder / 'state.json'} does not match its checksum.")
            found = _checksums(folder)
            for name, checksum in state["files"].items():
                if found.get(name) != checksum:
                    raise _Damaged(f"{folder / name} is missing or does not match its checksum.")
        return state

    def _way_back(self, steps: list[int]) -> str:
        for index in reversed(range(len(steps) - 1)):
            with suppress(_Damaged):
                self._state(steps[index])
                later = " and ".join(str(self.checkpoint(step)) for step in steps[index + 1 :])
                return f"remove {later} to resume from step {steps[index]}, which is whole"
        return "start a new run, since no earlier checkpoint is whole"

    def _saved_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name) for name in names if name.isdecimal())


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.data)


def _checksums(folder: Path) -> dict[str, str]:
    found = {}
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        with path.open("rb") as file:
            found[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _checksum(state: dict[str, Any]) -> str:
    content = {key: state[key] for key in state if key not in ("version", "checksum")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write_versioned(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": VERSION, **content}))


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["version"] > VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _Damaged(f"{path} is damaged: {error!r}.") from None
    if is_newer:
        raise DataProtoError(
            f"{path} has the newer version {content['version']}. Upgrade dataproto."
        )
    return content
