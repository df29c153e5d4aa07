"""Being stuck in one thread while a test looks on from another."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from controller import Dispatch, Worker, register

gate = threading.Event()  # Local workers share it with the test.


def blocked(*ignored):
    assert gate.wait(60)


@contextlib.contextmanager
def meanwhile(function, *args, release=gate.set):
    """Run `function` in a thread. The block's end releases it, and raises what it has raised."""
    gate.clear()
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(function, *args)
        try:
            yield
        finally:
            release()
    future.result()


class Learner(Worker):
    def __init__(self, prepare=None):
        if prepare:
            prepare(self)

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def update(self, function, *args):
        return function(self, *args)

    @register(Dispatch.queue())
    def score(self, function, *args):
        return function(self, *args)


class Generator(Learner):
    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self, weights):
        pass

    @register(Dispatch.queue(slots=4))
    async def generate(self, function, *args):
        return await function(self, *args)
