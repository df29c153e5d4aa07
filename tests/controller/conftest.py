"""Groups that the tests of both backends share, since one on Ray takes seconds to start."""

import pytest

from controller import WorkerGroup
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
