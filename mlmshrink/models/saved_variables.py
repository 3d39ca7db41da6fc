"""The caller's variables in a saved fit, with the dates and tables inside them in plain form."""

import io
import re
from contextlib import suppress
from typing import Any

import cloudpickle

from mlmshrink.formula.scope import Captured
from mlmshrink.models.plain import Unpickler, plain_parts

# How a pickle names what has a plain form. The last are the codes of long doubles.
_UNPORTABLE = re.compile(rb"pandas|pytz|dateutil|f16|c32")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: Any) -> Any:
        return plain_parts(value)


class SavedVariables(Captured):
    """Variables as `portable` wrote them. Each is rebuilt only when a formula asks for it."""

    def __getitem__(self, name: str) -> Any:
        return Unpickler(io.BytesIO(self.pickled[name])).load()


def portable(captured: Captured) -> dict[str, bytes]:
    """Each variable's pickle, which also covers the values that a function refers to."""
    pickled = dict(captured.pickled)
    for name in filter(lambda name: _UNPORTABLE.search(pickled[name]), captured):
        # A variable from another Python may not be rebuilt here, and is passed on as it came.
        with suppress(Exception), io.BytesIO() as file:
            _Pickler(file).dump(captured[name])
            pickled[name] = file.getvalue()
    return pickled
