"""The two ends of a worker's method: the batches that it is given, and those that it returns."""

from typing import Any

from tensordict import TensorDictBase

from dataproto import tensordicts
from dataproto.container import DataProto
from dataproto.meta import METRICS_KEY
from dataproto.metrics.entries import Layer
from dataproto.metrics.record import Metrics
from dataproto.scope import Change, Scope, Watch, layers_of
from dataproto.shard import ShardInfo


class Invocation:
    """Make it before the arguments are read, in the thread or task that then calls the method."""

    def __init__(self, info: ShardInfo | None, failed_tries: int) -> None:
        self._scope = scope = Scope()
        scope.has_totals, scope.failed_tries = bool(info and info.totals), failed_tries
        self._tensordicts: list[tuple[TensorDictBase, dict[Layer, None]]] = []
        scope.enter()

    def given(self, batch: DataProto, as_tensordict: bool) -> DataProto | TensorDictBase:
        """The argument that stands for a batch which has arrived."""
        batch._arrive_in(self._scope)
        if not as_tensordict:
            return batch
        if batch._shard is not None:
            self._scope.tensordict_info = ShardInfo(batch._shard.totals, None, (), 0)
        tensordict = batch.to_tensordict()
        self._tensordicts.append((tensordict, layers_of(batch._meta_info.get(METRICS_KEY))))
        return tensordict

    def begin(self) -> None:
        """All the arguments have been read."""
        self._scope.is_reading_arguments = False

    def check_loss(self) -> None:
        self._scope.filler.check_loss()

    def completed(self, fields: DataProto, result: Any) -> DataProto:
        """The `fields` of a returned batch, with all that the method has recorded on its input."""
        scope = self._scope
        others = [watch for watch in scope.watches if watch.metrics is not fields._metrics]
        if others or self._tensordicts:
            own = result._watch if isinstance(result, DataProto) else None
            lineage = [] if own is None else list(own.with_ancestors())
            gains, losses = map(Watch.change, others), map(Watch.change, lineage)
            metrics = scope.completed(fields._metrics, gains, losses)
            meta_info = self._with_verl_metrics(fields._meta_info, others, lineage)
            fields = DataProto._of(None, {}, meta_info, metrics, None)
        scope.filler.check_metrics(fields._metrics, fields._meta_info.get(METRICS_KEY))
        return fields

    def with_batches_completed(self, result: Any) -> Any:
        """A result that is no batch. If it lists batches, each of them carries the entries."""
        if not self._scope.watches or type(result) not in (list, tuple, dict):
            return result
        if type(result) is dict:
            return dict(zip(result, self.with_batches_completed(list(result.values()))))
        return type(result)(self._whole(v) if isinstance(v, DataProto) else v for v in result)

    def close(self) -> None:
        self._scope.close()
        self._tensordicts = []

    def _whole(self, batch: DataProto) -> DataProto:
        copy = batch._shallow_copy()
        fields = self.completed(copy, batch)
        copy._metrics, copy._meta_info = fields._metrics, fields._meta_info
        return copy

    def _with_verl_metrics(
        self, meta_info: dict[str, Any], others: list[Watch], lineage: list[Watch]
    ) -> dict[str, Any]:
        """The same for `meta_info["metrics"]`, where verl's programs record."""
        if not isinstance(returned := meta_info.get(METRICS_KEY, Metrics()), Metrics):
            return meta_info
        gains = [each.verl_change() for each in others if METRICS_KEY in (each.meta_info or ())]
        gains += self._tensordict_changes(returned)
        whole = self._scope.completed(returned, gains, map(Watch.verl_change, lineage))
        return meta_info if whole is returned else meta_info | {METRICS_KEY: whole}

    def _tensordict_changes(self, returned: Metrics) -> list[Change]:
        """A bare `TensorDict` keeps plain numbers, with no identity, so these go by their keys."""
        changes = []
        for tensordict, before in self._tensordicts:
            if written := tensordicts.verl_metrics(tensordict):
                others = {key: value for key, value in written.items() if key not in returned}
                changes.append(Change(before, Metrics(others)))
        return changes
