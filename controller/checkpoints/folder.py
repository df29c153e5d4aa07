"""A folder of checkpoints. Whenever its writer is killed, every step in it is whole.

| in the folder     | is                                                                      |
| ----------------- | ----------------------------------------------------------------------- |
| `step-N`          | a checkpoint, whose `checkpoint.json` has the checksums of its files    |
| `step-N.new`      | the same, just written: it takes the place of all the steps from N on   |
| `.*.partial`      | something that is being written or removed, and does not count          |
| `start.json`      | where the logs ended when the run began, until its first checkpoint     |
| `.lock`           | what the writing process holds                                          |
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from controller.checkpoints import checksums
from controller.checkpoints.checksums import Damaged
from dataproto import DataProtoError, transit

VERSION = 1
_MANIFEST, _START = "checkpoint.json", "start.json"
_STEP = re.compile(r"step-(0|[1-9][0-9]*)(\.new)?")
_LEFTOVER = re.compile(r"\.(step-\d+|start)\b.*\.partial")


class Saved(NamedTuple):
    """One checkpoint, as its manifest describes it."""

    path: Path
    step: int
    tags: list[str]
    parts: dict[str, str]  # the kind of each, by name
    files: dict[str, dict[str, str]]  # by subfolder, each with its checksum

    @property
    def manifest(self) -> Path:
        return self.path / _MANIFEST

    def write(self) -> None:
        _write_json(self.manifest, {name: getattr(self, name) for name in self._fields[1:]})


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    def steps(self) -> dict[int, Path]:
        """Oldest first."""
        settled, new = self._listing()
        kept = {step: path for step, path in settled.items() if not new or step < min(new)}
        return dict(sorted((kept | new).items()))

    def read(self, step: int) -> Saved:
        path = self.steps()[step]
        saved = Saved(path, **_read_json(path / _MANIFEST))
        if saved.step != step:
            raise Damaged(f"{saved.manifest} is that of step {saved.step}")
        return saved

    def claim(self) -> None:
        """Keep other processes out, and finish what a killed one has left."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = self._lock_file()
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES):  # It can still be resumed from.
                return
            raise
        try:
            fcntl.lockf(
                lock, fcntl.LOCK_EX | fcntl.LOCK_NB
            )  # Unlike flock's, no child inherits it.
        except (BlockingIOError, PermissionError):
            raise DataProtoError(
                f"Another process is writing checkpoints to {self.path}. Stop it, or give this run "
                "a folder of its own."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        for path in list(self.path.iterdir()):
            if _LEFTOVER.fullmatch(path.name):
                transit.remove(path)
        self._settle()

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """A folder to fill. If the block ends well, it replaces all the steps from `step` on."""
        with transit.replacing(self.path / f"step-{step}.new") as scratch:
            scratch.mkdir()
            yield scratch
        self._settle()
        (self.path / _START).unlink(missing_ok=True)

    def prune(self, keep: int) -> None:
        """A step that cannot be read stays, since a tag may name it."""
        named: set[str] = set()
        for age, step in enumerate(reversed(self.steps())):
            with contextlib.suppress(DataProtoError):
                saved = self.read(step)
                if age >= keep and named.issuperset(saved.tags):
                    _discard(saved.path)
                named.update(saved.tags)

    @contextlib.contextmanager
    def probe(self) -> Iterator[Path]:
        """A new folder. A rank that sees it shares this one, and has not just its own copy."""
        (path := self.path / f".start.{os.urandom(4).hex()}.partial").mkdir()
        try:
            yield path
        finally:
            transit.remove(path)

    def first_states(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """The states that an earlier run left here under these names. Others are left now."""
        path = self.path / _START
        first = {**states, **(_read_json(path)["states"] if path.exists() else {})}
        with transit.replacing(path) as scratch:
            _write_json(scratch, {"states": first})
        return {name: first[name] for name in states}

    def _lock_file(self) -> int:
        path = self.path / ".lock"
        with contextlib.suppress(FileNotFoundError):  # The folder may have been made anew.
            if self._lock is not None and os.path.samestat(os.fstat(self._lock), path.stat()):
                return self._lock
        self._lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._lock).atexit = False
        return self._lock

    def _listing(self) -> tuple[dict[int, Path], dict[int, Path]]:
        """The steps that have their final names, and the one that is new, if any is."""
        settled, new = dict[int, Path](), dict[int, Path]()
        for path in self.path.iterdir() if self.path.is_dir() else ():
            if found := _STEP.fullmatch(path.name):
                (new if found[2] else settled)[int(found[1])] = path
        return settled, new

    def _settle(self) -> None:
        settled, new = self._listing()
        for step, path in new.items():
            for later in [each for each in settled if each >= step]:
                _discard(settled[later])
            path.rename(path.with_suffix(""))


_in_use: weakref.WeakValueDictionary[Path, Folder] = weakref.WeakValueDictionary()


def folder_at(path: Path) -> Folder:
    """A process has one for each path, since closing any copy of the lock's file releases it."""
    return _in_use.setdefault(path, Folder(path))


def _discard(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for a checkpoint."""
    transit.remove(path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    content = {"version": VERSION, **content}
    path.write_text(json.dumps(content | {"checksum": checksums.of_json(content)}, indent=1))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["version"] > VERSION
        is_sound = content.pop("checksum", None) == checksums.of_json(content)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{path} is missing") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        is_newer = is_sound = False
    if is_newer:
        raise DataProtoError(
            f"{path} has the newer version {content['version']}. Upgrade dataproto."
        )
    if not is_sound:
        raise Damaged(f"{path} has been cut short or changed")
    del content["version"]
    return content
