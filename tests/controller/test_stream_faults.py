"""What a stream meets in a long run, and its saved folder."""

import gc
import json
import pickle
import shutil
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch

from controller import Stream, WorkerError, WorkerGroup
from controller.stream import selection
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.engine import Engine, column, prompt_at, prompts
from tests.controller.probe import echo
from tests.controller.scheduling.held import Held
from tests.controller.scheduling.test_scheduler import interrupt_repeatedly

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def local():
    with WorkerGroup(Engine, 2, backend="local") as group:
        yield group


def failing_on(engines, bad, times=1000):
    starts = Counter()

    def produce(prompt):
        starts[i := column(prompt, "id")[0]] += 1
        fails = i in bad and starts[i] <= times
        return engines.run.submit(lambda worker, piece: 1 / 0 if fails else piece, prompt)

    return produce


def units_of(stream):
    return [column(batch, "unit") for batch in stream]


def test_an_error_names_its_unit(engines):
    stream = Stream(prompts(44), failing_on(engines, {41}, times=4), 11, retries=1)
    assert len([next(stream) for _ in range(3)]) == 3
    for _ in range(2):
        with pytest.raises(WorkerError, match=r"^In unit 41: On rows \[0\]: run failed") as caught:
            next(stream)
        assert caught.value.unit == pickle.loads(pickle.dumps(caught.value)).unit == 41
    batch = next(stream)
    assert column(batch, "unit") == list(range(33, 44))
    assert reduce_metrics(batch.get_metrics())["stream/retries"] == 2


@pytest.mark.parametrize("slack", [0, 2])
def test_a_unit_that_always_fails_can_be_skipped(engines, caplog, slack):
    options = {"retries": 2, "on_error": "skip", "max_staleness": 1 + slack}
    stream = Stream(prompts(7), failing_on(engines, {2}), 3, **options)
    whole = DataProto.concat([batch.get() for batch in stream])
    assert sorted(column(whole, "unit")) == [0, 1, 3, 4, 5, 6]
    reduced = reduce_metrics(whole.metrics.merge(stream.metrics))
    assert [reduced[f"stream/{key}"] for key in ("retries", "failed", "rejected")] == [2, 1, 1]
    assert stream.counts["rejected"] == 1 and "Unit 2 failed" in caplog.text


def test_skipping_everything_raises_in_the_end(local, caplog):
    caplog.set_level("ERROR")
    stream = Stream(prompt_at, failing_on(local, range(1000)), 1, on_error="skip")
    with pytest.raises(DataProtoError, match="100 units in a row.*ZeroDivisionError"):
        next(stream)


def test_a_closed_group_raises_whatever_the_settings(local):
    with Held(local):
        stream = Stream(prompt_at, local.generate.submit, 2, ahead=9, retries=5, on_error="skip")
        stream._top_up()
        local.close()
        with pytest.raises(WorkerError, match="closed") as caught:
            next(stream)
    assert caught.value.unit is None
    assert stream.counts == {"started": 20, "delivered": 0, "rejected": 0, "pending": 20}


def test_a_restart_repeats_the_load_that_it_cut_short(local):
    with Held(local):
        stream = Stream(prompts(40), local.generate.submit, 2, ahead=9)
        stream._top_up()
        local.load.submit(5)
        local.restart()
    batches = [batch.get() for batch in stream]
    assert column(whole := DataProto.concat(batches), "unit") == list(range(40))
    assert column(whole, "version") == [5] * 40


def test_a_source_that_runs_out_is_an_error(local):
    loader = map(prompt_at, range(5))
    stream = Stream(lambda i: next(loader), local.generate.submit, 4)
    with pytest.raises(DataProtoError, match="source raised StopIteration.*returns None"):
        list(stream)
    assert stream.counts["pending"] == 5


def test_close_cancels_the_calls_that_feed_a_unit(local, probes):
    generate, scorer = local.generate.options(slots=1), probes("local", 2)
    with Held(local) as held, Held(scorer):
        shared = local.run.options(slots=1).submit(lambda worker: "made before the stream")
        made = []

        def produce(unit):
            made.append(generate.submit(unit))
            return scorer.queued.submit(lambda worker, data, _: data, made[-1], shared)

        with Stream(prompt_at, produce, 16) as stream:
            stream._top_up()
        assert len(held.ranks) == 3 and sum(future.done() for future in made) == 30
    assert shared.get() == "made before the stream"


@pytest.mark.parametrize(
    ("odd", "reason"),
    [({"x": torch.ones(1, 3)}, "pad_values"), ({"y": torch.ones(1, 2)}, "'[xy]'")],
)
def test_units_that_cannot_be_joined_raise_and_stay_pending(local, odd, reason):
    def source(i):
        return DataProto(odd if i else {"x": torch.ones(1, 2)}) if i < 2 else None

    stream = Stream(source, lambda unit: local.run.submit(lambda w, piece: piece, unit), 2)
    for _ in range(2):
        with pytest.raises(DataProtoError, match=rf"units \[0, 1\].*{reason}"):
            next(stream)
    assert stream.counts == {"started": 2, "delivered": 0, "rejected": 0, "pending": 2}


@pytest.mark.parametrize("kept", [{1}, {2}], ids=["with a kept unit's", "among the rejected"])
def test_a_label_too_many_is_raised_once(local, kept):
    def label(worker, piece):
        [i] = column(piece, "id")
        if i < 2:
            piece.metrics.add("score", [1.0] * 600, by=[f"{i}-{n}" for n in range(600)])
        return piece

    keep = lambda future: column(future, "id")[0] in kept  # noqa: E731
    stream = Stream(prompts(3), lambda unit: local.run.submit(label, unit), 1, keep=keep)
    with pytest.raises(DataProtoError, match="the limit is 1,000"):
        next(stream)
    assert units_of(stream) == [sorted(kept)]


@pytest.mark.parametrize("pending", [["2", "3"], [2, 2.5], [2, 9], [-1, 2]])
def test_pending_units_that_cannot_be_are_refused_at_once(local, pending):
    stream = Stream(prompts(6), local.generate.submit, 2)
    next(stream)
    with pytest.raises(DataProtoError, match="Cannot load"):
        stream.load_state_dict(stream.state_dict() | {"pending": pending})
    assert units_of(stream) == [[2, 3], [4, 5]]


def test_choosing_units_out_of_order_is_linear(monkeypatch):
    counted = Counter()

    def counting(heap, pop=selection.heapq.heappop):
        counted[size] += 1
        return pop(heap)

    monkeypatch.setattr(selection.heapq, "heappop", counting)
    for size in 100, 1000:
        chosen = selection.Selection(size, 3, is_in_order=False)
        for number in reversed(range(2 * size)):
            chosen.add(number, 0), chosen.finish(number)
        for kept in range(size):
            assert chosen.next(0, kept) == kept
            chosen.remove(kept)
    assert counted == {100: 99, 1000: 999}


@pytest.mark.timeout(30)
def test_units_that_share_a_failed_load_raise_each_time(local):
    loaded = local.load.submit(1, failing=[0])
    stream = Stream(prompt_at, lambda unit: local.generate.submit(unit, loaded), 2)
    for _ in range(3):
        with pytest.raises(WorkerError, match="cannot load 1"):
            next(stream)


def test_a_produce_that_raises_is_the_units_failure(local):
    def produce(unit):
        return local.generate.submit(unit, 0 / (column(unit, "id")[0] - 1))

    with pytest.raises(ZeroDivisionError, match="In unit 1") as caught:
        next(Stream(prompts(4), produce, 2))
    assert caught.value.unit == 1
    assert units_of(Stream(prompts(4), produce, 2, on_error="skip")) == [[0, 2], [3]]


def test_a_unit_that_had_failed_is_skipped_after_a_resume_too(local, tmp_path):
    next(first := Stream(prompts(8), failing_on(local, {3}), 2, on_error="skip"))
    first.save(tmp_path)
    (second := Stream(prompts(8), failing_on(local, ()), 2, on_error="skip")).load(tmp_path)
    assert units_of(second) == units_of(first) == [[2, 4], [5, 6], [7]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_at_any_moment_leaves_a_stream_whole(local, is_async):
    async def episode(unit):
        return await local.run.submit(echo, unit)

    produce = episode if is_async else lambda unit: local.run.submit(echo, unit)
    with Stream(prompt_at, produce, 3, on_error="skip") as stream:
        for _ in interrupt_repeatedly(lambda: next(stream), 60):
            state = stream.state_dict(wait=True)
            Stream(prompt_at, produce, 3).load_state_dict(state)
            first = state["delivered"]
            assert state["pending"] == list(range(first, state["started"]))
            assert column(next(stream), "unit") == [first, first + 1, first + 2]


def test_a_failed_load_keeps_no_dropped_group_alive():
    def fail_and_drop():
        group = WorkerGroup(Engine, 1, backend="local")
        with pytest.raises(WorkerError):
            group.load(group.run.submit(lambda worker: 1 / 0))
        return weakref.ref(group)

    dropped = fail_and_drop()
    for _ in range(100):  # Its threads may still be letting go of the call.
        gc.collect()
        if dropped() is None:
            break
    assert dropped() is None


# The folder


def saved(local, folder, batches=1):
    stream = Stream(prompts(8), local.generate.submit, 2)
    for _ in range(batches):
        next(stream)
    stream.save(folder)
    return stream


def resumed(local, folder, **options):
    stream = Stream(prompts(8), local.generate.submit, 2)
    stream.load(folder, **options)
    return stream


def test_a_later_save_replaces_an_earlier_one_and_leaves_other_files(local, tmp_path):
    (tmp_path / "model.txt").write_text("kept")
    saved(local, tmp_path), saved(local, tmp_path, batches=2)
    assert units_of(resumed(local, tmp_path)) == [[4, 5], [6, 7]]
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "model.txt").read_text() == "kept"


def test_a_save_that_fails_leaves_the_earlier_one_whole(local, tmp_path, monkeypatch):
    saved(local, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_text", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        saved(local, tmp_path, batches=2)
    assert units_of(resumed(local, tmp_path)) == [[2, 3], [4, 5], [6, 7]]


def test_objects_that_need_pickle_load_only_if_allowed(local, tmp_path):
    source = lambda i: DataProto(None, {"path": [Path(str(i))]})  # noqa: E731
    stream = Stream(source, lambda unit: local.run.submit(lambda w, piece: piece, unit), 1)
    next(stream), stream.save(tmp_path)
    with pytest.raises(DataProtoError, match="allow_pickle"):
        stream.load(tmp_path)
    stream.load(tmp_path, allow_pickle=True)
    assert next(stream).get().non_tensor_batch["path"].tolist() == [Path("1")]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda index: index.unlink(), "holds no saved stream"),
        (lambda index: index.write_text("{"), "is damaged"),
        (lambda index: index.write_text("[" * 100_000), "is damaged"),
        (lambda index: index.write_text(json.dumps({"folder_version": 3})), "newer version 3"),
        (lambda index: next(index.parent.glob("*/2.*")).unlink(), "2.safetensors is missing"),
        (
            lambda index: shutil.copy(*(next(index.parent.glob(f"*/{n}.*")) for n in (2, 3))),
            "3.safetensors is not as it was saved",
        ),
    ],
)
def test_a_damaged_folder_is_refused_and_changes_nothing(local, tmp_path, damage, reason):
    stream = saved(local, tmp_path)
    damage(tmp_path / "stream.json")
    with pytest.raises(DataProtoError, match=reason):
        stream.load(tmp_path)
    assert units_of(stream) == [[2, 3], [4, 5], [6, 7]]


def test_any_flipped_bit_of_the_index_is_noticed(local, tmp_path):
    stream, index = saved(local, tmp_path), tmp_path / "stream.json"
    whole = index.read_bytes()
    for place in range(len(whole)):
        index.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 7]) + whole[place + 1 :]
        )
        with pytest.raises(DataProtoError):
            stream.load(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_version_opens(local, version):
    local.load(9)
    batches = [batch.get() for batch in resumed(local, FIXTURES / f"stream-version-{version}")]
    assert [column(each, "unit") for each in batches] == [[2, 3], [4, 5], [6, 7]]
    assert [column(each, "version") for each in batches] == [[0, 0], [9, 9], [9, 9]]
    assert column(batches[0], "staleness") == [1, 1]
