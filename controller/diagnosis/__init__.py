"""Saying where a run is: for `status`, and in a warning when a wait has stalled.

- `findings`: the answer, as plain values. `text`: the same in one screen.
- `survey`: reads the schedules and the streams, on the control thread.
- `driver`: the stacks of the user's code that runs on the driver, such as episodes.
- `watchdog`: notices a stall, follows the graph of waits to its cause, and logs that chain.
"""
