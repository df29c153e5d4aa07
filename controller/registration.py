"""How a method declares the way it is called: `register` and `Dispatch`."""

# The last overload of `register` takes whatever the others do not.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, Literal, TypedDict, Unpack, overload

from controller.call.runtime import OPTIONS_MARK
from controller.dispatch.lists import AllToAll, ByRank, OneToAll, Unnamed
from controller.dispatch.mode import Execute, Mode
from controller.dispatch.queue import Fallback, Queue
from controller.dispatch.rows import RowsToBatch, RowsToList
from controller.dispatch.state import LiveState
from controller.dispatch.weights import JoinWeights
from controller.method import checked_options
from controller.signatures import (
    ReturnsFuture,
    ReturnsList,
    ReturnsOne,
    ReturnsWeights,
    TakesAnything,
)
from dataproto.transit import Key

AnyMode = Mode | Mapping[str, Callable[..., Any]]


class Dispatch:
    """The dispatch modes: how a call's arguments reach the ranks, and their results come back.

    Where rows are split, the shards' sizes differ by at most one, and all the batches of a call
    must have the same length. A `TensorDict` with one batch dimension is split like a batch, and a
    shard of one holds its filler's mask under `_dataproto_row_mask`. The result of a rank that got
    no rows is discarded, unless the whole batch was empty.

    A mode of your own is a dict of two functions, which run on the driver. `dispatch_fn(group,
    *args, **kwargs)` returns `(args, kwargs)` in which each value is a list by rank, and
    `collect_fn(group, results)` makes the call's result. With `pad` or `balance`, `dispatch_fn`
    gets a batch whose `chunk(group.world_size)` gives the planned shards. These functions and a
    `fallback` may call a group. Such a call goes just ahead of the one that they serve.

    If no batch of a call has any column, as when every row fell back to `DataProto()`, there is
    nothing to plan by. A method whose options name a column is then not run, if its mode returns a
    batch. The result has no rows, and keeps the input's metrics.
    """

    DP_COMPUTE_PROTO: Final = RowsToBatch("DP_COMPUTE_PROTO")
    """Batches are split by row, other arguments go to every rank, and the results are joined."""
    DP_COMPUTE_PROTO_WITH_FUNC: Final = RowsToBatch("DP_COMPUTE_PROTO_WITH_FUNC")
    """verl's name for `DP_COMPUTE_PROTO` when the first argument is a function."""
    DP_COMPUTE_METRIC: Final = RowsToList("DP_COMPUTE_METRIC")
    """Batches are split by row, and the result is a list.

    If `pad`, `balance` or `together` moved or added rows, an array with a value for each row cannot
    be put back in order, and raises `ResultError`. So does a moved batch with rows and metrics.
    """
    ONE_TO_ALL: Final = OneToAll()
    """Every rank gets the arguments, and the result is a list by rank."""
    DP_COMPUTE: Final = ByRank()
    """Each argument is a list by rank, and so is the result."""
    ALL_TO_ALL: Final = AllToAll()
    """`DP_COMPUTE` if every argument is a list with an item for each rank; else `ONE_TO_ALL`."""
    WEIGHTS: Final = JoinWeights()
    """Every rank gets the arguments and returns its part of a model. The result is a `Weights`."""
    STATE: Final = LiveState()
    """Each rank returns its live objects by name, for `Checkpoints` to save and to load into."""

    @staticmethod
    def mesh(name: str) -> RowsToBatch:
        """`DP_COMPUTE_PROTO` over the shards that the workers declared with `register_mesh`."""
        return RowsToBatch(f"mesh({name!r})", name)

    @staticmethod
    def queue(
        rows: int = 1,
        *,
        slots: int = 1,
        retries: int = 0,
        timeout: float | None = None,
        fallback: Fallback | None = None,
        mesh: str | None = None,
    ) -> Queue:
        """Cut the batch into pieces, and give each to a worker that is free.

        The results are joined in input order. A call with no batch is one piece, and returns its
        result as it is. The method must hold no collective, other than within one replica of
        `mesh`. With `retries` or `fallback`, a worker that dies, hangs or keeps failing is replaced
        while the others go on.

        ```python
        @register(Dispatch.queue(rows=1, slots=32, retries=2, timeout=300))
        async def generate(self, prompts): ...
        ```

        A piece goes to the worker with a free slot and the least work. Under load, a worker's small
        ready pieces travel in one message. With `together`, a piece has as many whole sets as fit
        in `rows`, and at least one. With `balance`, the costliest pieces start first. `totals` are
        those of the whole call.

        An async piece is cancelled at its timeout, and its worker is lost if it has not ended 3
        seconds later. If a plain method or a `replay` call may be blocking the event loop, the
        piece first gets its timeout once more, or the group's if the worker cannot be replaced.

        If a worker is lost with several pieces, none uses up a try. Each runs again alone, so that
        a second loss shows which is to blame. A retry waits up to 300 seconds for a worker that has
        not failed it. A sick worker gets a trial after its peers' next success, and then after 2, 4
        and up to 1,024 more. A stateful session counts as one try.

        Args:
            rows: How many rows a piece has.
            slots: How many pieces a worker runs at once. More than one needs an `async def`.
            retries: How many more tries a piece gets if it raises, times out or loses its process.
            timeout: The seconds that a try may take. The default is the group's `timeout`.
            fallback: `fallback(piece, error)` makes the result of a piece that has no tries left.
                It runs on the driver, up to 16 at once, and what it raises fails the call. In a
                call with no batch, `piece` is None.
            mesh: A mesh that the workers have declared. A piece goes to all ranks of one replica.
                A worker that is lost with such a piece is not replaced.
        """
        return Queue(rows, slots, retries, timeout, fallback, mesh)


_UNNAMED: Final = Unnamed()


class _Keywords(TypedDict, total=False):
    pad: bool
    balance: Key | None
    columns: Iterable[Key] | None
    copy: bool
    together: Key | None
    pad_values: Mapping[Key, Any] | None
    totals: Iterable[Key] | None
    replay: bool | Literal["never"] | None
    overlap: bool
    priority: int


@overload
def register(
    dispatch_mode: AnyMode = ...,
    *,
    execute_mode: Literal[Execute.RANK_ZERO],
    blocking: Literal[True] = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsOne: ...
@overload
def register(
    dispatch_mode: AnyMode,
    execute_mode: Literal[Execute.RANK_ZERO],
    blocking: Literal[True] = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsOne: ...
@overload
def register(
    dispatch_mode: RowsToBatch | Queue,
    execute_mode: Execute = ...,
    blocking: Literal[True] = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsOne: ...
@overload
def register(
    dispatch_mode: JoinWeights,
    execute_mode: Execute = ...,
    blocking: Literal[True] = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsWeights: ...
@overload
def register(
    dispatch_mode: OneToAll | RowsToList,
    execute_mode: Execute = ...,
    blocking: Literal[True] = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsList: ...
@overload
def register(
    dispatch_mode: AnyMode = ...,
    execute_mode: Execute = ...,
    *,
    blocking: Literal[False],
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> ReturnsFuture: ...
@overload
def register(
    dispatch_mode: AnyMode = ...,
    execute_mode: Execute = ...,
    blocking: bool = ...,
    materialize_futures: bool = ...,
    **options: Unpack[_Keywords],
) -> TakesAnything: ...
def register(
    dispatch_mode: AnyMode = _UNNAMED,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
    materialize_futures: bool = True,
    *,
    pad: bool = False,
    balance: Key | None = None,
    columns: Iterable[Key] | None = None,
    copy: bool = True,
    together: Key | None = None,
    pad_values: Mapping[Key, Any] | None = None,
    totals: Iterable[Key] | None = None,
    replay: bool | Literal["never"] | None = None,
    overlap: bool = False,
    priority: int = 0,
) -> Any:
    """Make a worker's method callable on its group.

    A combination of options that has no meaning raises `DataProtoError` here.

    ```python
    @register(Dispatch.DP_COMPUTE_PROTO, balance="attention_mask", totals=["response_mask"])
    def update(self, data): ...
    ```

    Args:
        dispatch_mode: A mode of `Dispatch`, or a dict of your own `dispatch_fn` and `collect_fn`.
            With none, every rank gets the arguments, and lists with an item for each rank raise.
        execute_mode: With `Execute.RANK_ZERO`, only rank 0 is called.
        blocking: With False, a call returns a `DataProtoFuture`, as `submit` always does.
        materialize_futures: With False, a future reaches the method as an object with `get()`.
        pad: Give the shards equal sizes. Filler rows have `row_mask` False and leave the result.
        balance: Give the shards near-equal sums of this column. Few rows are exchanged, until the
            heaviest shard is within 1% of the mean, so most stay on the worker that made them. If
            that fails, all are dealt afresh where that is more level. Only the costs decide.
        columns: Only these columns travel.
        copy: With False, the method only reads its batches, and gets the store's own memory. In a
            call with no batch, that holds for the tensors of any argument. The memory is valid
            while the worker refers to it. If a call is caught writing to a future's result, that
            future raises from then on. A shard that had to be gathered is kept until the next call.
        together: Rows with one value in this column go to one rank or piece, so shards may differ
            more in size. Filler has a value there that no real row has.
        pad_values: Results of different widths are right-padded with these values when joined.
        totals: Columns whose sum over the whole call the method can read with `data.total`.
        replay: True if the method sets a worker's state, as loading weights does. It then waits
            for that worker's earlier pieces. If it fails, so do later pieces and calls with a
            batch, until it succeeds. A new worker repeats its last call, and also earlier ones with
            tensors of other names, such as buckets. False if it sets no state. "never" if the
            state cannot be repeated, so that losing a worker breaks the group. A group that can
            replace workers needs one of the three for each method with no batch that returns None
            or takes tensors.
        overlap: Later work may start while this async method runs, as for one that serves for good.
            The group's `timeout` does not apply to it.
        priority: The call overtakes the unsent queue calls and open sessions of a lower priority.
            A `replay` call also does not wait for running pieces of a lower priority.
    """
    options = checked_options(dict(locals()), is_async=None)

    def mark(method: Any) -> Any:
        if hasattr(method, OPTIONS_MARK):  # Registered under another name, whose options must stay.
            method = _alias(method)
        function = getattr(method, "__func__", method)
        options.dispatch_mode.check(options, inspect.iscoroutinefunction(function))
        setattr(function, OPTIONS_MARK, options)
        return method

    return mark


def _alias(method: Callable[..., Any]) -> Callable[..., Any]:
    def plain(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    return functools.wraps(method)(awaiting if inspect.iscoroutinefunction(method) else plain)
