"""The check that a worker's method has not counted filler rows as real ones.

A batch leaves its filler out of the metrics that are recorded on it. But the library cannot see a
loss, or tell whose rows a value has when it is recorded elsewhere. Where filler may have counted,
the method must have read `row_mask`, or it raises on returning.
"""

from collections.abc import Mapping
from contextvars import ContextVar

from torch import Tensor

from dataproto.errors import DataProtoError


class FillerCheck:
    """What one run of a method has done with its filler. Masks are False for filler."""

    has_any_filler = False  # among its rows or its micro-batches
    # The mask of the rows as they arrived, which a new batch of as many rows is taken to have.
    # None if there is no filler, or if the method has put those rows in another order.
    shard_mask: Tensor | None = None
    _has_filler = _has_read_mask = _has_read_total = False
    _has_filler_parts = _has_read_part_mask = False  # A part is a micro-batch here.

    def __init__(self) -> None:
        self._lengths: set[int] = set()  # of the batches that have filler
        self._unjoined: set[object] = set()  # a token for each `MicroBatches` with filler
        self._doubtful_keys: set[str] = set()

    def note_given(self, mask: Tensor) -> None:
        if not self._has_filler and not mask.all():
            self._has_filler = self.has_any_filler = True
            self.shard_mask = mask
        self.note_derived(mask)

    def note_derived(self, mask: Tensor) -> None:
        if self._has_filler and not mask.all():
            self._lengths.add(len(mask))
        known = self.shard_mask
        if known is not None and len(mask) == len(known) and not mask.equal(known):
            self.shard_mask = None

    def note_filler_parts(self, parts: object) -> None:
        self._has_filler_parts = self.has_any_filler = True
        self._unjoined.add(parts)

    def note_joined(self, parts: object) -> None:
        self._unjoined.discard(parts)

    def note_total(self, mask: Tensor | None) -> None:
        self._has_read_total = True
        self._has_filler |= mask is not None and not mask.all()

    def note_read(self, mask: Tensor) -> None:
        """A mask that shows no filler cannot have been used to leave any out."""
        self._has_read_mask |= not mask.all()
        self._has_read_part_mask |= len(mask) > 0 and not mask.any()

    def note_recorded(self, key: str, rows: int) -> None:
        """A value of this length was recorded, but not on a batch that has as many rows."""
        if rows in self._lengths or (rows == 1 and self._unjoined):
            self._doubtful_keys.add(key)

    def check_loss(self) -> None:
        ignores_parts = self._has_filler_parts and not self._has_read_part_mask
        if ignores_parts and (self._has_read_total or self._unjoined):
            raise DataProtoError(
                "The method got a micro-batch of filler, so that all ranks have equally many, but "
                "never read its row_mask. That row would count twice. Multiply each part's loss by "
                "part.row_mask, or with no loss, pass the parts' results to join()."
            )
        if self._has_filler and self._has_read_total and not self._has_read_mask:
            raise DataProtoError(
                "The method got filler rows and read a total, which leaves them out, but it never "
                "read row_mask. They would count in the loss. Multiply the loss by data.row_mask."
            )

    def check_metrics(self, *returned: object) -> None:
        """Of the metrics that the method returns."""
        for key in () if self._has_read_mask else sorted(self._doubtful_keys):
            if any(isinstance(each, Mapping) and key in each for each in returned):
                raise DataProtoError(
                    f"Metric {key!r} was given as many values as a batch that has filler rows, but "
                    "not on that batch, so the filler would count. Record it on the batch whose "
                    "rows it has, or pass mask=that_batch.row_mask."
                )

    def clear(self) -> None:
        """The method has returned. A task that outlives it has no filler to look out for."""
        self.shard_mask, self.has_any_filler = None, False


# That of the method which this thread or task is running.
running_check: ContextVar[FillerCheck | None] = ContextVar("running_check", default=None)


def has_filler() -> bool:
    """Whether this thread or task is running a method that got any."""
    return (check := running_check.get()) is not None and check.has_any_filler
