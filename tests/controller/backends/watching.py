"""Watching workers and their processes from outside."""

import subprocess
import time

import psutil

from controller import status


def stacks_of(group):
    """By rank, of those that are busy."""
    [found] = status(group, stacks=True).groups
    return {rank: fold.stack for fold in found.stacks for rank in fold.ranks}


def stack_of(group, rank=0):
    return stacks_of(group).get(rank, "")


def ranks_of(group):
    return status(group).groups[0].ranks


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.02)


def start_descendants(worker):
    """A child; an orphan in a session of its own; and an orphan with no environment."""
    pids = [subprocess.Popen(["sleep", "600"]).pid]
    for options in ({"start_new_session": True}, {"env": {}}):
        orphan = "/bin/sleep 600 >/dev/null & echo $!"
        pids.append(int(subprocess.check_output(orphan, shell=True, **options)))
    return pids


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
