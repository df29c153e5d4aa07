"""What a driver and a worker's process say to each other.

A message to a rank is a list: the call's `Request`, the rank's `Assignment`, and then the objects
that the assignment refers to by number. The answer is a small `Reply`, which goes to the driver,
and a body, which stays in the object store until someone needs it.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from controller.transport.fields import SentFields, SharedValues, is_inline
from controller.transport.packet import Packed, pack
from controller.transport.reads import Read
from controller.transport.store import Handle
from controller.transport.values import ValueHeader
from controller.transport.weights.writer import Manifest
from dataproto.transit import Column, Key, Schema, ShardInfo

ArgumentKey = int | str  # an argument's position or its keyword
Message = list[Handle]


class WeightsMessage(list[Any]):
    """A message whose answer has any number of chunks, each an object of its own.

    Its body is a `Packet` with no data, whose `handles` are those of the chunks.
    """


class Request(NamedTuple):
    """What all the ranks of a call are told. It travels as a plain tuple, which pickles quicker."""

    # What to run, and how:
    role: str | None  # With None, `method` is a function of the whole process's `Host`.
    method: str | Callable[..., Any]  # A function is called with the worker.
    borrow: bool  # `copy=False`
    as_futures: tuple[ArgumentKey, ...]  # `materialize_futures=False`
    timeout: float | None  # after which an async piece is cancelled
    is_traced: bool
    chunk_bytes: int | None  # of `Dispatch.WEIGHTS` alone
    # What the tasks share:
    tasks: int  # how many the call has
    info: ShardInfo | None  # if the call splits rows
    summed_keys: Sequence[Key]
    batches: list[tuple[Schema, SentFields]]
    shared: SharedValues | None  # None if the batches have no such values


class BatchAt(NamedTuple):
    """How to read a task's rows of one batch."""

    number: int  # in `Request.batches`
    length: int
    reads: list[Read]
    row_mask: np.ndarray | None


class ListAt(NamedTuple):
    """A list or tuple whose items are read one by one."""

    sequence: type
    items: list["ArgumentAt"]


# Where a worker finds an argument. A plain value is the number of the object that holds it.
ArgumentAt = int | BatchAt | ListAt
Assignment = tuple[int, dict[ArgumentKey, ArgumentAt]]  # the task's number, and its arguments


class Envelope(NamedTuple):
    """What is known only when a message is sent."""

    number: int  # of this attempt, in its group
    is_collected: bool
    failed_tries: int = 0  # of a piece


class Cause(Enum):
    RAISED = auto()
    TIMED_OUT = auto()  # and was cancelled
    LOST = auto()  # Its input was lost with a node.
    STORE_FULL = auto()
    INTERRUPTED = auto()  # by Ctrl-C, on the local backend


class Failure(NamedTuple):
    cause: Cause
    summary: str
    traceback: str = ""
    exception: Packed | None = None
    wrote_to_store: bool = False


class BatchHeader(NamedTuple):
    """All of a returned batch but its rows."""

    schema: bytes  # pickled, so that the driver unpickles once what thousands of pieces share
    length: int
    fields: SentFields
    row_mask: np.ndarray | None
    sizes: dict[Column, int]
    sums: dict[Column, np.ndarray]
    has_sharded_tensor: bool = False  # among its objects or settings


Header = BatchHeader | ValueHeader | Manifest  # what the driver is told of a result


class Timing(NamedTuple):
    """One run of a method, for a trace."""

    start: float
    end: float
    rows: int
    bytes_in: int
    bytes_out: int


class Reply(NamedTuple):
    """The part of an answer that goes to the driver. It travels as a plain tuple, for speed."""

    result: Header | Failure
    small_body: bytes | None = None  # A body that is cheaper to send along than to store.
    in_process_group: bool = False
    has_stepped: bool = False  # whether a torch optimizer has, in this worker
    seconds: float = 0.0  # that the worker spent on the message
    timing: Timing | None = None

    def packed(self) -> Packed:
        header = self.result
        is_plain = isinstance(header, ValueHeader) or (
            isinstance(header, BatchHeader) and is_inline(header.fields)
        )
        return pack(tuple(self), is_plain=is_plain)


def returned_none(reply: Reply) -> bool:
    return isinstance(reply.result, ValueHeader) and reply.result.type_name == "NoneType"
