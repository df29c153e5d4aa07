"""A rank's end of a resume: `verify` and `check`, which change nothing, and then `load`."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from controller.checkpoints import checksums, random_state
from controller.checkpoints.entries import (
    Entries,
    Entry,
    Key,
    Kind,
    Rank,
    is_distributed,
    name_of,
)
from controller.checkpoints.plan import Contents, own_key
from controller.checkpoints.records import RankFile, Record, TensorRecord
from controller.checkpoints.saving import check_visible
from controller.transport.weights.geometry import Layouts, shape_of, whole
from controller.transport.weights.targets import check_writable, memory_of
from dataproto import DataProtoError, transit


class Checked(NamedTuple):
    names: list[str]  # of the rank's entries
    is_as_saved: bool  # It has the number, and the shards, that it was saved with.


def begin(rank: Rank, folder: Path) -> None:
    """In place of the three, if there is no checkpoint yet."""
    check_visible(folder)
    Entries(rank).check_liveness(rank)


def verify(rank: Rank, folder: Path, manifest: Path, files: Mapping[str, str]) -> None:
    check_visible(manifest)
    checksums.verify(folder, files)


def check(rank: Rank, folder: Path, contents: Contents) -> Checked:
    loader = _Loader(rank, folder, contents)
    loader.entries.check_liveness(rank)
    for key in loader.entries:
        loader.check(key)
    return Checked([*map(name_of, loader.entries)], loader.is_as_saved)


def load(rank: Rank, folder: Path, contents: Contents, step: int, is_as_saved: bool) -> None:
    """`is_as_saved` is whether that holds for every rank."""
    loader = _Loader(rank, folder, contents)
    loader.load()
    if is_as_saved:
        random_state.restore(loader.file_of(rank.number).random)
    else:
        random_state.reseed(loader.file_of(0).random, rank.number, step)


class _Loader:
    def __init__(self, rank: Rank, folder: Path, contents: Contents) -> None:
        self.entries, self._layouts = Entries(rank), Layouts()
        self._rank, self._folder, self._contents = rank, folder, contents
        self.file_of = functools.cache(functools.partial(RankFile.read, folder))

    @functools.cached_property
    def is_as_saved(self) -> bool:
        in_place = [key for key, entry in self.entries.items() if entry.kind is not Kind.OTHER]
        return self._rank.world_size == self._contents.ranks and all(map(self._own, in_place))

    def check(self, key: Key) -> None:
        entry, name = self.entries[key], name_of(key)
        if name not in self._contents.versions:
            raise DataProtoError(
                f"The checkpoint has no {name!r}. Return the objects that were saved, under the "
                "same names."
            )
        record = self._record(key)
        try:
            record.value(name_of)
        except (AttributeError, ImportError) as error:
            raise DataProtoError(
                f"The state of {name!r} needs a class that is gone: {error}."
            ) from error
        if not self._own(key) and entry.kind is not Kind.BUFFER and self._differs_by_rank(key):
            raise DataProtoError(
                f"{name!r} differed between the {self._contents.ranks} ranks that saved it, so it "
                "can only go back to the same ranks and shards. Resume with those. To be free of "
                "them, keep such state on the driver, or in a DTensor."
            )
        if entry.kind is not Kind.OTHER:
            _check_fit(name, entry.value, record.tensors.get(key))
            check_writable(name, self._layouts.of(name, entry.value)[0])
        for path, saved in record.tensors.items():
            live = entry.tensors.get(path)
            is_sharded = saved.is_distributed or (live is not None and is_distributed(live))
            if is_sharded and entry.parameter is None:
                _check_fit(name_of(path), live, saved)

    def load(self) -> None:
        records = {key: self._record(key) for key in self.entries}
        in_place = [entry.value for entry in self.entries.values() if entry.kind is not Kind.OTHER]
        taken, targets, sources = {*map(memory_of, in_place)}, {}, {}
        for key, entry in self.entries.items():
            is_own = self._own(key) is not None
            for path, saved in records[key].tensors.items():
                targets[path] = _target(entry, entry.tensors.get(path), saved, taken)
                has_copy = is_own and self._rank.number in self._contents.own.get(name_of(path), ())
                sources[path] = own_key(self._rank.number, path) if has_copy else path
        if targets:
            self._fill(targets, sources)
        self.entries.load({key: each.value(targets.__getitem__) for key, each in records.items()})

    def _fill(self, targets: Mapping[Key, Tensor], sources: Mapping[Key, Key]) -> None:
        from controller.checkpoints import shards

        wanted = {}
        for path, target in targets.items():
            local, (shape, box, *_) = self._layouts.of(name_of(path), target)
            if sources[path] != path:  # A rank's own copy is just the elements that it held.
                shape, box = shape_of(box), whole(shape_of(box))
            if local.numel():
                wanted[sources[path]] = shards.Shard(local, shape, box)
        shards.read(self._folder, wanted)

    def _record(self, key: Key) -> Record:
        first = self._contents.versions[name_of(key)][0]
        return self._own(key) or self.file_of(first).records[key]

    def _own(self, key: Key) -> Record | None:
        """What this very rank saved, if the ranks and its shards are still the same."""
        if self._rank.world_size != self._contents.ranks:
            return None
        if (record := self.file_of(self._rank.number).records.get(key)) is None:
            return None
        if (entry := self.entries[key]).parameter is not None:
            return record if self.is_as_saved else None
        for path, saved in record.tensors.items():
            if (live := entry.tensors.get(path)) is not None and live.shape == saved.shape:
                if self._layouts.of(name_of(path), live)[1].box != saved.box:
                    return None
        return record

    def _differs_by_rank(self, key: Key) -> bool:
        """Equal values may have different pickles, as sets do."""
        ranks = self._contents.versions[name_of(key)]
        first, others = self.file_of(ranks[0]).records[key], map(self.file_of, ranks[1:])
        return any(name_of(path) in self._contents.own for path in first.tensors) or not all(
            transit.equal(first.value(name_of), each.records[key].value(name_of)) for each in others
        )


def _check_fit(name: str, live: Tensor | None, saved: TensorRecord | None) -> None:
    now, then = (
        "no tensor" if each is None else f"{tuple(each.shape)} of {each.dtype}"
        for each in (live, saved)
    )
    if now != then:
        raise DataProtoError(
            f"{name!r} is {then} in the checkpoint, but {now} here. Build it as the saved run did."
        )


def _target(entry: Entry, live: Tensor | None, saved: TensorRecord, taken: set[int]) -> Tensor:
    """What a saved tensor is read into. Memory is reused unless it is `taken` by another tensor."""
    if entry.kind is not Kind.OTHER:
        return entry.value
    like = entry.parameter if saved.follows_parameter else None
    if live is not None and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        if like is not None or is_distributed(live):
            is_free = (memory := memory_of(live)) not in taken
            taken.add(memory)
            return live if is_free else torch.empty_like(live)
    if like is not None and like.shape == saved.shape:
        return torch.empty_like(like, dtype=saved.dtype)
    if like is not None:
        return like.new_empty(saved.shape, dtype=saved.dtype)
    is_on_gpu = saved.device_type == "cuda" and torch.cuda.is_available()
    device = live.device if live is not None else "cuda" if is_on_gpu else "cpu"
    return torch.empty(saved.shape, dtype=saved.dtype, device=device)
