"""The driver's end of each part: a group's `STATE` method, the driver's objects, or a stream."""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from controller.call.spec import spec_of
from controller.call.submit import result_of, submit
from controller.checkpoints import checksums, loading, plan, saving
from controller.checkpoints.entries import Rank
from controller.checkpoints.folder import Saved
from controller.control.thread import CONTROL
from controller.control.waiting import Wait
from controller.dispatch.lists import ByRank
from controller.dispatch.mode import Options
from controller.errors import add_context
from controller.method import Method
from controller.scheduling.records import Replay
from controller.scheduling.workers import WorkerState
from controller.stream import Stream
from controller.stream.state import State, read_folder
from controller.worker import Worker
from dataproto import DataProtoError

Load = Callable[[], None]
Phase = Callable[..., Any]  # a function of `saving` or `loading`, which takes a `Rank` first

_CONTENTS = "contents.json"


class Part(ABC):
    def begin(self, scratch: Path) -> None:
        """The run starts with no checkpoint. Raise now what its first save would."""
        return

    @abstractmethod
    def save(self, folder: Path) -> dict[str, str]:
        """Write the state to a new folder. Returns the checksums of its files."""

    @abstractmethod
    def prepare(self, saved: Saved, name: str) -> Load:
        """Raise unless the part can be loaded. Nothing changes until the result is called."""


class StreamPart(Part):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def save(self, folder: Path) -> dict[str, str]:
        self._stream.save(folder)
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")]
        return checksums.of_files(folder, files)

    def prepare(self, saved: Saved, name: str) -> Load:
        checksums.verify(saved.path / name, saved.files[name])
        state = read_folder(saved.path / name, allow_pickle=True)
        if State.of(state).settings != self._stream.state_dict()["settings"]:
            state |= {"results": {}, "failures": []}  # They could be too stale, so they start anew.
        return functools.partial(self._stream.load_state_dict, state)


class _RanksPart(Part):
    size: int

    @abstractmethod
    def _ask(self, phase: Phase, *by_rank: Sequence[Any], replay: Replay = False) -> list[Any]:
        """Run a phase on every rank. Each argument has an item for each rank."""

    def begin(self, scratch: Path) -> None:
        self._ask(loading.begin, self._each(scratch), replay="never")

    def save(self, folder: Path) -> dict[str, str]:
        folder.mkdir()
        held = self._ask(saving.survey, self._each(folder))
        tasks = plan.tasks_for(held)
        written = self._ask(saving.write, self._each(folder), tasks, [*map(set, held)])
        contents = plan.contents_of(tasks, [each.pickles for each in written])
        (folder / _CONTENTS).write_text(json.dumps(contents._asdict()))
        files = checksums.of_files(folder, [_CONTENTS])
        if receipts := [each.receipt for each in written if each.receipt]:
            on_the_first = [receipts, *[()] * (self.size - 1)]
            files |= self._ask(saving.finish, self._each(folder), on_the_first)[0]
        return files | {name: checksum for each in written for name, checksum in each.files.items()}

    def prepare(self, saved: Saved, name: str) -> Load:
        folder, files = saved.path / name, saved.files[name]
        checksums.verify(folder, {_CONTENTS: files[_CONTENTS]})
        contents = plan.Contents(**json.loads((folder / _CONTENTS).read_bytes()))
        # The large files come first, in the order of their writers, so each rank gets its share.
        names = sorted(files, key=lambda name: (not name.endswith(".distcp"), len(name), name))
        shares = [{n: files[n] for n in names[rank :: self.size]} for rank in range(self.size)]
        self._ask(loading.verify, self._each(folder), self._each(saved.manifest), shares)
        checked = self._ask(loading.check, self._each(folder), self._each(contents))
        held = {name for each in checked for name in each.names}
        if extra := [name for name in contents.versions if name not in held]:
            raise DataProtoError(
                f"The checkpoint also has {extra[0]!r}, which would be lost. Return the objects "
                "that were saved, under the same names."
            )
        arguments = folder, contents, saved.step, all(each.is_as_saved for each in checked)

        def load() -> None:
            self._ask(loading.load, *map(self._each, arguments), replay="never")

        return load

    def _each(self, value: Any) -> list[Any]:
        return [value] * self.size


class DriverPart(_RanksPart):
    size = 1

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._rank = Rank(0, 1, lambda: objects)

    def _ask(self, phase: Phase, *by_rank: Sequence[Any], replay: Replay = False) -> list[Any]:
        return [phase(self._rank, *(each[0] for each in by_rank))]


class GroupPart(_RanksPart):
    """The phases that set the state have `replay="never"`.

    So a lost worker is not replaced by a blank one, and after `restart()`, calls with a batch raise
    until the run has been resumed.
    """

    def __init__(self, method: Method[..., Any]) -> None:
        self._group, self._rules = method._group, method._spec.rules
        self._scheduler = method._group._runtime.scheduler
        if self._scheduler.group.replicas is not None:
            raise DataProtoError(
                f"{self._scheduler.group.name} has replicas, which come and go, so it has no state "
                "of its own to save. Save the learner, and send its weights with replay=True."
            )
        self.size = self._scheduler.world_size
        self._workers: list[WorkerState] | None = None  # those that last had the run's state

    def wait(self) -> None:
        """Until the group's earlier calls have ended, async pieces too."""
        calls = CONTROL.ask(self._scheduler.schedule.awaited_by_close)
        Wait([[each.recipient for each in calls]]).block()

    def save(self, folder: Path) -> dict[str, str]:
        self._workers = self._workers or self._present_workers()
        files = super().save(folder)
        if self._workers != self._present_workers():
            raise DataProtoError(
                f"{self._scheduler.group.name} has new workers, which lack the state of the run. "
                "Call resume() before the next save."
            )
        return files

    def _ask(self, phase: Phase, *by_rank: Sequence[Any], replay: Replay = False) -> list[Any]:
        workers = self._present_workers()
        name = "Checkpoints.resume" if phase.__module__ == loading.__name__ else "Checkpoints.save"
        # A load that raises has to fail its call, so that later calls do not run on half a state.
        run = _run if phase is loading.load else _run_or_refuse
        function = functools.partial(run, self._rules.method, phase)
        spec = spec_of(self._rules.role, name, Options(ByRank(), replay=replay), function=function)
        call = submit(self._scheduler, spec, dict(enumerate(by_rank)), self._group)
        results = result_of(call).fetch()
        for rank, result in enumerate(results):
            if isinstance(result, Exception):
                if type(result) is DataProtoError:
                    add_context(result, f"On rank {rank} of {self._scheduler.group.name}")
                raise result
        if replay:
            self._workers = workers
        return results

    def _present_workers(self) -> list[WorkerState]:
        return CONTROL.ask(self._scheduler.schedule.workers.copy)


def _run(method: str, phase: Phase, worker: Worker, *args: Any) -> Any:
    return phase(Rank(worker.rank, worker.world_size, getattr(worker, method)), *args)


def _run_or_refuse(method: str, phase: Phase, worker: Worker, *args: Any) -> Any:
    """An error is the result, so that the call ends only when every rank has stopped writing."""
    try:
        return _run(method, phase, worker, *args)
    except (DataProtoError, OSError) as error:
        return error
