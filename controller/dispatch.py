"""How a method declares the way it is called: `register`, `Dispatch` and `Execute`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from dataproto import DataProtoError
from dataproto.columns import Key
from dataproto.validation import key_list

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "_dataproto_options"


class Send(Enum):
    """What each rank gets."""

    ROWS = auto()  # its shard of every batch, and all of any other argument
    SAME = auto()  # every argument
    ITEMS = auto()  # its item of every argument, each a list by rank
    ITEMS_OR_SAME = auto()  # ITEMS if every argument is such a list
    CUSTOM = auto()  # its item of what `dispatch_fn` makes of the arguments


@dataclass(frozen=True, repr=False)
class Dispatch:
    """A dispatch mode: one of the constants, or `Dispatch.mesh(name)`."""

    name: str
    _send: Send
    _concat: bool = False  # else the result is a list by rank
    _mesh: str | None = None
    _pair: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    ONE_TO_ALL: ClassVar[Dispatch]
    ALL_TO_ALL: ClassVar[Dispatch]
    DP_COMPUTE: ClassVar[Dispatch]
    DP_COMPUTE_PROTO: ClassVar[Dispatch]
    DP_COMPUTE_PROTO_WITH_FUNC: ClassVar[Dispatch]
    DP_COMPUTE_METRIC: ClassVar[Dispatch]

    @staticmethod
    def mesh(name: str) -> Dispatch:
        """`DP_COMPUTE_PROTO` over the shards that the workers declared with `register_mesh`."""
        return Dispatch(f"mesh({name!r})", Send.ROWS, _concat=True, _mesh=name)

    def __repr__(self) -> str:
        return f"Dispatch.{self.name}"


Dispatch.ONE_TO_ALL = Dispatch("ONE_TO_ALL", Send.SAME)
Dispatch.ALL_TO_ALL = Dispatch("ALL_TO_ALL", Send.ITEMS_OR_SAME)
Dispatch.DP_COMPUTE = Dispatch("DP_COMPUTE", Send.ITEMS)
Dispatch.DP_COMPUTE_PROTO = Dispatch("DP_COMPUTE_PROTO", Send.ROWS, _concat=True)
Dispatch.DP_COMPUTE_PROTO_WITH_FUNC = Dispatch("DP_COMPUTE_PROTO_WITH_FUNC", Send.ROWS, True)
Dispatch.DP_COMPUTE_METRIC = Dispatch("DP_COMPUTE_METRIC", Send.ROWS)


class Execute(Enum):
    ALL = auto()
    RANK_ZERO = auto()  # Rank 0 alone gets the arguments as they are, and returns its bare result.


@dataclass(frozen=True)
class Options:
    """What `register` was told of one method."""

    dispatch: Dispatch
    execute: Execute = Execute.ALL
    blocking: bool = True
    pad: bool = False
    balance: Key | None = None
    columns: tuple[Key, ...] | None = None
    copy: bool = True
    materialize_futures: bool = True

    @property
    def send(self) -> Send:
        return Send.SAME if self.execute is Execute.RANK_ZERO else self.dispatch._send


def register(
    dispatch_mode: Dispatch | Mapping[str, Callable[..., Any]] = Dispatch.ALL_TO_ALL,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
    materialize_futures: bool = True,
    *,
    pad: bool = False,
    balance: Key | None = None,
    columns: Iterable[Key] | None = None,
    copy: bool = True,
) -> Callable[[Function], Function]:
    """Make a worker's method callable on its group.

    - `blocking=False`: a call returns a `DataProtoFuture`, as `group.method.submit` always does.
    - `pad`: shards get equal sizes. Filler rows have `row_mask` False and leave the result.
    - `balance`: shards get near-equal sums of this column. The result is back in input order.
    - `columns`: only these columns travel.
    - `copy=False`: the method only reads its batches, and gets the object store's own memory.
    - `materialize_futures=False`: a future reaches the method as an object with `get()`.
    """
    if not isinstance(execute_mode, Execute):
        raise DataProtoError(f"execute_mode must be an Execute, not {execute_mode!r}.")
    kept = None if columns is None else tuple(key_list(columns))
    options = Options(
        _mode(dispatch_mode), execute_mode, blocking, pad, balance, kept, copy, materialize_futures
    )
    if (pad or balance is not None) and options.send not in (Send.ROWS, Send.CUSTOM):
        raise DataProtoError(
            "pad and balance are for methods whose rows are split, and these are not. "
            "Use Dispatch.DP_COMPUTE_PROTO or Dispatch.mesh(...), with Execute.ALL."
        )

    def mark(method: Any) -> Any:
        if hasattr(method, _MARK):  # Registered under another name, whose options must stay.
            original = method
            method = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
        setattr(getattr(method, "__func__", method), _MARK, options)
        return method

    return mark


def custom(name: str, dispatch_fn: Callable[..., Any], collect_fn: Callable[..., Any]) -> Dispatch:
    if not (callable(dispatch_fn) and callable(collect_fn)):
        raise DataProtoError("A custom dispatch mode needs two functions: dispatch_fn, collect_fn.")
    return Dispatch(name, Send.CUSTOM, _pair=(dispatch_fn, collect_fn))


def methods_of(cls: type) -> dict[str, Any]:
    """Every method of a class, by name."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    unbound = {name: getattr(member, "__func__", member) for name, member in members.items()}
    return {name: member for name, member in unbound.items() if callable(member)}


def registered(cls: type) -> dict[str, Options]:
    marks = {name: getattr(method, _MARK, None) for name, method in methods_of(cls).items()}
    return {name: options for name, options in marks.items() if isinstance(options, Options)}


def _mode(given: Any) -> Dispatch:
    if isinstance(given, Dispatch):
        return given
    if isinstance(given, Mapping):
        return custom("custom", given.get("dispatch_fn"), given.get("collect_fn"))  # type: ignore[arg-type]
    hint = " Write @register(), with parentheses." if callable(given) else ""
    raise DataProtoError(
        f"dispatch_mode must be a Dispatch, or a dict of dispatch_fn and collect_fn, "
        f"not {given!r}.{hint}"
    )
