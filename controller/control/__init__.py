"""The driver's threads, and what waits for what. Nothing here knows of a call or a worker.

- `thread`: the control thread, which owns every schedule and timer.
- `pool`: the threads for users' functions, and for whatever else may block.
- `loop`: a thread for an event loop, such as that of the episodes.
- `order`: the place of each call and session among all others.
- `graph`: the things that can be waited for, and what each of them waits for.
- `caller`: what the running code brings to its calls: its place, its episode, its sessions.
- `waiting`: how a thread or a task waits for them.
- `interrupts`: holding back Ctrl-C.
"""
