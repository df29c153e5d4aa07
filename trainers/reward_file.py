"""The reward function that `--reward file.py:function` names."""

import hashlib
import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from dataproto import DataProtoError


class RewardFile:
    """It is pickled as the file's text, which each worker then runs."""

    def __init__(self, target: str, source: bytes | None = None) -> None:
        file, _, name = target.rpartition(":")
        if not file or not name.isidentifier():
            raise DataProtoError(f"The reward must be given as file.py:function, not {target!r}.")
        self._target, self._source = target, Path(file).read_bytes() if source is None else source
        sys.path.append(str(Path(file).parent))  # for the modules beside it
        spec = importlib.machinery.ModuleSpec(_module_name(Path(file)), None, origin=file)
        self._module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        self._module.__file__ = file
        try:
            exec(compile(self._source, file, "exec"), vars(self._module))
        except (Exception, SystemExit) as error:
            raise DataProtoError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
        if not callable(function := getattr(self._module, name, None)):
            names = [key for key, value in vars(self._module).items() if inspect.isfunction(value)]
            raise DataProtoError(f"{file} has no function {name!r}. It has {names}.")
        self.__wrapped__ = function  # So `inspect.signature` gives the function's own.
        self.fingerprint = hashlib.sha256(name.encode() + self._source).hexdigest()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A process pool pickles a function by its module's name, and local ranks have a copy each.
        sys.modules[self._module.__name__] = self._module
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return RewardFile, (self._target, self._source)


def _module_name(file: Path) -> str:
    """The name by which a spawned process imports the file, unless that is another module's."""
    found = (
        None if "." in file.stem or file.stem == "__main__" else importlib.util.find_spec(file.stem)
    )
    return file.stem if found and found.origin == str(file) else "_reward"
