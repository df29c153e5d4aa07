import json
import math
import resource
import signal

import pytest

from dataproto import DataProtoError, JsonlLogger, Metrics, TensorBoardLogger, WandbLogger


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


def test_tensorboard_reads_the_values_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with TensorBoardLogger(tmp_path) as logger:
        logger.log({"actor/loss": 0.5}, step=1)
        logger.log({"actor/loss": 0.25}, step=2)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("actor/loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.25)]


def test_wandb_reads_the_values_back(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    with WandbLogger(project="test", settings=settings) as logger:
        logger.log({"loss": 0.5}, step=2)
        logger.log({"loss": 0.25}, step=2)
    wandb.teardown()
    # The file is a 7-byte header, then records that each follow a checksum, a length and a type.
    data, logged = next(tmp_path.rglob("*.wandb")).read_bytes()[7:], []
    while data:
        length = int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7 : 7 + length]).history.item, data[7 + length :]
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        logged += [(row["step"], row["loss"])] if row else []
    assert logged == [(2, 0.5), (2, 0.25)]
