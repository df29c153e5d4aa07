"""What is done to workers' processes from outside, on their node, since they may be stuck or dead.

This module travels to other nodes by value. It imports nothing of this library, whose import of
torch would take seconds. `monitor.py` is the worker's side of the files that it reads.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

MARK = "DATAPROTO_PROCESS"  # A worker's descendants inherit this variable, which names its folder.
BEGUN, REQUESTS, DUMPS = "begun", "requests", "dumps"  # the files in that folder
# Schedulers, profilers and engines take the named signals, and the real-time ones at either end.
DUMP_SIGNAL = signal.SIGRTMIN + 19 if sys.platform == "linux" else signal.SIGIO
_KILL_SECONDS, _GIL_SECONDS = 10.0, 1.0
_GONE = (psutil.Error, OSError)


class Identity(NamedTuple):
    """How a worker's process is found on its node."""

    pid: int
    born: float  # tells it from a later process with its pid
    folder: str
    signal_target: int  # the id of a thread that a signal does not disturb


def born(process: psutil.Process) -> float:
    """In seconds since the boot, which a change of the clock does not move."""
    return -psutil.boot_time() + process.create_time()


def end(workers: Sequence[Identity], seconds: float) -> list[int | None]:
    """Give the workers `seconds` to exit. Then kill them, with every process that they started.

    Returns how many messages each had begun, where that is known.
    """
    _wait_until(lambda: all(_status(each) == "dead" for each in workers), seconds)

    def kill_the_rest() -> bool:
        for process in (left := _families(workers)):
            with contextlib.suppress(*_GONE):
                process.kill()
        return not left

    _wait_until(kill_the_rest, _KILL_SECONDS)  # One may have forked while it was being killed.
    counts = [_begun(each) for each in workers]
    for each in workers:
        shutil.rmtree(each.folder, ignore_errors=True)
    return counts


def stacks(workers: Sequence[Identity], seconds: float) -> list[Any]:
    """For each worker, the stacks of its threads and of its tasks; or a sentence on why not."""
    found = _ask([each for each in workers if _is_running(each)], min(seconds / 2, _GIL_SECONDS))
    silent = [each for each in workers if each not in found and _is_running(each)]
    found |= {each: (threads, None) for each, threads in _dump(silent, seconds / 2).items()}
    return [found.get(each) or _why_silent(each) for each in workers]


def _status(worker: Identity) -> str:
    with contextlib.suppress(*_GONE):
        process = psutil.Process(worker.pid)
        if abs(born(process) - worker.born) < 0.005 and not _has_exited(process):
            return process.status()
    return "dead"


def _has_exited(process: psutil.Process) -> bool:
    # A process is called a zombie once its first thread has ended, while others still hold files.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _families(workers: Sequence[Identity]) -> list[psutil.Process]:
    """The workers and their descendants that still run.

    An orphan has lost its parent, but is in the worker's process group or has its variable.
    """
    folders, eldest = {each.folder for each in workers}, min(each.born for each in workers)
    leaders = {each.pid for each in workers if not _is_pid_reused(each)}
    found, children = [], dict[int, list[psutil.Process]]()
    for pid in psutil.pids():
        with contextlib.suppress(*_GONE):
            process = psutil.Process(pid)
            if born(process) < eldest - 1 or _has_exited(process):
                continue
            children.setdefault(process.ppid(), []).append(process)
            if leaders & {pid, os.getpgid(pid)} or process.environ().get(MARK) in folders:
                found.append(process)
    for process in found:
        found += children.pop(process.pid, [])
    return found


def _is_pid_reused(worker: Identity) -> bool:
    with contextlib.suppress(*_GONE):
        return abs(born(psutil.Process(worker.pid)) - worker.born) >= 0.005
    return False


def _begun(worker: Identity) -> int | None:
    with contextlib.suppress(OSError):
        return int.from_bytes(Path(worker.folder, BEGUN).read_bytes(), sys.byteorder)
    return None


def _is_running(worker: Identity) -> bool:
    return _status(worker) not in ("dead", psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _why_silent(worker: Identity) -> str:
    if _is_running(worker):
        return "Its process does not answer, even to a signal."
    if _status(worker) == "dead":
        return "Its process is dead."
    return "Its process is stopped, by SIGSTOP or a debugger."


def _ask(workers: Sequence[Identity], seconds: float) -> dict[Identity, Any]:
    """A worker's monitor thread sees tasks too, but needs the GIL."""
    name, found = uuid.uuid4().hex, {}
    for each in workers:
        with contextlib.suppress(OSError):  # It may die at any moment.
            Path(each.folder, name).touch()
            with open(
                os.open(Path(each.folder, REQUESTS), os.O_WRONLY | os.O_NONBLOCK), "w"
            ) as pipe:
                pipe.write(f"{name}\n")

    def have_all_answered() -> bool:
        for each in workers:
            with contextlib.suppress(OSError):
                if (text := Path(each.folder, name).read_text()).endswith("\n"):
                    found[each] = json.loads(text)
        return len(found) == len(workers)

    _wait_until(have_all_answered, seconds)
    for each in workers:
        Path(each.folder, name).unlink(missing_ok=True)
    return found


def _dump(workers: Sequence[Identity], seconds: float) -> dict[Identity, list[Any]]:
    """`faulthandler` needs no GIL. It is safe while the GIL is held, as no frame then changes."""
    with contextlib.ExitStack() as stack:
        files = {}
        for each in sorted(workers):
            with contextlib.suppress(OSError):
                files[each] = stack.enter_context(open(Path(each.folder, DUMPS), "r+"))
                fcntl.flock(files[each], fcntl.LOCK_EX)  # Two dumps at once would be mixed.
                files[each].truncate(0)
                os.kill(each.signal_target, DUMP_SIGNAL)
        texts = dict.fromkeys(files, "")

        def have_all_ended() -> bool:
            time.sleep(0.05)
            more = {each: file.read() for each, file in files.items()}
            texts.update({each: texts[each] + more[each] for each in files})
            return all(texts.values()) and not any(more.values())

        if files:
            _wait_until(have_all_ended, seconds)
    return {each: _threads_in(text) for each, text in texts.items() if text}


def _threads_in(dump: str) -> list[list[tuple[str, int, str]]]:
    text = dump.encode().decode("unicode_escape", "replace")
    threads = [re.findall(r'File "(.*)", line (\d+) in (.*)', each) for each in text.split("\n\n")]
    return [[(f, int(line), name) for f, line, name in each[::-1]] for each in threads if each]


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_met
