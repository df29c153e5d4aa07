"""Imports torch and tensordict, which is most of the time that a worker takes to start.

The garbage collector would spend a quarter of that time scanning their new objects again and
again, so it is paused meanwhile.
"""

import gc

_was_enabled = gc.isenabled()
gc.disable()
try:
    import tensordict  # noqa: F401
finally:
    if _was_enabled:
        gc.enable()
