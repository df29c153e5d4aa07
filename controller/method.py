"""`Method`: a registered method as the driver calls it, and its type for an editor."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, ParamSpec, Self, TypeVar, cast

from controller.call import Endpoint, mode_of, submit
from controller.dispatch.custom import Custom
from controller.dispatch.mode import Execute, Mode, Options
from controller.future import DataProtoFuture
from controller.transport.blocks import summed_keys
from dataproto import DataProtoError
from dataproto.transit import key_list

Params = ParamSpec("Params")
Returns = TypeVar("Returns")

_OPTIONS = {field.name for field in dataclasses.fields(Options)}


class Method(Generic[Params, Returns]):
    """A registered method, bound to a group. Calling it calls the workers, and waits for them."""

    def __init__(
        self, endpoint: Callable[[Options], Endpoint], options: Options, function: Any
    ) -> None:
        """A group makes its methods itself."""
        self._endpoint, self._options, self._function = endpoint, options, function
        self.__doc__ = function.__doc__
        summed_keys.update(options.summed_keys())

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Returns:
        """Make the call, and wait for its result. With `blocking=False`, return its future."""
        call = submit(self._endpoint(self._options), args, kwargs)
        future: DataProtoFuture[Any] = DataProtoFuture(call)
        if not self._options.blocking:
            return cast(Returns, future)
        try:
            return future.get()
        except KeyboardInterrupt:  # Nobody is left to read it, so it need not be sent.
            call.cancel()
            raise

    def submit(self, /, *args: Params.args, **kwargs: Params.kwargs) -> DataProtoFuture[Returns]:
        """Make the call without waiting for it, or for the futures among its arguments.

        The workers get the arguments as they are now, whatever you do to them afterwards.
        """
        return DataProtoFuture(submit(self._endpoint(self._options), args, kwargs))

    def options(self, **overrides: Any) -> Self:
        """This method with other values for any option of `register` or of `Dispatch.queue`.

        ```python
        score = verifier.score.options(retries=config.retries, timeout=config.timeout)
        ```
        """
        is_async = inspect.iscoroutinefunction(self._function)
        options = checked_options({**vars(self._options), **overrides}, is_async)
        return type(self)(self._endpoint, options, self._function)

    # With these, `help` and `inspect` take it for the worker's own method.

    @property
    def __signature__(self) -> inspect.Signature | None:
        return self._endpoint(self._options).signature or inspect.signature(self._function)

    @property
    def __name__(self) -> str:
        return self._endpoint(self._options).name

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<group method {self.__name__}{self.__signature__}, {self._options.dispatch_mode}>"


def checked_options(given: Mapping[str, Any], is_async: bool | None) -> Options:
    """`Options` from what a user wrote. Names that are not `register`'s are the mode's own."""
    values = {name: value for name, value in given.items() if name in _OPTIONS}
    mode = _as_mode(values["dispatch_mode"])
    if own := {name: value for name, value in given.items() if name not in _OPTIONS}:
        mode = mode.with_options(own)
    if not isinstance(values["execute_mode"], Execute):
        raise DataProtoError(f"execute_mode must be an Execute, not {values['execute_mode']!r}.")
    if not isinstance(values["pad_values"] or {}, Mapping):
        raise DataProtoError(
            "pad_values must be a dict, of columns and the values to pad them with."
        )
    for name in ("balance", "together"):
        if not isinstance(values[name], str | tuple | None):
            raise DataProtoError(f"{name} must name one column, not {values[name]!r}.")
    values["dispatch_mode"], values["pad_values"] = mode, dict(values["pad_values"] or {})
    values["columns"] = None if values["columns"] is None else _keys(values["columns"])
    values["totals"] = _keys(values["totals"])
    options = Options(**values)
    mode.check(options, is_async)
    mode_of(options).check(options, is_async)
    return options


def _keys(keys: Iterable[Any] | None) -> tuple[Any, ...]:
    return tuple(key_list(keys))


def _as_mode(given: Any) -> Mode:
    if isinstance(given, Mode):
        return given
    if isinstance(given, Mapping):
        return Custom("custom", given.get("dispatch_fn"), given.get("collect_fn"))  # type: ignore[arg-type]
    hint = " Write @register(), with parentheses." if callable(given) else ""
    raise DataProtoError(
        f"dispatch_mode must be a Dispatch, or a dict of dispatch_fn and collect_fn, "
        f"not {given!r}.{hint}"
    )
