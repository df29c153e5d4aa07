"""A run on disk: its settings, logs and checkpoints. `docs/training.md` has the layout."""

import dataclasses
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dataproto import DataProtoError
from trainers.config import Config

VERSION = 1
METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"

Files = dict[str, np.ndarray]  # as a role saves and loads them: each file's bytes, by its path


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: int | None = None

    def settings(self) -> dict[str, Any]:
        if not (self.path / "run.json").is_file():
            raise DataProtoError(f"{self.path} holds no run: it has no run.json.")
        return _read_versioned(self.path / "run.json")["config"]

    def is_new(self) -> bool:
        """Whether there is nothing to lose: at most a run that failed before its first step."""
        return all(
            path.name == "run.json" or (path.name in (METRICS, SAMPLES) and not path.stat().st_size)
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
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)

    def write_settings(self, config: Config) -> None:
        with _replacing(self.path / "run.json") as scratch:
            _write_versioned(scratch, {"config": dataclasses.asdict(config)})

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
                    records.append(record := json.loads(line))
                    record["step"] = int(record["step"])
            except (ValueError, TypeError, KeyError):
                if line.endswith(b"\n"):
                    raise DataProtoError(
                        f"{path}, line {number}: this is no logged step."
                    ) from None
        return records

    def append_log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))

    def rewind_logs(self, step: int) -> int:
        """Forget and count the steps logged after `step`, so that each ends up logged once."""
        dropped = {}
        for name in (METRICS, SAMPLES):
            records = self.read_log(name)
            kept = [record for record in records if record["step"] <= step]
            dropped[name] = len(records) - len(kept)
            with _replacing(self.path / name) as scratch:
                scratch.write_text("".join(json.dumps(record) + "\n" for record in kept))
        return dropped[METRICS]

    # Checkpoints

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def last_state(self) -> dict[str, Any] | None:
        steps = self._saved_steps()
        return _read_versioned(self.checkpoint(steps[-1]) / "state.json") if steps else None

    def role_files(self, step: int, role: str) -> Files:
        folder = self.checkpoint(step) / role
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): np.fromfile(path, np.uint8) for path in paths}

    def save(self, state: dict[str, Any], roles: Mapping[str, Callable[[], Files]]) -> None:
        """Add a checkpoint, then drop the earlier ones but the best step's."""
        target = self.checkpoint(state["step"])
        target.parent.mkdir(exist_ok=True)
        try:
            with _replacing(target) as scratch:
                for role, files in roles.items():
                    write_files(scratch / role, files())
                _write_versioned(scratch / "state.json", state)
        except TimeoutError:  # a worker's, though Python counts it as an OSError
            raise
        except OSError as error:
            raise DataProtoError(
                f"Cannot write {target}: {error.strerror}. Earlier checkpoints are whole; "
                "make room, and run again with --resume."
            ) from error
        for step in set(self._saved_steps()) - {state["step"], state["best_step"]}:
            old = self.checkpoint(step)
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")), ignore_errors=True)

    def _saved_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name) for name in names if name.isdecimal())


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.data)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `target` once it is all on the disk."""
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
        yield Path(scratch, target.name)
        for path in Path(scratch).rglob("*"):
            _sync(path)
        Path(scratch, target.name).replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_versioned(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": VERSION, **content}))


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DataProtoError(f"{path} is damaged: {error!r}.") from None
    if is_newer:
        raise DataProtoError(
            f"{path} has the newer version {content['version']}. Upgrade dataproto."
        )
    return content
