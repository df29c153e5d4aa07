"""The rules of `meta_info`: each part has its own dict, and joined values must be equal."""

import reprlib
from collections.abc import Mapping
from typing import Any

from dataproto.equality import equal
from dataproto.errors import DataProtoError
from dataproto.metrics.entries import lock
from dataproto.metrics.record import Metrics

# verl's programs keep their metrics under this key, where they follow the rules of `metrics`.
METRICS_KEY = "metrics"
# verl's own spelling, so that the setting survives in the files that verl wrote.
AUTO_PADDING_KEY = "_verl_auto_padding"


class MetaInfo(dict[str, Any]):
    """A dict that is known to be a batch's, and not one that a caller made and may use again."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def adopt_metrics(meta_info: dict[str, Any]) -> dict[str, Any]:
    """Turn verl-style metrics into `Metrics`, in place, so that their entries have an identity."""
    value = meta_info.get(METRICS_KEY)
    if value is not None and not isinstance(value, Metrics):
        listed = isinstance(value, list) and all(isinstance(each, Mapping) for each in value)
        if listed or isinstance(value, Mapping):
            adopted = Metrics(value)
            with lock:  # If two threads each put their own here, every number would count twice.
                if meta_info.get(METRICS_KEY) is value:
                    meta_info[METRICS_KEY] = adopted
    return meta_info


def copy_meta(meta_info: dict[str, Any]) -> dict[str, Any]:
    if METRICS_KEY not in meta_info:
        return MetaInfo(meta_info)
    copied = MetaInfo(adopt_metrics(meta_info))
    if isinstance(copied[METRICS_KEY], Metrics):
        copied[METRICS_KEY] = copied[METRICS_KEY].copy()
    return copied


def join_meta(parts: Mapping[int, dict[str, Any]], verb: str) -> dict[str, Any]:
    joined = MetaInfo()
    source: dict[str, int] = {}
    for part, meta_info in parts.items():
        for key, value in adopt_metrics(meta_info).items():
            is_metrics = key == METRICS_KEY and isinstance(value, Metrics)
            if key not in joined:
                joined[key], source[key] = value.copy() if is_metrics else value, part
            elif is_metrics and isinstance(joined[key], Metrics):
                joined[key].merge(value)
            elif joined[key] is not value and not equal(joined[key], value):
                raise DataProtoError(
                    f"Cannot {verb}: meta_info[{key!r}] is {reprlib.repr(joined[key])} in part "
                    f"{source[key]} and {reprlib.repr(value)} in part {part}. meta_info holds "
                    "settings for the whole batch; per-worker numbers belong in `metrics`, and "
                    "per-row values in a column."
                )
    return joined


def update_meta(meta_info: dict[str, Any], joined: dict[str, Any]) -> None:
    """Put in what `join_meta` made of it. Its metrics stay one object, which users may hold."""
    if isinstance(metrics := meta_info.get(METRICS_KEY), Metrics):
        joined[METRICS_KEY] = metrics.merge(joined[METRICS_KEY])
    meta_info.update(joined)
