"""`Stream`: batches for a learner, from producers that are kept busy while it trains.

- `stream`: starts units, judges the finished ones, and hands out batches.
- `ledger`: what has become of each unit.
- `selection`: which unit may take a batch's next place. It knows no future.
- `units`: a unit's work, if that is a future. `episodes`: if it is a coroutine.
- `state`: where a stream is, as plain data and as a folder.
"""

from controller.stream.stream import Stream, StreamCounts

__all__ = ["Stream", "StreamCounts"]
