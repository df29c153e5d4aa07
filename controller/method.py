"""`Method`: a registered method as the driver calls it, and its type for an editor."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, Self, TypeVar, cast

from controller.call.call import Call, abandon
from controller.call.runtime import Runtime
from controller.call.spec import mode_of
from controller.call.submit import Hold, submit
from controller.control import waiting
from controller.dispatch.custom import Custom
from controller.dispatch.mode import CallSpec, Execute, Mode, Options
from controller.errors import WorkerError
from controller.future import DataProtoFuture
from dataproto import DataProtoError
from dataproto.transit import key_list

Params = ParamSpec("Params")
Returns = TypeVar("Returns")

_OPTIONS = {field.name for field in dataclasses.fields(Options)}


class Group(Protocol):
    _runtime: Runtime


class Method(Generic[Params, Returns]):
    """A registered method, bound to a group. Calling it calls the workers, and waits for them."""

    def __init__(self, group: Group, spec: CallSpec, session: Hold | None = None) -> None:
        """A group makes its methods itself."""
        self._group, self._spec, self._session = group, spec, session
        self._member = group._runtime.member(spec.rules.role, spec.method)
        self.__doc__, self.__name__ = self._member.function.__doc__, spec.method

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Returns:
        """Make the call, and wait for its result. With `blocking=False`, return its future.

        Arguments that do not fit the method's signature raise `WorkerError` before anything is
        sent, unless the mode is a custom pair. Ctrl-C drops the call if it has not been sent.
        """
        if not self._spec.options.blocking:
            return cast(Returns, self.submit(*args, **kwargs))
        waiting.refuse_to_block(f"the blocking call of {self._spec.method}")
        call = self._submit(args, kwargs)
        try:
            return cast(Returns, DataProtoFuture(call).get())
        except (KeyboardInterrupt, DataProtoError):  # Nobody is left to read it, if it is unsent.
            abandon([call])
            raise

    def submit(self, /, *args: Params.args, **kwargs: Params.kwargs) -> DataProtoFuture[Returns]:
        """Make the call without waiting for it, or for the futures among its arguments.

        The workers get the arguments as they are now, whatever you do to them afterwards.
        """
        return DataProtoFuture(self._submit(args, kwargs))

    def options(self, **overrides: Any) -> Self:
        """This method with other values for any option of `register` or of `Dispatch.queue`.

        ```python
        score = verifier.score.options(retries=config.retries, timeout=config.timeout)
        ```
        """
        old, runtime = self._spec, self._group._runtime
        options = checked_options({**vars(old.options), **overrides}, old.rules.is_async)
        spec = runtime.spec(old.rules.role, old.method, options)
        if self._session is not None and not spec.rules.slots:
            raise DataProtoError("A session's calls are a queue's. Call other modes on the group.")
        runtime.expect(spec)
        return type(self)(self._group, spec, self._session)

    # With these, `help` and `inspect` take it for the worker's own method.

    if not TYPE_CHECKING:  # A checker would accept any attribute.

        def __getattr__(self, name: str) -> inspect.Signature:
            if name != "__signature__":  # As a property, it would be the class's signature too.
                raise AttributeError(f"A group's method has no attribute {name!r}.")
            return self._member.signature or inspect.signature(self._member.function)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __repr__(self) -> str:
        mode = self._spec.options.dispatch_mode
        return f"<group method {self.__name__}{inspect.signature(self)}, {mode}>"

    # Private

    def _submit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        spec, group, session = self._spec, self._group, self._session
        if session is not None and session.is_released:
            raise DataProtoError(f"The session of {spec.method} is closed. Call it in the block.")
        shape = len(args), *kwargs
        if spec.mode.passes_arguments_on and shape not in self._member.accepted:
            self._check_signature(args, kwargs)
            self._member.accepted.add(shape)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return submit(group._runtime.scheduler, spec, given, group, session)

    def _check_signature(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        signature, name = self._member.signature, self._spec.method
        try:
            if signature is not None:
                signature.bind(*args, **kwargs)
        except TypeError as error:
            message = f"{name} was not sent: TypeError: {error}. It takes {signature}."
            raise WorkerError(message, (), name) from error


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
    if isinstance(values["priority"], bool) or not isinstance(values["priority"], numbers.Integral):
        raise DataProtoError(f"priority must be a whole number, not {values['priority']!r}.")
    if not (isinstance(values["replay"], bool | None) or values["replay"] == "never"):
        raise DataProtoError(f'replay must be True, False or "never", not {values["replay"]!r}.')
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
