"""Counting across processes, for pieces that fail on their first tries."""

from pathlib import Path


def count_a_try(folder, name):
    """How many tries there have been, on any worker, with this one."""
    with open(Path(folder, str(name)), "a") as tries:
        tries.write("x")
        return tries.tell()
