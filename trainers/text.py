"""Text files as people save them."""

import gzip
import json
import zlib
from pathlib import Path

from dataproto import DataProtoError


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, gzipped if the name says so. Any line ends become "\\n"."""
    data = _gunzip(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataProtoError(f"{path}, line {line}: {error}. Save the file as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataProtoError(f"{path}, line {line}: there is a zero byte. Save it as UTF-8 text.")
    return text.removesuffix("\x1a")


def check_expansion(path: Path, size: int) -> None:
    """Refuse a compressed file that has grown to `size`, before it fills the memory."""
    if size > 500_000_000 and size > 100 * path.stat().st_size:
        raise DataProtoError(f"{path} expands past the limit of 500 MB and 100 times its size.")


def _gunzip(path: Path) -> bytearray:
    data = bytearray()
    try:
        with gzip.open(path) as file:
            while block := file.read(2**24):
                data += block
                check_expansion(path, len(data))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataProtoError(f"{path} is not a whole gzip file: {error}.") from None
    return data
