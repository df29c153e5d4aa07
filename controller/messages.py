"""What a driver and a worker's process say to each other.

A call to a rank is a `Request` that all ranks share, that rank's `Assignment`, and the pieces
that these two refer to by number. The answer is a small head, a `Reply` or a `Failure`, and a
body, which stays in the object store until someone needs it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from controller.heads import Common, Sent
from controller.packet import Packed
from controller.pieces import Read

Place = int | str  # of an argument: its position or its keyword


class Role(NamedTuple):
    """A worker to build in each process of a group."""

    cls: type
    args: Any
    kwargs: Any


class Request(NamedTuple):
    role: str
    method: str | Callable[..., Any]  # A function is called with the worker.
    places: list[Place]
    heads: dict[Place, tuple[Sent, bool]]  # with whether the batch is a bare TensorDict
    common: Common
    as_futures: list[Place]
    borrow: bool
    wants_template: bool


class Assignment(NamedTuple):
    values: dict[Place, int]  # the piece that holds each argument that is no batch
    batches: dict[Place, tuple[list[Read], np.ndarray | None]]  # with the row mask
    is_collected: bool


class Reply(NamedTuple):
    """The body is a batch's rows if `head` is given, and else the result itself."""

    type_name: str
    head: Sent | None = None
    length: int = 0
    has_columns: bool = False
    is_bare: bool = False
    row_mask: np.ndarray | None = None
    template: Packed | None = None  # the columns, with no rows


class Failure(NamedTuple):
    summary: str
    traceback: str = ""
    error: Packed | None = None
    died: bool = False
    wrote_to_store: bool = False
