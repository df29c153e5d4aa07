"""The reward function that `--reward file.py:function` names."""

import atexit
import hashlib
import importlib
import inspect
import shutil
import sys
import tempfile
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
        # A process pool pickles a function by its module's name, and a spawned process imports
        # that. The file may be on another node or have another module's name, so this stands in.
        folder = Path(tempfile.mkdtemp(prefix="dataproto_reward_"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        stand_in = f"__file__ = {file!a}\nexec(compile({self._source!r}, __file__, 'exec'))\n"
        (folder / f"{folder.name}.py").write_text(stand_in)
        sys.path += [str(folder), str(Path(file).parent)]  # The second has the modules beside it.
        try:
            module = importlib.import_module(folder.name)
        except (Exception, SystemExit) as error:
            raise DataProtoError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
        if not callable(function := getattr(module, name, None)):
            names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise DataProtoError(f"{file} has no function {name!r}. It has {names}.")
        self.__wrapped__ = function  # So `inspect.signature` gives the function's own.
        self.fingerprint = hashlib.sha256(name.encode() + self._source).hexdigest()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return RewardFile, (self._target, self._source)
