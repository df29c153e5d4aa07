"""One call on a group, from its arguments to its result. `submit.py` tells the story.

A call goes through three phases. Each is a value that never changes, made from the one before.

| phase       | in          | is                              | made on the thread of          |
| ----------- | ----------- | ------------------------------- | ------------------------------ |
| `Submitted` | `spec.py`   | a `CallSpec`, and its arguments | the caller                     |
| `Plan`      | `plan.py`   | its tasks, as messages          | the caller, or else a planner  |
| `Outcome`   | `result.py` | their answers, or a fault       | the group's scheduler          |

A `Call` (`pending.py`) is what a future holds: the current phase, and the answers so far. Once it
is submitted, only the scheduler's thread changes those. Whichever thread first reads a result
turns the answers into a value (`result.py`), since that may run a user's code.

`context.py` has what a caller brings to its calls: its episode, and its open sessions.
"""
