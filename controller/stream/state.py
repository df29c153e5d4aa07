"""Where a stream is: as the dict of `state_dict`, and as the folder of `save`."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dataproto import DataProto, DataProtoError, transit

STATE_VERSION = 1
FOLDER_VERSION = 1
_INDEX = "stream.json"
_COUNTS = "batches", "started", "delivered", "rejected", "rejected_in_a_row"


class State(NamedTuple):
    """A `state_dict` that has been checked."""

    settings: Any
    counts: list[int]  # in the order of `_COUNTS`
    results: dict[int, tuple[Any, int]]  # each finished unit's batch and staleness
    to_restart: list[int]

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "State":
        try:
            if state["version"] != STATE_VERSION:
                raise ValueError(f"its version is {state['version']}, not {STATE_VERSION}")
            counts = [transit.whole_number(name, int(state[name]), 0) for name in _COUNTS]
            _, started, delivered, rejected, _ = counts
            pending = {transit.whole_number("A pending unit", n, 0) for n in state["pending"]}
            staleness = dict(state.get("staleness", ()))
            results = {
                int(n): (batch, transit.whole_number("A staleness", staleness[int(n)], 0))
                for n, batch in state.get("results", {}).items()
            }
            pending |= results.keys()
            if started != delivered + rejected + len(pending):
                raise ValueError("its counts do not add up")
            if unstarted := [number for number in pending if not 0 <= number < started]:
                raise ValueError(f"unit {unstarted[0]} is pending, but was never started")
            return cls(state["settings"], counts, results, sorted(pending - results.keys()))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataProtoError(
                f"Cannot load this as a Stream's state_dict(): {error!r}."
            ) from error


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
    with transit.replacing(root / _INDEX) as scratch:
        scratch.write_text(json.dumps(index))
    for path in older:
        transit.remove(path)


def read_folder(folder: str | os.PathLike[str], allow_pickle: bool) -> dict[str, Any]:
    path = Path(folder, _INDEX)
    try:
        index = json.loads(path.read_bytes())
        if (version := index["folder_version"]) > FOLDER_VERSION:
            raise DataProtoError(f"{path} has the newer version {version}. Upgrade dataproto.")
        units = path.with_name(index["units"])
        files = {int(n): units / f"{int(n)}.safetensors" for n in index["results"]}
    except DataProtoError:
        raise
    except FileNotFoundError:
        raise DataProtoError(f"{folder} holds no saved stream: it has no {_INDEX}.") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataProtoError(f"{path} is damaged: {error!r}.") from error
    if missing := [file for file in files.values() if not file.is_file()]:
        raise DataProtoError(f"The saved stream is damaged: {missing[0]} is missing.")
    results = {n: DataProto.load_from_disk(file, allow_pickle) for n, file in files.items()}
    return index | {"results": results}
