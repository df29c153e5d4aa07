"""The bytes that cross the link between two hosts, beside the least that could.

The hosts are two network namespaces with one link and no route out, which takes root and iproute2.
Each has a Ray node and two workers, and the driver is on the first. The workers make a batch of 256
rows: an `id`, a `cost` and eight wide columns, 67 MB in all. Linux counts the link's bytes in both
directions, from before the call that makes the data until it has been read, so data that is sent
early counts too, as do Ray's own messages. Each figure is the smallest of three tries, since Ray's
heartbeats fall in some. The least is the size of the values that are read on another host than the
one that made them, each counted once. For `balance`, the workers report which rows those are.

The ids are one kilobyte, less than the messages of any call. So their target is what reading them
adds to a call whose rows nobody reads.

The share of a batch that `balance` sends across is counted on 256 rows a rank, with the costs of
`balance.py`. The rows are jagged, so a costly row is also a large one. With four ranks the share
varies from batch to batch, so it is that of ten batches together, each read once.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import psutil
import ray
import torch

from benchmarks.balance import CASES, GROUP, ROWS_A_RANK, log_normal
from benchmarks.jobs import WORKERS
from benchmarks.measuring import missed, target
from controller import Dispatch, Execute, Worker, WorkerGroup, register
from dataproto import DataProto

ROOT = Path(__file__).parents[1]
ROWS, WIDTH, WEIGHTS = 256, 4096, 4_000_000
WIDE = [f"wide{number}" for number in range(8)]
COSTS = torch.randint(1, WIDTH, (ROWS,), generator=torch.Generator().manual_seed(0))
NUMBER_BYTES = 8
BATCHES, NUMBERS_A_TOKEN = 10, 4


def host() -> str:
    return ray.util.get_node_ip_address()


def wide_column(ids: torch.Tensor, key: str) -> torch.Tensor:
    return ids[:, None] * WIDTH + torch.arange(WIDTH) + WIDE.index(key)


class Maker(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    def make(self, data: DataProto) -> DataProto:
        ids = data.batch["id"]
        return DataProto({"id": ids, "cost": COSTS[ids]} | {k: wide_column(ids, k) for k in WIDE})

    @register(Dispatch.DP_COMPUTE_PROTO)
    def locate(self, data: DataProto) -> DataProto:
        return DataProto(non_tensor_batch={"host": [host()] * len(data)})

    @register(Dispatch.DP_COMPUTE_PROTO, balance="cost", copy=False)
    def read(self, data: DataProto) -> DataProto:
        if not all(data.batch[key].equal(wide_column(data.batch["id"], key)) for key in WIDE):
            raise AssertionError("A balanced shard has the wrong rows")
        return self.locate(data)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def make_jagged(self, data: DataProto) -> DataProto:
        offsets = torch.nn.functional.pad(data.batch["cost"].cumsum(0), (1, 0))
        values = torch.ones(int(offsets[-1]), NUMBERS_A_TOKEN, dtype=torch.int64)
        data.batch["tokens"] = torch.nested.nested_tensor_from_jagged(values, offsets)
        return data

    @register(Dispatch.DP_COMPUTE_PROTO, balance="cost", copy=False)
    def read_jagged(self, data: DataProto) -> None:
        if not data.batch["tokens"].offsets().diff().equal(data.batch["cost"]):
            raise AssertionError("A balanced shard has the wrong rows")

    @register(Dispatch.ONE_TO_ALL, execute_mode=Execute.RANK_ZERO)
    def weights(self) -> dict[str, torch.Tensor]:
        return {"weight": torch.arange(WEIGHTS)}

    @register(Dispatch.ONE_TO_ALL)
    def load(self, weights: dict[str, torch.Tensor]) -> None:
        if not weights["weight"].equal(torch.arange(WEIGHTS)):
            raise AssertionError("A worker got the wrong weights")


def link_bytes() -> int:
    link = psutil.net_io_counters(pernic=True)["link0"]
    return link.bytes_sent + link.bytes_recv


def crossing(job: Callable[[], object]) -> int:
    counts = []
    for _ in range(3):
        before = link_bytes()
        job()
        counts.append(link_bytes() - before)
    return min(counts)


def compare(job: str, found: int, least: int) -> None:
    print(f"{job}: {found / 1e6:.2f} MB cross, and the least is {least / 1e6:.2f} MB")
    target(f"{job}, bytes over the least", found / least, most=1.25)


def measure(group: WorkerGroup) -> None:
    ids = torch.arange(ROWS)
    prompts = DataProto({"id": ids})
    made_on = group.locate(prompts).non_tensor_batch["host"]
    far_rows = int((made_on != host()).sum())
    if far_rows != ROWS // 2:
        raise AssertionError("The workers are not spread evenly over the two hosts")

    def select(key: str, expected: torch.Tensor) -> None:
        if not group.make.submit(prompts).select([key]).get().batch[key].equal(expected):
            raise AssertionError(f"The driver got the wrong column {key!r}")

    def read_balanced() -> DataProto:
        return group.read(group.make.submit(prompts))

    unread = crossing(lambda: group.make.submit(prompts).get_metrics())
    found = crossing(lambda: select("id", ids))
    print(f"the driver selects id: {found / 1e3:.1f} kB cross, {unread / 1e3:.1f} with no row read")
    target("kB that cross when no row is read", unread / 1e3, most=100)
    target("kB that reading the ids adds", (found - unread) / 1e3, most=10)

    found = crossing(lambda: select(WIDE[0], wide_column(ids, WIDE[0])))
    compare("the driver selects one wide column", found, far_rows * WIDTH * NUMBER_BYTES)

    moved_rows = int((read_balanced().non_tensor_batch["host"] != made_on).sum())
    row_bytes = (len(WIDE) * WIDTH + 2) * NUMBER_BYTES
    compare("a balanced call", crossing(read_balanced), moved_rows * row_bytes)

    found = crossing(lambda: group.load(group.weights.submit()))
    compare("weights for every worker", found, WEIGHTS * NUMBER_BYTES)


def measure_balance(group: WorkerGroup) -> None:
    uids = torch.arange(WORKERS * ROWS_A_RANK) // GROUP
    for case, (alike, together) in CASES.items():
        read = group.read_jagged.options(together="uid" if together else None)
        before, whole = link_bytes(), 0
        for seed in range(BATCHES):
            costs = torch.from_numpy(log_normal(len(uids), alike, seed))
            read(group.make_jagged.submit(DataProto({"uid": uids, "cost": costs})))
            whole += int(costs.sum()) * NUMBERS_A_TOKEN * NUMBER_BYTES
        found = link_bytes() - before
        print(f"balance with {case}: {found / 1e6:.1f} of {whole / 1e6:.1f} MB cross")
        target(f"{case}, % of bytes that cross", 100 * found / whole, most=8)


def can_make_hosts() -> bool:
    tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    return tools and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0


def run() -> None:
    if not can_make_hosts():
        missed.append("the bytes between hosts were not measured, which takes root and iproute2")
        return
    # As the first process of a PID namespace, the script takes every Ray process with it.
    alone = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as home:
        report = Path(home, "report.json")
        driver = [sys.executable, "-m", "benchmarks.hosts", report]
        command = [*alone, "bash", ROOT / "tests/trainers/two_hosts.sh", *driver]
        env = {**os.environ, "PATH": path, "HOME": home}
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The run on two hosts failed:\n{done.stdout}{done.stderr}")
        printed, missed_there = json.loads(report.read_text())
    print(printed, end="", flush=True)
    missed.extend(missed_there)


if __name__ == "__main__":  # the driver, on the first host
    with WorkerGroup(Maker, WORKERS) as makers, redirect_stdout(io.StringIO()) as output:
        measure(makers)
        measure_balance(makers)
    Path(sys.argv[1]).write_text(json.dumps([output.getvalue(), missed]))
