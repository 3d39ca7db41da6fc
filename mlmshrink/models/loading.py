"""Opening saved fits."""

from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import IO, cast

from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.keywords import explained
from mlmshrink.models import files
from mlmshrink.models.generalized import GeneralizedMixedModel
from mlmshrink.models.generalized_results import GeneralizedMixedResults
from mlmshrink.models.linear import LinearMixedModel
from mlmshrink.models.linear_results import LinearMixedResults
from mlmshrink.models.results import MixedResults
from mlmshrink.models.saved import from_state
from mlmshrink.models.saved_design import State

Results = LinearMixedResults | GeneralizedMixedResults


def restore(state: State) -> Results:
    """Rebuild a fit from its plain state. Every saved or pickled fit calls this by name."""
    if "checksum" in state:
        return cast(Results, files.unsealed(state, "The file"))
    if isinstance(fit := from_state(state), GeneralizedFit):
        return GeneralizedMixedResults(GeneralizedMixedModel.of(fit.with_options()), fit)
    return LinearMixedResults(LinearMixedModel.of(fit.with_options()), fit)


# Pickles then name the package, which stays, instead of this module, which may move.
restore.__module__ = "mlmshrink"


@explained
def load(path: str | PathLike[str] | IO[bytes]) -> Results:
    """Open what ``fit.save`` wrote.

    The file is a pickle and its formula is code, so open only files that you trust.

    Parameters
    ----------
    path : path or binary file

    Returns
    -------
    LinearMixedResults or GeneralizedMixedResults

    Raises
    ------
    ValueError
        If the file is damaged, or holds something else.
    ModuleNotFoundError
        If the fit's labels come from a module that is not installed.
    """
    with Path(path).open("rb") if isinstance(path, str | PathLike) else nullcontext(path) as file:
        fit = files.read(file, str(path) if file is not path else "The file")
    if not isinstance(fit, MixedResults):
        raise ValueError(f"{path} holds a {type(fit).__name__}, not a saved fit.")
    return cast(Results, fit)
