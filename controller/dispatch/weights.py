"""`Dispatch.WEIGHTS`: every rank returns its part of one model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from controller.dispatch.mode import (
    Arguments,
    CallSpec,
    Execute,
    Mode,
    Options,
    Planner,
    Returned,
    Split,
    each_rank,
)
from controller.transport.values import Computed, Result, StoredShards
from controller.transport.weights.index import families_of
from controller.transport.weights.reader import Chunk, Reader
from controller.weights import Weights
from dataproto import DataProtoError, Metrics


@dataclass(frozen=True, repr=False)
class JoinWeights(Mode):
    """Every rank gets every argument, and their tensors are joined into one `Weights`."""

    name: str = "WEIGHTS"
    returns_weights = True

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        return Split([arguments] * planner.size, each_rank(planner.size))

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        parts = {rank: cast(StoredShards, each.result) for rank, each in returned.items()}
        manifests, method = {r: part.manifest for r, part in parts.items()}, parts[0].stored.method
        families = families_of(manifests, method)
        names = dict.fromkeys(itertools.chain(*(each.names for each in manifests.values())))
        # A chunk that only repeats another rank's is left out, and so is freed with the call.
        used = {box.chunk for family in families for box in family.boxes}
        chunks = {
            (rank, number): Chunk(handle, part.stored.node, size)
            for rank, part in parts.items()
            for number, (handle, size) in enumerate(zip(part.chunks(), part.manifest.sizes))
            if (rank, number) in used
        }
        weights = Weights(list(names), families, Reader(parts[0].stored.store, chunks, method))
        return Computed(None, weights, _metrics=Metrics())

    def check(self, options: Options, is_async: bool | None) -> None:
        super().check(options, is_async)
        if options.execute_mode is Execute.RANK_ZERO:
            raise DataProtoError(
                "Dispatch.WEIGHTS calls every rank, so drop Execute.RANK_ZERO. A rank that has "
                "nothing to add returns None."
            )
