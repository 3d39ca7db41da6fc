"""Files that carry a checksum, and that a failed save cannot damage.

A file is itself a pickle, of ``restore({"format": 3, "checksum": ..., "content": ...})``, where the
content is the value's own pickle. Its bytes are fixed, so it can be checked without being run.
"""

import hashlib
import io
import os
import pickle
import shutil
import tempfile
from os import PathLike
from pathlib import Path
from typing import IO, Any

from mlmshrink.models.plain import Unpickler

# Fixed, so that a newer Python writes files that an older one reads.
_PROTOCOL = 5
# The one name that a pickle needs from this package.
LOADER = "mlmshrink:restore"


def _text(text: str) -> bytes:
    return pickle.SHORT_BINUNICODE + bytes([len(text)]) + text.encode()


# It comes twice, so that a file with damage to one is not taken for an older kind, and run.
_MARK = _text("mlmshrink fit, with a SHA-256 checksum") + pickle.POP
_HEAD = b"".join([
    pickle.PROTO, bytes([_PROTOCOL]), _MARK, _MARK,
    *map(_text, LOADER.split(":")), pickle.STACK_GLOBAL, pickle.EMPTY_DICT, pickle.MARK,
    # Releases that know no checksum read this number, and ask for an upgrade.
    _text("format"), pickle.BININT1, bytes([3]),
    _text("checksum"), pickle.SHORT_BINBYTES, bytes([32]),
])  # fmt: skip
_MIDDLE = _text("content") + pickle.BINBYTES8
_TAIL = pickle.SETITEMS + pickle.TUPLE1 + pickle.REDUCE + pickle.STOP
# What unpickling raises on bytes that are no pickle.
_GARBLED = (pickle.UnpicklingError, EOFError, LookupError, OverflowError, UnicodeDecodeError)


def write(value: object, target: str | PathLike[str] | IO[bytes]) -> None:
    """Pickle to an open file, or to a path by renaming a finished copy."""
    content = pickle.dumps(value, _PROTOCOL)
    size = len(content).to_bytes(8, "little")
    parts = (_HEAD + hashlib.sha256(content).digest() + _MIDDLE + size, content, _TAIL)
    if not isinstance(target, str | PathLike):
        for part in parts:
            target.write(part)
        return
    path = Path(target).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def read(file: IO[bytes], name: str) -> Any:
    """The value that `write` wrote, or that of a pickle without a checksum."""
    stream = io.BytesIO(data := file.read())
    if _MARK in data[: len(_HEAD)]:
        head, checksum, middle, size = map(stream.read, (len(_HEAD), 32, len(_MIDDLE), 8))
        length = int.from_bytes(size, "little")
        content, tail = stream.read(min(length, len(data))), stream.read(len(_TAIL))
        if (head, middle, tail) != (_HEAD, _MIDDLE, _TAIL):
            raise _damaged(name, "it is cut short or altered")
        value = unsealed({"checksum": checksum, "content": content}, name)
    elif not data.startswith((pickle.PROTO, pickle.GLOBAL + b"mlmshrink")):
        raise _damaged(name, "it does not begin as one")
    else:
        try:
            value = _unpickled(stream, name)
        except _GARBLED as error:
            raise _damaged(name, error) from None
    # As after pickle.load, whatever follows in the file can be read next.
    if stream.tell() < len(data) and file.seekable():
        file.seek(stream.tell() - len(data), os.SEEK_CUR)
    return value


def unsealed(sealed: dict[str, Any], name: str) -> Any:
    """Unpickle a file's content, if it still has its checksum."""
    if hashlib.sha256(sealed["content"]).digest() != sealed["checksum"]:
        raise _damaged(name, "its checksum does not match")
    return _unpickled(io.BytesIO(sealed["content"]), name)


def _unpickled(stream: IO[bytes], name: str) -> Any:
    try:
        return Unpickler(stream).load()
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} needs the module {error.name!r}, which is not installed here. Install it.",
            name=error.name,
        ) from None


def _damaged(name: str, reason: object) -> ValueError:
    return ValueError(
        f"{name} is damaged, or is not a complete saved fit: {reason}. Copy or fit it again."
    )
