"""When a call is sent, and to whom, as a state machine with no thread, clock or Ray.

All of its state belongs to the control thread. `records` defines the words. `calls` sends calls
and ends them, and `schedule` adds what happens to workers: they start, are lost and stop.

- `unsent`: which call may go next.
- `workers`: what a worker may start beside what it runs, and when it is sick.
- `routing`: which worker gets a piece or a session.
- `replays`: what a new worker repeats, and which state the workers lack.
- `deadlines`: when an attempt has taken too long.
- `faults`: what the errors say.
- `blockers`: what a call is waiting for.
"""
