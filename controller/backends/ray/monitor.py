"""The files through which `node.py` examines a worker's process, even a stuck or dead one."""

import contextlib
import faulthandler
import json
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from controller.backends.ray import node
from controller.backends.ray.private import session_folder


class Monitor:
    """It costs one sleeping thread until someone asks for the `stacks`."""

    def __init__(self, stacks: Callable[[], Any]) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(prefix="dataproto-", dir=session_folder()))
        os.environ[node.MARK] = str(folder)
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)

        with open(folder / node.BEGUN, "w+b", buffering=0) as file:
            file.write(bytes(8))
            self._begun = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")

        dumps = os.open(folder / node.DUMPS, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(node.DUMP_SIGNAL, dumps)
        os.mkfifo(folder / node.REQUESTS)
        requests = os.open(folder / node.REQUESTS, os.O_RDWR)  # As a writer too, it sees no end.
        thread = threading.Thread(
            target=self._answer, args=(requests, stacks), name="dataproto-monitor", daemon=True
        )
        thread.start()
        # Linux gives a signal to the thread that it was sent to, so it cuts short no other's wait.
        target = thread.native_id if sys.platform == "linux" else None
        pid = os.getpid()
        self.identity = node.Identity(pid, node.born(psutil.Process()), str(folder), target or pid)

    def note_begun(self, count: int) -> None:
        """The count is in a mapped file, so it outlasts even a SIGKILL."""
        self._begun[0] = count

    def _answer(self, requests: int, stacks: Callable[[], Any]) -> None:
        with open(requests) as names:
            for name in names:
                # The asker may have given up. If this fails in another way, it sends the signal.
                with (
                    contextlib.suppress(Exception),
                    open(self._folder / name.strip(), "r+") as file,
                ):
                    file.write(json.dumps(stacks()) + "\n")
