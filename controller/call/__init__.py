"""One call on a group, from its arguments to its result. `submit.py` tells the story.

- `spec`: what was asked. It is made on the caller's thread.
- `plan`: the tasks, as messages. The caller makes them, or the pool if they need a future's value.
- `scheduler`: joins a group's schedule to its backend, on the control thread.
- `call`: what a future holds, and what the schedule gives the answers to.
- `result`: turns answers into a value, on whichever thread first reads the future.
- `fallback`: makes the answer of a piece that has no tries left, in the pool.
- `runtime`: starts, resizes and closes a group.
"""
