"""Text files as people save them."""

import codecs
from pathlib import Path

from dataproto import DataProtoError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with any line ends, which become "\\n"."""
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:200].count(0) > len(data[:200]) / 8:  # with no mark
        encoding = "utf-16-be" if data[:200:2].count(0) > data[1:200:2].count(0) else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataProtoError(
            f"{path}, line {line}: the byte {error.object[error.start]:#x} is not "
            f"{encoding.removesuffix('-sig').upper()}, and other encodings cannot be told apart. "
            "Save the file as UTF-8."
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataProtoError(f"{path}, line {line}: there is a zero byte, so this is not text.")
    return text.removesuffix("\x1a")
