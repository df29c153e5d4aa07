"""One call on a group, from its arguments to its result. `submit.py` tells the story.

A call goes through three phases. Each is an immutable value, made from the one before.

| phase       | in          | is                              | made on the thread of          |
| ----------- | ----------- | ------------------------------- | ------------------------------ |
| `Submitted` | `spec.py`   | a `CallSpec`, and its arguments | the caller                     |
| `Plan`      | `plan.py`   | its tasks, as messages          | the caller, or else a planner  |
| `Outcome`   | `result.py` | their answers, or a fault       | the group's scheduler          |

The caller may be the event loop of the episodes. `context.py` has what it brings to its calls: its
episode, and its open sessions.

A `Call` (`pending.py`) is what a future holds: the current phase, and the answers so far. Once it
is submitted, only the scheduler's thread changes those, in this order:

1. `planning` gives a planner's thread its job, if the caller could not make the plan.
2. `take_plan` makes the `Plan` the phase.
3. `accept` adds each task's answer. For a piece with no tries left, `falling_back` first gives a
   thread of its own the job of making one (`fallback.py`).
4. `end` makes the `Outcome` the phase. After a failure, this can come at any point.

Steps 2 and 4 keep a copy of the plan without what is no longer needed, so that a future does not
hold on to its arguments. Whichever thread first reads a result turns the answers into a value
(`result.py`), since that may run a user's code.
"""
