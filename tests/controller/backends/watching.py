"""A group's backend, with a record of what passes through it."""

import contextlib
import subprocess
import time

import psutil

from controller.transport.messages import Failure


def backend_of(group):
    return group._runtime.scheduler.backend


class Watched(contextlib.AbstractContextManager):
    def __init__(self, group):
        self.group, self.backend = group, backend_of(group)
        self.sent, self.failures = [], []
        send = self.backend.send

        def watched_send(rank, envelope, message, on_reply):
            def watched_reply(reply, body):
                if isinstance(reply, Failure):
                    self.failures.append(reply)
                on_reply(reply, body)

            self.sent.append((rank, envelope.number))
            send(rank, envelope, message, watched_reply)

        self.backend.send = watched_send

    def __exit__(self, *exception):
        self.group.close()

    def cancel_last(self):
        time.sleep(0.01)  # It may be on its way to the backend.
        self.backend.cancel(*self.sent[-1])

    def stack(self, rank=0):
        return self.backend.stacks([rank], 10)[rank]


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
