"""Where a stream is: as the dict of `state_dict`, and as the folder of `save`."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dataproto import DataProto, DataProtoError, transit

STATE_VERSION = 1
FOLDER_VERSION = 2
_INDEX = "stream.json"
COUNTS = "batches", "started", "delivered", "rejected", "rejected_in_a_row"


class State(NamedTuple):
    """A `state_dict` that has been checked."""

    settings: Any
    counts: dict[str, int]
    pending: set[int]
    results: dict[int, tuple[Any, int]]  # each finished unit's batch and staleness
    failures: dict[int, tuple[int, str]]  # each failed unit's earlier tries, and its error

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "State":
        try:
            if state["version"] != STATE_VERSION:
                raise ValueError(f"its version is {state['version']!r}, not {STATE_VERSION}")
            counts = {name: _count(name, int(state[name])) for name in COUNTS}
            staleness = dict(state.get("staleness", ()))
            results = {
                int(number): (batch, _count("A staleness", staleness[int(number)]))
                for number, batch in state.get("results", {}).items()
            }
            pending = {_count("A pending unit", number) for number in state["pending"]}
            failures = {
                number: (_count("A unit's tries", tries), str(problem))
                for number, tries, problem in state.get("failures", ())
                if number in pending - results.keys()
            }
            saved = cls(state["settings"], counts, pending | results.keys(), results, failures)
            saved._check()
            return saved
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise DataProtoError(
                f"Cannot load this as a Stream's state_dict(): {error!r}."
            ) from error

    def _check(self) -> None:
        started = self.counts["started"]
        if started != self.counts["delivered"] + self.counts["rejected"] + len(self.pending):
            raise ValueError("its counts do not add up")
        if unstarted := [number for number in self.pending if not 0 <= number < started]:
            raise ValueError(f"unit {unstarted[0]} is pending, but was never started")
        bound = self.settings.get("max_staleness", math.inf)
        if any(staleness > bound for _, staleness in self.results.values()):
            raise ValueError("a unit is staler than max_staleness")


def _count(name: str, value: Any) -> int:
    return transit.whole_number(name, value, 0)


def write_folder(folder: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """The units go to a new subfolder. Replacing the index, in one step, then makes it current."""
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    older = [path for path in root.iterdir() if re.fullmatch(r"stream-units-\d+", path.name)]
    units = next(p for n in itertools.count() if (p := root / f"stream-units-{n}") not in older)
    index = {"folder_version": FOLDER_VERSION, "units": units.name, **state}
    index["results"] = sorted(state["results"])
    with transit.replacing(units) as scratch:
        scratch.mkdir()
        for number, batch in state["results"].items():
            batch = batch if isinstance(batch, DataProto) else DataProto.from_tensordict(batch)
            batch.save_to_disk(scratch / f"{number}.safetensors")
        index["files"] = {path.name: _digest_of(path) for path in sorted(scratch.iterdir())}
    with transit.replacing(root / _INDEX) as scratch:
        scratch.write_text(json.dumps(index | {"sha256": _digest(index)}))
    for path in older:
        transit.remove(path)


def read_folder(folder: str | os.PathLike[str], allow_pickle: bool) -> dict[str, Any]:
    path = Path(folder, _INDEX)
    try:
        index = json.loads(path.read_bytes())
        if (version := index["folder_version"]) > FOLDER_VERSION:
            raise DataProtoError(f"{path} has the newer version {version}. Upgrade dataproto.")
        if version != 1 or "sha256" in index:  # Version 1 has no checksums.
            if index.pop("sha256") != _digest(index):
                raise ValueError("its checksum does not match")
        units = path.with_name(index["units"])
        files = {int(n): units / f"{int(n)}.safetensors" for n in index["results"]}
    except DataProtoError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise DataProtoError(f"{folder} holds no saved stream: it has no {_INDEX}.") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataProtoError(f"{path} is damaged: {error!r}.") from error
    if missing := [file for file in files.values() if not file.is_file()]:
        raise DataProtoError(f"The saved stream is damaged: {missing[0]} is missing.")
    for file in files.values() if version > 1 else ():
        if _digest_of(file) != index["files"].get(file.name):
            raise DataProtoError(f"The saved stream is damaged: {file} is not as it was saved.")
    results = {n: DataProto.load_from_disk(file, allow_pickle) for n, file in files.items()}
    return index | {"results": results}


def _digest(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index).encode()).hexdigest()


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
