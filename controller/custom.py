"""A user's own `dispatch_fn` and `collect_fn`, and how `pad` and `balance` apply around them."""

from typing import Any

import numpy as np
import torch

from controller.dispatch import Options
from controller.errors import ResultError
from controller.messages import Place
from controller.plan import Plan, positions
from controller.sources import Source, is_batch
from dataproto import DataProto, DataProtoError


class CustomSplit:
    """With a plan, `dispatch_fn` gets batches arranged so that `chunk(world_size)` is that plan."""

    def __init__(self, group: Any, method: str, options: Options, plan: Plan | None) -> None:
        assert options.dispatch._pair is not None
        self._group, self._method = group, method
        self._dispatch_fn, self._collect_fn = options.dispatch._pair
        self._rows: np.ndarray | None = None
        if plan is not None:
            shards = sorted(plan.shards, key=lambda shard: -len(positions(shard.rows)))
            rows = [positions(shard.rows) for shard in shards]
            self._rows = np.concatenate(rows)
            self._is_real = np.concatenate(
                [np.arange(len(r)) < s.real for r, s in zip(rows, shards)]
            )

    def dispatch(self, arguments: dict[Place, Any]) -> dict[Place, Any]:
        given = {p: self._arranged(v) if isinstance(v, Source) else v for p, v in arguments.items()}
        args = [value for place, value in given.items() if isinstance(place, int)]
        kwargs = {place: value for place, value in given.items() if isinstance(place, str)}
        match self._dispatch_fn(self._group, *args, **kwargs):
            case [list() | tuple() as new_args, dict() as new_kwargs]:
                return dict(enumerate(new_args)) | new_kwargs
        raise DataProtoError(f"The dispatch_fn of {self._method} must return (args, kwargs).")

    def collect(self, results: list[Any]) -> Any:
        result = self._collect_fn(self._group, results)
        if self._rows is None or not is_batch(result) or not Source.of(result).has_columns:
            return result
        if len(result) != len(self._rows):
            raise ResultError(
                f"{self._method} was given {len(self._rows)} rows and collected {len(result)}. "
                "With pad or balance it must return the rows in the order received.",
                method=self._method,
            )
        real = np.flatnonzero(self._is_real)
        return result[torch.from_numpy(real[np.argsort(self._rows[real])])]

    def _arranged(self, source: Source) -> Any:
        batch = source.fetch()
        if self._rows is None or not source.has_columns:
            return batch
        batch = batch[torch.from_numpy(self._rows)]
        if isinstance(batch, DataProto) and not self._is_real.all():
            batch._row_mask = batch._real_rows() & torch.from_numpy(self._is_real)
        return batch
