"""When a call is sent, and to whom: order, slots, retries, timeouts and faults.

`scheduler` is a group's thread. It reports each event to the `schedule`, which decides, and acts
through `effects`. The schedule's words are defined in `records`, and each of its rules has a file:

- `order`: the place of a call among all others.
- `unsent`: which call may go next.
- `workers`: what a worker may start beside what it runs.
- `routing`: which worker gets a piece or a session.
- `health`: when a worker is sick, and when that is its own fault.
- `deadlines`: when an attempt has taken too long.
- `replacement`: whether a lost worker is replaced, and what the new one repeats.
- `outages`: which calls a failed `replay` call takes down.
- `faults`: what the errors say.
"""
