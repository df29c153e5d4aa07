"""`Stream`: batches for a learner, from producers that are kept busy while it trains.

- `stream`: starts units, judges the finished ones, and hands out batches.
- `ledger`: what has become of each unit.
- `selection`: which unit may take a batch's next place. It knows no future.
- `tries`: one try at a unit. `episodes`: a try that runs a coroutine.
- `state`: where a stream is, as plain data and as a folder.
"""

from controller.stream.stream import Stream

__all__ = ["Stream"]
