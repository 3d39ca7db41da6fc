"""Writing a pickle so that a failure cannot damage the file that was there."""

import os
import pickle
import shutil
import tempfile
from os import PathLike
from pathlib import Path
from typing import IO

# Fixed, so that a newer Python writes files that an older one reads.
_PROTOCOL = 5


def write(value: object, target: str | PathLike[str] | IO[bytes]) -> None:
    """Pickle to an open file, or to a path by renaming a finished copy."""
    if not isinstance(target, str | PathLike):
        pickle.dump(value, target, _PROTOCOL)
        return
    path = Path(target).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            pickle.dump(value, file, _PROTOCOL)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
