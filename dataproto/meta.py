"""The rules of `meta_info`: each part has its own dict, and joined values must be equal."""

import operator
import reprlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dataproto.equality import equal
from dataproto.errors import DataProtoError
from dataproto.metrics.entries import lock
from dataproto.metrics.record import Metrics, as_metrics

# verl's programs keep their metrics under this key, where they follow the rules of `metrics`.
METRICS_KEY = "metrics"
# verl's own spelling, so that the setting survives in the files that verl wrote.
AUTO_PADDING_KEY = "_verl_auto_padding"


class MetaInfo(dict[str, Any]):
    """A dict that is known to be a batch's, and not one that a caller made and may use again."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _Assigned(Metrics):
    """The metrics of a plain dict that was put in `meta_info`. Its owner may still write to it."""

    __slots__ = ("_seen", "_source")

    def __init__(self, source: Mapping[str, Any], real: Tensor | None) -> None:
        super().__init__()
        self._real, self._source, self._seen = real, source, _lists_in(source)
        self.merge(source)

    def catch_up(self) -> None:
        """Take in what was written to the dict. Entries that are unchanged keep their identity."""
        seen, now = self._seen, _lists_in(self._source)
        kept = {key for key in seen.keys() & now.keys() if _begins_with(now[key], seen[key])}
        new = {key: values[len(seen[key]) if key in kept else 0 :] for key, values in now.items()}
        new = {key: values for key, values in new.items() if values or key not in kept}
        if not new and len(kept) == len(seen):
            return
        added = as_metrics(new, self._real)
        with lock:
            if self._seen is seen:  # Otherwise another thread has caught up.
                self._seen = now
                for key in ((seen.keys() | now.keys()) - kept) & self.keys():
                    del self[key]
                self.merge(added)


def adopt_metrics(meta_info: dict[str, Any], real: Tensor | None = None) -> dict[str, Any]:
    """Turn verl-style metrics into `Metrics`, in place, so that their entries have an identity.

    `real` is the row mask of the batch that has this `meta_info`.
    """
    value = meta_info.get(METRICS_KEY)
    if type(value) is _Assigned:
        value.catch_up()
    elif value is not None and not isinstance(value, Metrics):
        listed = isinstance(value, list) and all(isinstance(each, Mapping) for each in value)
        if listed or isinstance(value, Mapping):
            adopted = Metrics(value) if listed else _Assigned(value, real)
            with lock:  # If two threads each put their own here, every number would count twice.
                if meta_info.get(METRICS_KEY) is value:
                    meta_info[METRICS_KEY] = adopted
    return meta_info


def copy_meta(meta_info: dict[str, Any], real: Tensor | None = None) -> dict[str, Any]:
    if METRICS_KEY not in meta_info:
        return MetaInfo(meta_info)
    copied = MetaInfo(adopt_metrics(meta_info, real))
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


def _lists_in(source: Mapping[str, Any], prefix: str = "") -> dict[str, list[Any]]:
    """A new list of each key's values, with nested dicts flattened as `Metrics` does it."""
    found: dict[str, list[Any]] = {}
    for key, value in source.items():
        if isinstance(value, Mapping):
            found |= _lists_in(value, f"{prefix}{key}/")
        else:
            found[f"{prefix}{key}"] = list(value) if type(value) is list else [value]
    return found


def _begins_with(values: list[Any], start: list[Any]) -> bool:
    """By identity, since comparing tensors would wait for their device."""
    return len(values) >= len(start) and all(map(operator.is_, values, start))
