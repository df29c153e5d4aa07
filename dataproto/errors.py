"""The errors that misuse raises."""

import importlib
from types import ModuleType


class DataProtoError(ValueError):
    """Bad input. Whatever the failed operation was given is left as it was."""


class MissingKeyError(DataProtoError, KeyError):
    """A name that is not there; also a `KeyError`, as any mapping's would be."""

    __str__ = DataProtoError.__str__  # KeyError would print the message's repr.


class RowIndexError(DataProtoError, IndexError):
    """A row that is not there; also an `IndexError`, as any sequence's would be."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataProtoError(
            f"This needs {module}, which cannot be imported ({error}). Install the extra "
            f"{extra!r}: run pip install '.[{extra}]' in a clone of dataproto."
        ) from error
