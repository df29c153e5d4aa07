"""Metrics between a driver and its workers: what both sides already hold is named, not sent."""

import pickle
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from dataproto.metrics.entries import Layer, flatten
from dataproto.metrics.record import Metrics

# The keys' declarations, then the layers: each pickled, or the number of one that is shared.
Exported = tuple[dict[str, str | None], list[Any]]


def export(metrics: Metrics, shared: Mapping[Layer, int]) -> Exported:
    parts: list[Any] = []
    for is_shared, layers in groupby(metrics._frozen(), key=shared.__contains__):
        if is_shared:
            parts.extend(shared[layer] for layer in layers)
        else:
            table = metrics._for_sending(flatten([layer.table for layer in layers]))
            parts.append(pickle.dumps(table, protocol=5))
    return dict(metrics._declared), parts


def restore(exported: Exported, shared: Sequence[Layer]) -> Metrics:
    metrics, (declared, parts) = Metrics(), exported
    metrics._declared = dict(declared)
    metrics._layers = {shared[part] if type(part) is int else Layer(part): None for part in parts}
    return metrics
