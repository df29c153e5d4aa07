"""Which entries an accumulator has counted: all that it was ever given, in very little memory.

A process numbers its entries consecutively, and tends to record the same keys in the same order at
every step. So a page of consecutive ids, with the key of each, compresses to a few dozen bytes.
"""

import base64
import zlib
from array import array
from typing import Any

_IDS_A_PAGE = 1024
_BLANK = array("I", [0]) * _IDS_A_PAGE

# Which run of ids, and which of its pages. A renamed entry has one id under several keys, and each
# further key goes on a further page.
_PageNumber = tuple[int, int]


class CountedEntries:
    """A set of `(key, id)`."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}  # A page holds a key's code, or 0, for each id.
        self._compressed: dict[_PageNumber, bytes] = {}
        self._open: dict[_PageNumber, array[int]] = {}
        self._in_use: set[_PageNumber] = set()

    def has(self, key: str, id_: int) -> bool:
        code = self._codes.get(key)
        return code is not None and self._page(id_, code)[id_ % _IDS_A_PAGE] == code

    def add(self, key: str, id_: int) -> None:
        code = self._codes.setdefault(key, len(self._codes) + 1)
        self._page(id_, code)[id_ % _IDS_A_PAGE] = code

    def compress_idle(self) -> None:
        """Compress the pages that have not been used since the last time that this was called."""
        for number in self._open.keys() - self._in_use:
            self._compressed[number] = zlib.compress(self._open.pop(number))
        self._in_use = set()

    def to_plain(self) -> dict[str, Any]:
        pages = self._compressed | {n: zlib.compress(page) for n, page in self._open.items()}
        return {
            "keys": list(self._codes),
            "pages": [[*number, base64.b64encode(pages[number]).decode()] for number in pages],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "CountedEntries":
        counted = cls()
        counted._codes = {key: code for code, key in enumerate(plain["keys"], 1)}
        counted._compressed = {(run, n): base64.b64decode(page) for run, n, page in plain["pages"]}
        return counted

    def _page(self, id_: int, code: int) -> "array[int]":
        """The page that has this id under this key, or else the first that has room for it."""
        run, offset = divmod(id_, _IDS_A_PAGE)
        number = run, 0
        while True:
            if (page := self._open.get(number)) is None:
                stored = self._compressed.pop(number, None)
                page = self._open[number] = array(
                    "I", zlib.decompress(stored) if stored else _BLANK
                )
            self._in_use.add(number)
            if page[offset] in (0, code):
                return page
            number = run, number[1] + 1
