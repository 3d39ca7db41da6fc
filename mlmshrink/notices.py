"""Warnings about the data, attributed to the user's own line, and values as text."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Leave out our warnings, in this thread only, which the standard filters cannot."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def warn(message: str) -> None:
    """Issue a ``UserWarning`` from the line that first called this package."""
    if _quiet.get():
        return
    frame, depth, level = inspect.currentframe(), 1, 1
    while frame is not None:
        depth += 1
        level = depth if frame.f_code.co_filename.startswith(_PACKAGE) else level
        frame = frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def examples(values: Iterable[object], most: int = 5) -> str:
    """The first few values, quoted, for a message."""
    listed = list(values)
    shown = ", ".join(repr(value) for value in listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most:,} more"


def level_text(level: object) -> str:
    """A level, which may be a combination, as R writes it."""
    return ":".join(map(str, level)) if isinstance(level, tuple) else str(level)
