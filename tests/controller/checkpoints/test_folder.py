"""Which steps a folder keeps, and what happens when it is damaged, full or not shared."""

import asyncio
import json
import os
import resource
import shutil
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from controller import Checkpoints, Stream, WorkerError
from dataproto import BestTracker, DataProto, DataProtoError, JsonlLogger
from tests.controller.checkpoints.holder import Box, Holder, draw, files_of, holders, learner, train

ROW = DataProto({"x": torch.zeros(1)})
actions = st.one_of(
    st.tuples(st.just("save"), st.integers(0, 6), st.sampled_from([None, None, "best", "first"])),
    st.tuples(st.just("resume"), st.integers(0, 6) | st.sampled_from(["best", "first"]), st.none()),
)


@settings(max_examples=40)
@given(st.lists(actions, min_size=4, max_size=10), st.integers(1, 2))
def test_the_steps_and_tags_follow_the_rules(tmp_path_factory, actions, keep):
    folder, box = tmp_path_factory.mktemp("rules"), Box()
    checkpoints, values, tags, resumed = Checkpoints(folder, keep, box=box), {}, {}, None

    def step_of(which):
        return max((s for s in values if which == s or which in tags[s]), default=None)

    for number, (action, which, tag) in enumerate(actions):
        has_gone_back = action == "save" and resumed is not None and resumed < which
        if action == "resume" and step_of(which) is None:
            with pytest.raises(DataProtoError, match="has no checkpoint"):
                checkpoints.resume(which)
        elif action == "resume":
            resumed = checkpoints.resume(which)
            assert (resumed, box.value) == (step_of(which), values[resumed])
        elif which < max(values, default=0) and not has_gone_back:
            with pytest.raises(DataProtoError, match=f"has the later step {max(values)}"):
                checkpoints.save(which, tag)
        else:
            box.value, resumed = number, None
            checkpoints.save(which, tag)
            tags[which] = {tag} | (tags[which] if which in values and not has_gone_back else set())
            values = {step: values[step] for step in values if step < which} | {which: number}
            kept = [*sorted(values)[-keep:], step_of("best"), step_of("first")]
            values = {step: values[step] for step in values if step in kept}
        assert checkpoints.steps == sorted(values)
        assert {path.name for path in folder.glob("*")} == {".lock", *(f"step-{s}" for s in values)}


def test_an_empty_folder_gives_0_once(tmp_path):
    checkpoints = Checkpoints(tmp_path / "new/run", keep=None, box=Box())
    assert (checkpoints.steps, checkpoints.resume()) == ([], 0)
    with pytest.raises(DataProtoError, match="nothing to go back to"):
        checkpoints.resume()
    for step in range(3):
        checkpoints.save(step)
    assert (checkpoints.steps, checkpoints.resume(), checkpoints.resume(0)) == ([0, 1, 2], 2, 0)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    for name in "step-2/mine", "step-x/mine", ".notes.partial", "step-007":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before, checkpoints = files_of(tmp_path), Checkpoints(tmp_path, keep=1)
    with pytest.raises(DataProtoError, match="checkpoint.json is missing"):
        checkpoints.save(2)
    checkpoints.save(3), checkpoints.save(4)
    assert files_of(tmp_path).items() >= before.items()


@pytest.fixture
def run(tmp_path):
    """Checkpoints of steps 1 and 2, a learner, a stream and a box, which have all gone on since."""
    with holders(2, learner()) as group, Stream(lambda _: ROW, group.echo.submit, 1) as stream:
        parts = {"learner": group.state, "stream": stream, "box": (box := Box())}
        checkpoints = Checkpoints(tmp_path, **parts)
        for step in 1, 2, 3:
            group.run(train), next(stream)
            box.value = torch.tensor(step)
            if step < 3:
                checkpoints.save(step)

        def state():
            of_ranks = group.run(lambda w: repr([each.state_dict() for each in w.objects.values()]))
            return of_ranks, stream.state_dict(), box.value.item(), torch.get_rng_state().tolist()

        draw()
        yield checkpoints, group, parts, state


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_any_file_that_is_cut_flipped_or_missing_is_refused_and_nothing_changes(run, tmp_path):
    checkpoints, _, _, state = run
    before, files = state(), files_of(tmp_path / "step-2")
    assert len(files) == 13
    for path, content in files.items():
        older = tmp_path / "step-1" / path.relative_to(tmp_path / "step-2")
        flips = [flipped(content, at) for at in (0, len(content) // 2, len(content) - 1)]
        swapped = {older.read_bytes()} - {content} if older.exists() else ()
        for damaged in None, b"", content[:-1], *flips, *swapped:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            problem = rf"step 2 is damaged: {path} .*resume\(1\): the older steps are \[1\]"
            with pytest.raises(DataProtoError, match=problem):
                checkpoints.resume()
        path.write_bytes(content)
    assert state() == before
    (tmp_path / "step-2/checkpoint.json").unlink()
    assert checkpoints.resume(1) == 1
    checkpoints.save(2)
    assert checkpoints.resume() == 2 and state()[2] == 1


def test_a_manifest_may_be_spelled_in_another_way_but_not_be_newer(run, tmp_path):
    checkpoints, *_ = run
    content = json.loads((manifest := tmp_path / "step-2/checkpoint.json").read_text())
    manifest.write_text(json.dumps(content, sort_keys=True) + "\r\n", "utf-8-sig")
    assert checkpoints.resume() == 2
    manifest.write_text(json.dumps(content | {"version": 2}))
    for action in checkpoints.resume, lambda: checkpoints.save(3):
        with pytest.raises(DataProtoError, match="newer version 2. Upgrade"):
            action()
    assert checkpoints.steps == [1, 2]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda objects: objects.pop("schedule"), "also has 'schedule'"),
        (lambda objects: objects.update(more=Box()), "On rank 0 of Holder: .* has no 'more'"),
        (lambda objects: objects.update(learner(width=7)(None)), r"\(6, 5\).*but \(7, 5\)"),
        (lambda objects: objects["model"].double(), "float32 in the checkpoint, but .*float64"),
    ],
)
def test_objects_that_do_not_fit_are_refused_and_nothing_changes(run, change, problem):
    checkpoints, group, _, state = run
    group.run(lambda worker: change(worker.objects) and None)
    before = state()
    with pytest.raises(DataProtoError, match=problem):
        checkpoints.resume()
    assert state() == before


def test_the_order_of_an_optimizers_parameters_does_not_matter(run):
    checkpoints, group, _, _ = run
    group.run(lambda worker: worker.objects["optimizer"].param_groups[0]["params"].reverse())
    checkpoints.resume()
    assert group.run(train, 2) == [train(Holder(learner()), 4)[2:]] * 2


def test_a_part_that_is_missing_or_extra_is_refused(run, tmp_path):
    _, _, parts, state = run
    before = state()
    for others in {"learner": parts["learner"]}, parts | {"more": Box()}, parts | {"stream": Box()}:
        with pytest.raises(DataProtoError, match=r"are box \(object\), learner \(group\), stream"):
            Checkpoints(tmp_path, **others).resume()
    assert state() == before


def test_after_a_resume_that_stopped_halfway_nothing_is_saved(tmp_path):
    Checkpoints(tmp_path, best=BestTracker("loss", "min")).save(1)
    checkpoints = Checkpoints(tmp_path, best=BestTracker("loss", "max"))
    with pytest.raises(DataProtoError, match="not the state of a BestTracker"):
        checkpoints.resume()
    with pytest.raises(DataProtoError, match="stopped halfway"):
        checkpoints.save(2)


@pytest.mark.parametrize("most_bytes", [0, 300, 3000, 12_000, 100_000])
def test_a_full_disk_costs_no_checkpoint(run, tmp_path, most_bytes):
    checkpoints, group, _, _ = run
    group.run(lambda worker: worker.objects.update(large=torch.ones(50_000)))
    before, limits = files_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(DataProtoError, match=r"save step 2 .*too large.*has the steps \[1, 2\]"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            checkpoints.save(2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(tmp_path) == before
    checkpoints.save(3)
    assert checkpoints.resume() == 3


def test_a_checkpoint_is_on_disk_before_an_older_one_goes(run, tmp_path, monkeypatch):
    synced, sync, remove = set(), os.fsync, shutil.rmtree

    def noted_sync(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        sync(descriptor)

    def checked_remove(path, **options):
        wanted = [tmp_path, tmp_path / "step-3", *(tmp_path / "step-3").rglob("*")]
        assert [each for each in wanted if each.stat().st_ino not in synced] == []
        remove(path, **options)

    monkeypatch.setattr(os, "fsync", noted_sync)
    monkeypatch.setattr(shutil, "rmtree", checked_remove)
    run[0].save(3)
    assert not (tmp_path / "step-1").exists()


def test_a_failure_that_nobody_has_read_is_raised_in_place_of_a_save(run):
    checkpoints, group, _, _ = run
    with holders(1, None) as other:
        for each in group, other:
            held = each.run.submit(lambda worker: 1 / 0)
            with pytest.raises(WorkerError, match="ZeroDivisionError"):
                checkpoints.save(3)
            assert held.done() and checkpoints.steps == [1, 2]
    checkpoints.save(3)


def test_a_save_waits_for_the_episodes_and_pieces_that_change_its_parts(tmp_path):
    async def count(worker):
        await asyncio.sleep(0.01)
        worker.objects["count"] += 1

    async def episode(unit):
        await asyncio.sleep(0.03 * unit)
        await group.piece.submit(count)
        box.value += 1
        return ROW

    box = Box(0)
    with (
        holders(1, lambda worker: {"count": torch.tensor(0)}) as group,
        Stream(lambda unit: unit, episode, 1, ahead=2) as stream,
    ):
        checkpoints = Checkpoints(tmp_path, box=box, group=group.state, stream=stream)
        next(stream), group.piece.submit(count), checkpoints.save(1), next(stream)
        checkpoints.resume()
        assert (box.value, group.run(lambda worker: worker.objects["count"])) == (3, [4])


def test_a_restarted_group_neither_trains_nor_saves_until_it_is_resumed(run):
    checkpoints, group, _, state = run
    group.restart()
    with pytest.raises(DataProtoError, match=r"new workers.*Call resume\(\)"):
        checkpoints.save(3)
    checkpoints.resume()
    wanted = state()
    group.restart()
    with pytest.raises(WorkerError, match="lack the state that Checkpoints.resume sets"):
        group.echo(ROW)
    assert checkpoints.resume() == 2 and state() == wanted and len(group.echo(ROW)) == 1


def test_a_stream_with_other_settings_starts_its_pending_units_anew(run, tmp_path):
    _, group, parts, _ = run
    with Stream(lambda _: ROW, group.echo.submit, 3, ahead=0) as stream:
        Checkpoints(tmp_path, **parts | {"stream": stream}).resume()
        rows = next(stream).get().batch
    assert (rows["unit"].tolist(), rows["staleness"].tolist()) == ([2, 3, 4], [0, 0, 0])


def test_a_log_has_each_step_once_also_if_the_run_ended_before_its_first_save(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"step": 50}\n')  # of an earlier run
    for last_step in 2, 1, 4, 0, 5:
        with JsonlLogger(path) as log:
            checkpoints = Checkpoints(tmp_path, log=log)
            for step in range(checkpoints.resume() + 1, last_step + 1):
                log.log({}, step)
                if step == 3:
                    checkpoints.save(step)
        steps = [json.loads(line)["step"] for line in path.read_text().splitlines()]
        assert steps == [50, *range(1, (last_step or 4) + 1)]
