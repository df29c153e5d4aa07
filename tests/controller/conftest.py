"""Groups that the tests of both backends share, since one on Ray takes seconds to start."""

import signal

import pytest

from controller import WorkerGroup
from tests.controller.engine import Engine
from tests.controller.probe import Probe


@pytest.fixture(scope="package")
def probes():
    """`probes(backend, size)` is a group of `Probe`s. Leave it as you found it."""
    groups = {}

    def group(backend, size):
        if (backend, size) not in groups:
            groups[backend, size] = WorkerGroup(Probe, size, backend=backend)
        return groups[backend, size]

    yield group
    for each in groups.values():
        each.close()


@pytest.fixture
def four(probes, backend):
    return probes(backend, 4)


@pytest.fixture
def two(probes, backend):
    return probes(backend, 2)


@pytest.fixture
def on_ray(backend):
    if backend != "ray":
        pytest.skip("the local backend runs one worker at a time")


@pytest.fixture
def heeds_ctrl_c():
    """A suite that is started in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="package")
def engine_groups():
    groups = {}
    yield groups
    for each in groups.values():
        each.close(timeout=0)


@pytest.fixture
def engines(engine_groups, backend):
    """Four `Engine`s with version 0. On the local backend they are new."""
    if backend == "local":
        with WorkerGroup(Engine, 4, backend="local") as group:
            yield group
        return
    if not engine_groups:
        engine_groups["ray"] = WorkerGroup(Engine, 4)
    engine_groups["ray"].load(0)
    engine_groups["ray"].everywhere(lambda worker: worker.notes.clear())
    yield engine_groups["ray"]
