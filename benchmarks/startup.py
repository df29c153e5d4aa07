"""From the start of a script to the first answer of four workers."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import show, target
from controller.backends.ray.start import quietly

_WORKER = """
class Hello(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def hello(self):
        return self.rank
"""
_SCRIPTS = {
    "verl": f"""
import ray
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
{_WORKER}
ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
pool = RayResourcePool([4], use_gpu=False, max_colocate_count=1)
group = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Hello)), device_name="cpu")
print(group.hello(), flush=True)
""",
    "dataproto": f"""
from controller import Dispatch, Worker, WorkerGroup, register
{_WORKER}
print(WorkerGroup(Hello, 4).hello(), flush=True)
""",
}


def seconds_to_answer(script: str) -> float:
    start, command = time.perf_counter(), [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for line in process.stdout or ():
            if line == b"[0, 1, 2, 3]\n":
                return time.perf_counter() - start
    raise AssertionError(f"This script gave no answer:\n{script}")


def run() -> None:
    for package in ("dataproto", "controller"):  # as pip has compiled verl
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with quietly():
        rounds = [{name: seconds_to_answer(s) for name, s in _SCRIPTS.items()} for _ in range(3)]
    times = {name: statistics.median(each[name] for each in rounds) for name in _SCRIPTS}
    show("start to first answer", times)
    target("start, time over verl's", times["dataproto"] / times["verl"], most=0.75)
