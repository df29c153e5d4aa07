"""`Checkpoints`: saves and resumes the parts of a run together."""

import os
from pathlib import Path
from typing import Any

from controller.call import scheduler as schedulers
from controller.call.submit import raise_unread, unread
from controller.checkpoints.checksums import Damaged
from controller.checkpoints.entries import can_be_saved
from controller.checkpoints.folder import Saved, folder_at
from controller.checkpoints.parts import DriverPart, GroupPart, Part, StreamPart
from controller.control import waiting
from controller.dispatch.state import LiveState
from controller.errors import WorkerError
from controller.method import Method
from controller.stream import Stream
from dataproto import DataProtoError, JsonlLogger
from dataproto.transit import whole_number

_DRIVER = "driver-state"  # No part can have this name.


class Checkpoints:
    """Checkpoints of a whole run, from which it goes on as the unbroken one does.

    They also hold the random generators of the driver and of each rank. Ranks write and read their
    own shards, and a run can resume on another number of them. Loading unpickles, so resume only
    from a folder that you trust.

    ```python
    checkpoints = Checkpoints("runs/agent", learner=learner.state, stream=stream)
    for step, batch in enumerate(stream, start=checkpoints.resume() + 1):
        learner.update(batch)
        checkpoints.save(step)
    ```

    An optimizer's state is saved by its parameters' names, without wrappers such as DDP and
    `torch.compile`. A `grad` that no optimizer has used yet is saved, but not the sums that FSDP2
    keeps to itself while its gradient sync is off. If a stream has another `batch_size`, `ahead` or
    `max_staleness`, the units that were under way start afresh.

    Step N is in the subfolder `step-N`, which you may copy or delete whole. Version 1 has:

    - `checkpoint.json`: the version, the step, its tags, and an XXH3 checksum of every other file.
      The checksums detect damage, and not tampering.
    - `GROUP/.metadata` and `GROUP/*.distcp`: the tensors. One that differs from an earlier rank's
      is under `rank-N`.
    - `GROUP/rank-N.pickle`: the rank's random generators, and all its state but the tensors.
    - `GROUP/contents.json`: which state differs by rank.
    - `driver-state/`: the same, for the driver's objects.
    - `STREAM/`: what `Stream.save` writes.

    Args:
        folder: Every rank must see it at the same path. From the first `resume` or `save`, other
            processes are kept out of it for as long as this object lives.
        keep: How many of the newest checkpoints stay, besides the tagged ones. None keeps all.
        parts: Each is a group's `Dispatch.STATE` method, a `Stream`, or an object of the driver's
            with `state_dict` and `load_state_dict`. A group with `replicas` cannot be a part.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = 2, **parts: Any) -> None:
        if "://" in os.fspath(folder):
            raise DataProtoError(
                f"Checkpoints go in a folder, not at {folder}. Mount that storage."
            )
        self._folder = folder_at(Path(folder).expanduser().resolve())
        self._keep = None if keep is None else whole_number("keep", keep, 1)
        self._kinds = {name: _kind_of(name, part) for name, part in parts.items()}
        streams, groups, objects = (
            {name: part for name, part in parts.items() if self._kinds[name] == kind}
            for kind in ("stream", "group", "object")
        )
        # Streams come first, since their units may change the other parts until they have ended.
        self._streams = {name: StreamPart(stream) for name, stream in streams.items()}
        self._groups = {name: GroupPart(method) for name, method in groups.items()}
        self._parts: dict[str, Part] = {
            **self._streams,
            **self._groups,
            _DRIVER: DriverPart(objects),
        }
        self._logs = {name: each for name, each in objects.items() if isinstance(each, JsonlLogger)}
        self._has_begun = False
        self._is_half_loaded = False
        self._resumed_from: int | None = None  # until the next save

    @property
    def steps(self) -> list[int]:
        """The steps whose checkpoints were written whole, oldest first."""
        return list(self._folder.steps())

    def save(self, step: int, tag: str | None = None) -> None:
        """Save the state after every earlier call, whole or not at all. It is then on disk.

        This waits for the units under way, and raises any call's failure that nobody has read.
        Saving the newest step again replaces it. An older step raises, unless the run was resumed
        from before it, and then the later ones go.

        A save that fills the disk raises, and leaves the earlier checkpoints as they were.

        Args:
            step: The number that `resume` will return.
            tag: A name for `resume`, such as "best". The checkpoint stays until the tag names
                another.
        """
        step = whole_number("step", step, 0)
        if not (tag is None or (isinstance(tag, str) and tag)):
            raise DataProtoError(f'A tag is a name, such as "best", not {tag!r}.')
        if self._is_half_loaded:
            raise DataProtoError("The last resume() stopped halfway. Call it again before a save.")
        waiting.refuse_to_block("save()")
        try:
            self._folder.claim()
            tags = sorted({*self._tags_to_inherit(step), *filter(None, [tag])})
            with self._folder.adding(step) as scratch:
                Saved(scratch, step, tags, self._kinds, self._write_parts(scratch)).write()
        except OSError as error:
            if isinstance(error, WorkerError):  # Python counts a timeout as an OSError.
                raise
            raise DataProtoError(
                f"Cannot save step {step} in {self._folder.path}: {error}. The folder still has "
                f"the steps {self.steps}. Make room or mend the storage, and save again."
            ) from error
        self._has_begun, self._resumed_from = True, None
        if self._keep is not None:
            self._folder.prune(self._keep)

    def resume(self, which: int | str | None = None) -> int:
        """Load a checkpoint into every part, and return its step.

        It also takes a running program back, as after a group's `restart()`. If the checkpoint is
        damaged or does not fit the parts, this raises before anything has changed.

        Args:
            which: A step or a tag. By default the newest, and if there is none, a new run begins at
                step 0. A run that has already begun raises then, since it cannot go back.
        """
        if not isinstance(which, str | None):
            which = whole_number("A step", which, 0)
        waiting.refuse_to_block("resume()")
        self._folder.claim()
        if which is None and not self.steps:
            self._begin()
            return 0
        step = self._step_of(which)
        try:
            saved = self._folder.read(step)
            self._check_parts(saved)
            loads = [part.prepare(saved, name) for name, part in self._parts.items()]
        except Damaged as error:
            raise self._damaged(step, error) from None
        self._has_begun = self._is_half_loaded = True
        for load in loads:
            load()
        self._is_half_loaded, self._resumed_from = False, step
        return step

    def _write_parts(self, scratch: Path) -> dict[str, dict[str, str]]:
        files = {name: stream.save(scratch / name) for name, stream in self._streams.items()}
        for group in self._groups.values():
            group.wait()
        # A call that has failed may have left some state half changed.
        raise_unread([call for each in schedulers.running.copy() for call in unread(each)])
        others = {name: part for name, part in self._parts.items() if name not in files}
        return files | {name: part.save(scratch / name) for name, part in others.items()}

    def _tags_to_inherit(self, step: int) -> list[str]:
        """Those of the checkpoint that this one repeats. It raises if `step` may not be saved."""
        if (newest := max(self.steps, default=None)) is None:
            return []
        has_gone_back = self._resumed_from is not None and self._resumed_from < step
        if step < newest and not has_gone_back:
            raise DataProtoError(
                f"Cannot save step {step}: {self._folder.path} has the later step {newest}. "
                "Call resume() to go on from there, or give a new run a folder of its own."
            )
        is_repeat = step == newest and not has_gone_back
        try:
            tags = self._folder.read(newest).tags  # This also refuses a newer format.
        except Damaged as error:
            if is_repeat:  # It may be another program's folder of the same name.
                raise self._damaged(step, error) from None
        return tags if is_repeat else []

    def _begin(self) -> None:
        if self._has_begun:
            raise DataProtoError(
                f"{self._folder.path} has no checkpoint, and this run has already begun, so there "
                "is nothing to go back to. Call save(0) after the first resume(), or start anew."
            )
        with self._folder.probe() as probe:
            for part in self._parts.values():
                part.begin(probe)
        # A run that was killed before its first save has logged steps that now come again.
        now = {name: log.state_dict() for name, log in self._logs.items()}
        try:
            first = self._folder.first_states(now) if now else {}
        except Damaged as error:
            raise DataProtoError(
                f"{error}. Remove it, and the logs will keep their lines."
            ) from None
        for name, state in first.items():
            self._logs[name].load_state_dict(state)
        self._has_begun = True

    def _step_of(self, which: int | str | None) -> int:
        tags: set[str] = set()
        for step in reversed(steps := self.steps):
            try:
                tags.update(self._folder.read(step).tags if isinstance(which, str) else ())
            except Damaged as error:  # The tag may name this very step.
                raise self._damaged(step, error) from None
            if which in (None, step, *tags):
                return step
        known = f"the tags {sorted(tags)}" if isinstance(which, str) else f"the steps {steps}"
        raise DataProtoError(f"{self._folder.path} has no checkpoint {which!r}. It has {known}.")

    def _check_parts(self, saved: Saved) -> None:
        if saved.parts != self._kinds:
            then, now = (
                ", ".join(f"{name} ({kind})" for name, kind in sorted(kinds.items())) or "none"
                for kinds in (saved.parts, self._kinds)
            )
            raise DataProtoError(
                f"The parts of {saved.path} are {then}, but those given are {now}. Give "
                "Checkpoints the same parts, under the same names."
            )

    def _damaged(self, step: int, error: Damaged) -> DataProtoError:
        older = [each for each in self.steps if each < step]
        way_back = f"call resume({older[-1]}): the older steps are {older}" if older else ""
        return DataProtoError(
            f"The checkpoint of step {step} is damaged: {error}. Put back a whole copy, or "
            f"{way_back or 'start anew in another folder: there is no older step'}."
        )


def _kind_of(name: str, part: Any) -> str:
    if not name.isidentifier():
        raise DataProtoError(f"A part's name is also its folder's. Make {name!r} an identifier.")
    if isinstance(part, Stream):
        return "stream"
    if isinstance(part, Method) and isinstance(part._spec.mode, LiveState):
        return "group"
    if can_be_saved(part):
        return "object"
    raise DataProtoError(
        f"The part {name} is {part!r:.80}. A part is a method with Dispatch.STATE, such as "
        "learner.state, a Stream, or an object with state_dict and load_state_dict."
    )
