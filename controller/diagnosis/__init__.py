"""Saying where a run is: `status` when someone asks, and a warning when a wait has stalled.

- `data`: the answer, as plain values. `text`: the same in one screen.
- `survey`: reads one group's schedule, on its scheduler's thread.
- `gathering`: asks every group and stream, within a time limit. `status` is there.
- `driver`: the stacks of the user's code that runs on the driver, such as episodes.
- `stall`: follows a wait to what holds it up, and words the warning.
- `watchdog`: the one thread that notices a stall. A wait only lists itself in `waiting.waits`.
"""
