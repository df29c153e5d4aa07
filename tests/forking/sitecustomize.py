"""Ray's workers in the tests are forked from a process that has already imported torch.

Importing it takes a worker three seconds, and the tests start hundreds. Python runs this file at
its start, since `conftest.py` puts this folder on PYTHONPATH. A process that Ray starts as a worker
then hands its command line, environment and output to `server.py`, and lives as long as the fork
that runs them. Ray itself is imported anew in each worker, and runs unchanged. Before each
worker Ray runs a script that sets its variables, which is forked from a process that has Ray.

A test marked `cold` gets workers that start as a user's do.
"""

import os
import sys

IMPORTS = {
    "setup_worker.py": "ray",
    "default_worker.py": "torch tensordict torch.distributed.tensor hypothesis pytest "
    "requests yaml jsonschema google.protobuf.json_format",
}


def run_in_a_fork(folder, script):
    import fcntl
    import marshal
    import socket
    import subprocess

    # Each host of a test is a network namespace, and so needs a server of its own.
    path = os.path.join(folder, f"{os.stat('/proc/self/ns/net').st_ino}-{script}")
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection.connect_ex(path):
            server = [sys.executable, os.path.join(os.path.dirname(__file__), "server.py"), path]
            server += IMPORTS[script].split()
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            subprocess.Popen(server, start_new_session=True, **output).stdout.readline()
            connection.connect(path)
    request = marshal.dumps((sys.argv, sys.path, dict(os.environ), os.getcwd()))
    socket.send_fds(connection, [request], [0, 1, 2])
    connection.recv(1)  # It returns when the fork has ended.
    os._exit(0)


script, folder = os.path.basename(sys.argv[0]), os.environ.get("TEST_FORKS")
if script in IMPORTS and folder and not os.path.exists(os.path.join(folder, "cold")):
    run_in_a_fork(folder, script)
