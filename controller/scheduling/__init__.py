"""When a call is sent, and to whom: order, slots, retries, timeouts and faults.

`scheduler` is a group's thread. It reports each event to the `schedule`, which decides, and acts
through `effects`. The schedule's words are defined in `records`, and each of its rules has a file:

- `line`: which call may go next.
- `workers`: which worker gets a piece.
- `deadlines`: when an attempt has taken too long.
- `replacement`: whether a lost worker is replaced, and what the new one repeats.
- `faults`: what the errors say.
"""
