"""Metrics between a driver and its workers: what both sides already hold is named, not sent.

A layer is pickled once, keeps its bytes, and is known again when they come back. So the work of a
call does not grow with the entries that its batch has gathered.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from dataproto.metrics import entries
from dataproto.metrics.entries import Layer, lock
from dataproto.metrics.record import Metrics

# The keys' declarations, then the layers: each as bytes, or the number of one that is shared.
Exported = tuple[dict[str, str | None], list[Any]]


def export(metrics: Metrics, shared: Mapping[Layer, int]) -> Exported:
    if not metrics:
        return {}, []
    with lock:
        if not shared:  # Shared layers must stay as they are, to be named.
            metrics._compact()
        declared, held = dict(metrics._declared), list(metrics._frozen())
    layers: list[Layer] = []
    for is_shared, group in groupby(held, key=shared.__contains__):
        run = list(group)
        layers += run if is_shared else entries.compacted(run)
    if metrics._on_device:
        entries.fetch_all(layer.table for layer in layers if not layer.has_bytes)
    return declared, [shared[layer] if layer in shared else layer.to_bytes() for layer in layers]


def restore(exported: Exported, shared: Sequence[Layer]) -> Metrics:
    metrics, (declared, parts) = Metrics(), exported
    metrics._declared = dict(declared)
    metrics._layers = {shared[part] if type(part) is int else Layer(part): None for part in parts}
    return metrics
