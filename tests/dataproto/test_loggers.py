import dataclasses
import json
import math
import resource
import signal

import pytest

from dataproto import (
    DataProtoError,
    JsonlLogger,
    MetricAccumulator,
    Metrics,
    TensorBoardLogger,
    WandbLogger,
    reduce_metrics,
)
from tests.dataproto.test_metrics import recorded


def test_json_lines_are_strict_and_keep_nan(tmp_path):
    with JsonlLogger(tmp_path / "log.jsonl") as logger:
        logger.log({"a": 0.5, "b": math.nan, "c": -math.inf}, step=3)
        line = (tmp_path / "log.jsonl").read_text()  # before it is closed
        with pytest.raises(DataProtoError, match="reduce_metrics"):
            logger.log(Metrics({"a": [1, 2]}), step=4)
    record = json.loads(line, parse_constant=pytest.fail)
    assert record == {"step": 3, "a": 0.5, "b": "NaN", "c": "-Infinity"}


def test_a_write_that_does_not_fit_leaves_whole_lines(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with JsonlLogger(tmp_path / "log.jsonl") as logger, pytest.raises(OSError):
        logger.log({"a": 1}, step=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
        try:
            logger.log({"a": 2}, step=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "log.jsonl").read_text() == '{"step": 1, "a": 1.0}\n'


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text + '{"step": 4, "cut',
        lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n"),
    ],
)
def test_a_log_goes_back_to_its_state_when_it_is_next_written(tmp_path, edit):
    with JsonlLogger(path := tmp_path / "log.jsonl") as logger:
        for step in 1, 2, 2:
            logger.log({}, step)
        state = json.loads(json.dumps(logger.state_dict()))
        for step in 2, 1, 3:
            logger.log({}, step)
    path.write_text(edit(path.read_text()))
    with JsonlLogger(path) as logger:
        before = path.read_bytes()
        logger.load_state_dict(state)
        assert path.read_bytes() == before and logger.state_dict() == state
        logger.log({}, 3), logger.log({}, 4)
    assert [json.loads(line)["step"] for line in lines_of(path)] == [1, 2, 2, 3, 4]


@pytest.mark.parametrize(
    ("steps", "kept"), [([], []), ([3, 4], []), ([1], [1]), ([1, 2, 3], [1, 2])]
)
def test_a_log_that_lacks_the_saved_line_is_cut_by_its_steps(tmp_path, steps, kept):
    with JsonlLogger(tmp_path / "old") as old, JsonlLogger(tmp_path / "new") as new:
        old.log({"loss": 1}, 2)
        for step in steps:
            new.log({}, step)
        new.load_state_dict(old.state_dict())
        new.log({}, 3)
        with pytest.raises(DataProtoError, match="not the state of a JsonlLogger"):
            new.load_state_dict({"best": 1})
    assert [json.loads(line)["step"] for line in lines_of(tmp_path / "new")] == [*kept, 3]


def lines_of(path):
    return [line for line in path.read_text("utf-8-sig").splitlines() if line]


def test_tensorboard_reads_the_values_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with TensorBoardLogger(tmp_path) as logger:
        logger.log({"actor/loss": 0.5}, step=1)
        logger.log({"actor/loss": 0.25}, step=2)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("actor/loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.25)]


def lengths():
    return recorded("length", [1] * 7 + [65] * 3, reduce="distribution")


def test_tensorboard_gets_a_histogram_from_a_dict_that_was_joined_and_renamed(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interval = MetricAccumulator()
    interval.add(lengths())
    odd = Metrics()
    for key, values in {"same": [1e30] * 2, "inf": [1, math.inf], "nan": [math.nan]}.items():
        odd.add(key, values, reduce="distribution")
    with TensorBoardLogger(tmp_path) as logger:
        logger.log(reduce_metrics(odd) | {f"val/{k}": v for k, v in interval.flush().items()}, 3)
    events = EventAccumulator(str(tmp_path)).Reload()
    ((_, step, found),) = map(dataclasses.astuple, events.Histograms("val/length"))
    assert (step, *found[:5]) == pytest.approx((3, 1, 65, 10, 202, 7 + 3 * 65**2))
    assert found[5:] == (list(range(2, 66)), [7, *[0] * 62, 3])
    assert [events.Histograms(key)[0].histogram_value.num for key in ("same", "inf")] == [2, 1]
    assert events.Scalars("val/length/p90")[0].value == 65


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off"))
    yield wandb
    wandb.teardown()


def rows_in(wandb, folder):
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    # The file is a 7-byte header, then records that each follow a checksum, a length and a type.
    (path,) = folder.rglob("*.wandb")
    data, rows = path.read_bytes()[7:], []
    while data:
        length = int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7 : 7 + length]).history.item, data[7 + length :]
        rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
    return [row for row in rows if row]


def test_wandb_reads_the_values_back(wandb, tmp_path):
    with WandbLogger(project="test") as logger:
        logger.log({"loss": 0.5}, step=2)
        logger.log(reduce_metrics(lengths()) | {"loss": 0.25}, step=2)
    assert wandb.run is None
    *numbers, histogram = rows_in(wandb, tmp_path)
    assert [(row["step"], row["loss"]) for row in numbers] == [(2, 0.5), (2, 0.25)]
    assert (histogram["step"], histogram["length._type"]) == (2, "histogram")
    assert histogram["length.values"] == [7, *[0] * 62, 3]


def test_a_wandb_run_that_the_user_opened_stays_open(wandb, tmp_path):
    run = wandb.init(project="theirs")
    with pytest.raises(DataProtoError, match="open already.*project.*create_new"):
        WandbLogger(project="ours")
    with WandbLogger() as logger:
        logger.log({"loss": 0.5}, step=1)
    assert wandb.run is run
    run.log({"loss": 0.25})
    run.finish()
    assert [row["loss"] for row in rows_in(wandb, tmp_path)] == [0.5, 0.25]
