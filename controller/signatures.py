"""What `register` does to a method's type. Only type checkers use these.

A registered method has two types. On a worker it is the method as written. On the class, which is
what `typed(group)` is declared to return, it is the `Method` that the driver calls.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from controller.future import DataProtoFuture
from controller.method import Method
from controller.weights import Weights

P = ParamSpec("P")
R = TypeVar("R")
OnWorker = TypeVar("OnWorker", covariant=True)
OnGroup = TypeVar("OnGroup", covariant=True)

Plain = Callable[Concatenate[Any, P], R]
Async = Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]


class Registered(Protocol[OnWorker, OnGroup]):
    @overload
    def __get__(self, instance: None, owner: type, /) -> OnGroup: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> OnWorker: ...


class ReturnsOne(Protocol):
    """The results are joined, or there is only one."""

    @overload
    def __call__(
        self, method: Async[P, R], /
    ) -> Registered[Callable[P, Coroutine[Any, Any, R]], Method[P, R]]: ...
    @overload
    def __call__(self, method: Plain[P, R], /) -> Registered[Callable[P, R], Method[P, R]]: ...


class ReturnsList(Protocol):
    """Every rank gets the arguments, or its rows of them, and has its place in a list."""

    @overload
    def __call__(
        self, method: Async[P, R], /
    ) -> Registered[Callable[P, Coroutine[Any, Any, R]], Method[P, list[R]]]: ...
    @overload
    def __call__(
        self, method: Plain[P, R], /
    ) -> Registered[Callable[P, R], Method[P, list[R]]]: ...


class ReturnsWeights(Protocol):
    """The ranks' parts of a model are joined."""

    def __call__(
        self, method: Plain[P, R], /
    ) -> Registered[Callable[P, R], Method[P, Weights]]: ...


class NonBlockingMethod(Method[..., DataProtoFuture[Any]]):
    """Its `submit` returns what its call does, and not a future of that."""

    submit: Callable[..., DataProtoFuture[Any]]


class ReturnsFuture(Protocol):
    """`blocking=False`."""

    def __call__(self, method: Plain[P, R], /) -> Registered[Callable[P, R], NonBlockingMethod]: ...


class TakesAnything(Protocol):
    """The driver's arguments are not the method's: they are lists, or a `dispatch_fn`'s."""

    def __call__(self, method: Plain[P, R], /) -> Registered[Callable[P, R], Method[..., Any]]: ...
