"""Imports torch and tensordict, which is most of the time that a worker takes to start.

The garbage collector would spend a third of that time scanning their new objects again and again.
So it is paused meanwhile, and then told that they are old.
"""

import gc

_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred frozen objects.

_was_enabled = gc.isenabled()
gc.disable()
try:
    import tensordict  # noqa: F401

    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # What the program froze must stay so.
        gc.freeze()
        gc.unfreeze()  # Everything is now in the oldest generation, without a scan.
finally:
    if _was_enabled:
        gc.enable()
