"""Workers on other nodes than the driver's, and nodes that come and go."""

import operator
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import ray
import torch

from controller import Dispatch, Stream, Worker, WorkerGroup, register, session, status
from tests.controller.backends.test_cluster import assert_nothing_is_left, quiet_cluster
from tests.controller.backends.watching import eventually, is_gone, ranks_of, start_descendants
from tests.controller.engine import Engine, column, prompts
from tests.controller.probe import Probe, wait_for
from tests.dataproto.test_container import tensors

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("no_shared_ray")]


class Movable(Worker):
    def __init__(self, folder):
        (folder / f"building {self.rank}").touch()
        wait_for(folder / "build")

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def run(self, function):
        return function(self)

    @register(Dispatch.queue(retries=1))
    def piece(self, data, path):
        (path.parent / f"running {self.rank}").touch()
        wait_for(path)
        return data


def place(worker):
    return ray.get_runtime_context().get_node_id(), os.getpid()


def cutters():
    actors = ray._private.state.actors().values()
    alive = [a for a in actors if a["ActorClassName"] == "Cutter" and a["State"] != "DEAD"]
    return len(alive)


@pytest.fixture(scope="class")
def cluster():
    with quiet_cluster() as cluster:
        yield cluster


class TestNodesThatComeAndGo:
    def test_a_group_waits_for_a_node_and_then_leaves_it_idle(self, cluster, monkeypatch):
        monkeypatch.setenv("DATAPROTO_AUTOSCALING", "1")
        with WorkerGroup(Probe, 1, cpus=0.1), ThreadPoolExecutor(1) as thread:
            starting = thread.submit(WorkerGroup, Probe, 1, gpus=1)
            eventually(lambda: "to hold 1 workers of 1 GPU each" in str(status()))
            node = cluster.add_node(num_cpus=0, num_gpus=1)
            with starting.result() as group:
                assert group.everywhere(place)[0][0] == node.node_id and cutters() == 2
            eventually(lambda: cutters() == 1, 60)
        cluster.remove_node(node)

    def test_a_cut_that_is_asked_for_while_the_nodes_last_group_closes_is_made(self, cluster):
        node = cluster.add_node(num_cpus=0, num_gpus=1)
        with ThreadPoolExecutor(1) as thread, WorkerGroup(Probe, 1, gpus=1) as group:

            class ClosesTheGroup:
                def __reduce__(self):
                    wait([thread.submit(group.close)], timeout=5)
                    return operator.itemgetter, (slice(2),)

            store = group._runtime.scheduler.backend.store
            assert store.get([store.derive(b"rows", node.node_id, ClosesTheGroup())]) == [b"ro"]
        eventually(lambda: cutters() == 0, 60)
        cluster.remove_node(node)

    def test_a_group_that_reserves_nothing_outlives_a_far_worker_and_its_node(
        self, cluster, tmp_path
    ):
        node = cluster.add_node(num_cpus=1)
        with ThreadPoolExecutor(1) as thread:
            starting = thread.submit(WorkerGroup, Movable, 2, args=[tmp_path])
            wait_for(tmp_path / "building 0"), wait_for(tmp_path / "building 1")
            eventually(
                lambda: (
                    "ranks 0-1:\n" in (text := str(status(stacks=True))) and "in __init__" in text
                ),
                60,
            )
            (tmp_path / "build").touch()

        with starting.result() as group:
            rows, (nodes, pids) = tensors(x=torch.arange(2)), zip(*group.run(place))
            far = nodes.index(node.node_id)
            family = group.run(start_descendants)[far]
            os.kill(pids[far], signal.SIGKILL)
            out = group.piece(rows, tmp_path / "build")
            assert out.batch["x"].tolist() == [0, 1] and not out.metrics  # No piece is charged.
            assert all(map(is_gone, family)) and group.run(place)[far][0] == node.node_id

            (tmp_path / f"running {far}").unlink(missing_ok=True)
            running = group.piece.submit(rows, tmp_path / "go")
            wait_for(tmp_path / f"running {far}")
            cluster.remove_node(node, allow_graceful=False)
            eventually(lambda: ranks_of(group)[far].state == "starting", 60)
            (tmp_path / "go").touch()
            out = running.get(60)
            assert out.batch["x"].tolist() == [0, 1] and not out.metrics
            assert [node for node, _ in group.run(place)] == [cluster.head_node.node_id] * 2

    def test_a_replica_lies_on_one_node_and_moves_when_that_is_lost(self, cluster):
        async def episode(prompt):
            with session(group, stateful=False) as one:
                return await one.generate.submit(prompt)

        def nodes():
            return [node for node, _ in group.everywhere(place)]

        lost, delivered, step = cluster.add_node(num_cpus=1), [], 0
        with WorkerGroup(Engine, 2, replicas=2, cpus=0.5) as group:
            before = nodes()
            assert before[0] == before[1] != before[2] == before[3] and lost.node_id in before
            with Stream(
                prompts(60), episode, 4, sync=lambda: group.load.submit(step), retries=1
            ) as stream:
                for batch in stream:  # No node has room for a successor, and nothing waits for it.
                    ages = column(batch, "staleness")
                    assert column(batch, "version") == [step - age for age in ages]
                    delivered, step = delivered + column(batch, "unit"), step + 1
                    if step == 3:
                        cluster.remove_node(lost, allow_graceful=False)
            assert delivered == list(range(60))
            spare = cluster.add_node(num_cpus=1)
            assert nodes() == [spare.node_id if n == lost.node_id else n for n in before]
            assert group.everywhere(lambda worker: worker.version) == [step] * 4
        assert_nothing_is_left(lost.node_id)
        cluster.remove_node(spare)


SCRIPT = """
import os, subprocess
from controller import Dispatch, Worker, WorkerGroup, register

class Here(Worker):
    @register(Dispatch.ONE_TO_ALL, replay=False)
    def write(self):
        with open("child", "w") as file:
            file.write(str(subprocess.Popen(["sleep", "600"]).pid))

group = WorkerGroup(Here, 1)
group.write()
"""


def test_under_uv_run_workers_are_in_the_drivers_folder_and_end_with_it(tmp_path):
    """Ray knows `uv run` by the command line of an ancestor, which a shell can have too."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "run").write_text(f'"{sys.executable}" "$1"; exit $?')
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = ["uv", "run", "script.py"]
    subprocess.run(
        command, executable="bash", cwd=tmp_path, env=os.environ | paths, check=True, timeout=120
    )
    child = int((tmp_path / "child").read_text())
    try:
        eventually(lambda: is_gone(child), 10)
    finally:
        if not is_gone(child):
            os.kill(child, signal.SIGKILL)
