"""Opening saved fits."""

import pickle
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import IO, cast

from mlmshrink.models.linear import LinearMixedModel
from mlmshrink.models.results import LinearMixedResults, LinearMixedResultsWrapper
from mlmshrink.models.saved import State, from_state


def restore(state: State) -> LinearMixedResults:
    """Rebuild a fit from its plain state. Every saved or pickled fit calls this by name."""
    prepared, solution = from_state(state)
    return LinearMixedResultsWrapper.of(LinearMixedModel.of(prepared), solution)


# Pickles then name the package, which stays, instead of this module, which may move.
restore.__module__ = "mlmshrink"


def load(path: str | PathLike[str] | IO[bytes]) -> LinearMixedResults:
    """Open what ``fit.save`` wrote.

    The file is a pickle and its formula is code, so open only files that you trust.

    Parameters
    ----------
    path : path or binary file

    Returns
    -------
    LinearMixedResults
    """
    with Path(path).open("rb") if isinstance(path, str | PathLike) else nullcontext(path) as file:
        try:
            fit = pickle.load(file)
        except (pickle.UnpicklingError, EOFError, ImportError, LookupError) as error:
            raise ValueError(f"{path} is not a complete saved fit: {error}.") from None
    if not isinstance(fit, LinearMixedResultsWrapper):
        raise ValueError(f"{path} holds a {type(fit).__name__}, not a saved fit.")
    return cast(LinearMixedResults, fit)
