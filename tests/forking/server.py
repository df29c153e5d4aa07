"""Forks a worker for each request of `sitecustomize.py`, until its socket is deleted."""

import contextlib
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
from pathlib import Path


def accept_in_a_fork(path):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    path.unlink(missing_ok=True)
    listener.bind(str(path))
    listener.listen(64)
    listener.settimeout(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No fork is left a zombie.
    print("ready", flush=True)
    while path.exists():
        with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return connection.dup()
    sys.exit()


def become_the_worker(connection):
    request, files, *_ = socket.recv_fds(connection, 1 << 20, 3)
    sys.argv, path, environment, folder = marshal.loads(request)
    sys.path[:] = [os.path.dirname(sys.argv[0]), *path]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    os.setpgid(0, 0)  # Ray gives each worker a process group of its own.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if "torch" in sys.modules:
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].seed()
    else:
        connection.set_inheritable(True)  # The script of the setup goes on as another program.
    connection.detach()  # It stays open until the process has ended.
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    become_the_worker(accept_in_a_fork(Path(sys.argv[1])))
