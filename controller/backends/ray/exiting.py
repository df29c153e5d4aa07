"""The end of a worker's process, in the order in which a Python program ends.

Ray's own exit kills the process's children and gives up its resources first. A checkpoint that a
thread or a child is still writing would be lost, so those steps come before Ray's.
"""

import atexit
import threading

import ray

_main_has_ended = threading.Event()


def let_the_main_thread_seem_to_end() -> None:
    """Threads that wait for its end go on at `finish_python`, although Ray still needs it then."""
    main = vars(threading.main_thread())
    main["is_alive"], main["join"] = lambda: not _main_has_ended.is_set(), _main_has_ended.wait


def make_new_threads_count() -> None:
    """A thread is a daemon if the one that starts it is, and that of Ray's event loop may be."""
    vars(threading.current_thread())["_daemonic"] = False


def finish_python() -> None:
    """Wait for the threads that are not daemons, and run the `atexit` functions.

    CPython has no public names for these steps.
    """
    for end_thread_pools in reversed(vars(threading)["_threading_atexits"]):
        end_thread_pools()
    _main_has_ended.set()
    ours = threading.main_thread(), threading.current_thread()
    while left := [each for each in threading.enumerate() if not each.daemon and each not in ours]:
        left[0].join()
    atexit.unregister(ray.shutdown)  # It cannot run inside a task.
    atexit._run_exitfuncs()
