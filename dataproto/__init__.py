"""The batch that a driver and its workers exchange, and the metrics that ride with it.

The names here are the public interface; the modules behind them are private.
"""

from dataproto.container import DataProto, DataProtoConfig
from dataproto.errors import DataProtoError, MissingKeyError, RowIndexError
from dataproto.functions import (
    append_to_dict,
    collate_fn,
    list_of_dict_to_dict_of_list,
    pad_dataproto_to_divisor,
    union_numpy_dict,
    union_tensor_dict,
    unpad_dataproto,
)
from dataproto.item import DataProtoItem
from dataproto.metrics.accumulator import MetricAccumulator
from dataproto.metrics.best import BestTracker
from dataproto.metrics.loggers import JsonlLogger, Logger, TensorBoardLogger, WandbLogger
from dataproto.metrics.record import Metrics, reduce_metrics
from dataproto.micro_batches import MicroBatches

__all__ = [
    "BestTracker",
    "DataProto",
    "DataProtoConfig",
    "DataProtoError",
    "DataProtoItem",
    "JsonlLogger",
    "Logger",
    "MetricAccumulator",
    "Metrics",
    "MicroBatches",
    "MissingKeyError",
    "RowIndexError",
    "TensorBoardLogger",
    "WandbLogger",
    "append_to_dict",
    "collate_fn",
    "list_of_dict_to_dict_of_list",
    "pad_dataproto_to_divisor",
    "reduce_metrics",
    "union_numpy_dict",
    "union_tensor_dict",
    "unpad_dataproto",
]
