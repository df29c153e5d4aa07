import json
import runpy
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from controller import Dispatch, register
from dataproto import reduce_metrics

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_async_example_learns_within_its_staleness_bound(monkeypatch, capsys, tmp_path):
    def run():
        runpy.run_path(str(EXAMPLES / "async_grpo.py"))
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    monkeypatch.setattr("sys.argv", ["async_grpo.py", "local", str(tmp_path)])
    log = run()
    # The example draws unseeded numbers, so each margin is many standard deviations.
    assert log[0]["reward"] < 0.55 < 0.7 < max(row["reward"] for row in log)
    assert max(row["max_staleness"] for row in log) in (1, 2)
    assert sum(row["stream/rejected"] for row in log) > 0
    assert sum(row.get("queue/retries", 0) for row in log) > 0
    assert all(row["step"] > len(log) // 5 * 5 >= 5 and row["reward"] > 0.55 for row in run())


def check_fsdp_against_one_process(workers, use_gpus):
    example = runpy.run_path(str(EXAMPLES / "fsdp.py"))

    class Watched(example["Learner"]):
        @register(
            Dispatch.mesh("actor"), balance="attention_mask", totals=["response_mask"], pad=True
        )
        def watched_update(self, data, max_tokens):
            with profile(activities=[ProfilerActivity.CPU]) as seen:
                out = self.update(data, max_tokens)
            self.called = {event.key for event in seen.key_averages()}
            return out

        @register(Dispatch.ONE_TO_ALL)
        def collectives(self):
            return {name for name in self.called if name.startswith("c10d::")}

    model = example["make_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with example["start"](Watched, workers, use_gpus) as group:
        # One micro-batch, several, about one a row, and a rank with no rows.
        for rows, max_tokens in [(13, 1000), (13, 30), (7, 12), (1, 12)]:
            data = example["make_batch"](rows)
            mask = data.batch["response_mask"]
            logits = model(data.batch["input_ids"])[mask]
            loss = torch.nn.functional.cross_entropy(logits, data.batch["labels"][mask])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            found = reduce_metrics(group.watched_update(data, max_tokens).metrics)
            wanted = [parameter.grad for parameter in model.parameters()]
            joined = [torch.cat(shards) for shards in zip(*group.gradients())]
            torch.testing.assert_close(joined, wanted, rtol=1e-4, atol=1e-6)
            assert found == pytest.approx({"loss": loss.item()}, rel=1e-4)
            fsdps = {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_"}
            # One rank needs no collective, and recent versions of FSDP2 skip them.
            assert all(
                each == fsdps if workers > 1 else each <= fsdps for each in group.collectives()
            )


@pytest.mark.ray
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_fsdp_on_ray_has_the_gradients_of_one_process(workers):
    check_fsdp_against_one_process(workers, use_gpus=False)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fsdp_on_gpus_has_the_gradients_of_one_process():
    check_fsdp_against_one_process(min(torch.cuda.device_count(), 2), use_gpus=True)


@pytest.mark.ray
def test_generators_of_another_size_follow_the_learner_through_a_resume(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "sharded_weights.py"))
    found = example["main"](learners=3, generators=2, resumed_learners=1)

    model, wanted = example["make_model"](), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for _ in found:
        batch = example["make_batch"](13).batch
        mask = batch["response_mask"]
        optimizer.zero_grad()
        logits = model(batch["input_ids"])[mask]
        torch.nn.functional.cross_entropy(logits, batch["labels"][mask]).backward()
        optimizer.step()
        wanted.append(model(example["TOKENS"]).detach())
    assert len(found) == 6
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
