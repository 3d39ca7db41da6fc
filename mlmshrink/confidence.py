"""The level of an interval, and the ends that it gives."""

import numpy as np
import pandas as pd
from scipy import special

from mlmshrink.notices import warn


def require_alpha(alpha: float) -> None:
    """Refuse a significance level that is not one, and question one that looks like a coverage."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")
    if alpha > 0.5:
        warn(
            f"alpha={alpha:g} gives a {100 * (1 - alpha):.3g}% interval. "
            f"For {100 * alpha:.3g}%, pass alpha={1 - alpha:.3g}."
        )


def normal_quantile(alpha: float) -> float:
    """How many standard deviations an interval of the level ``1 - alpha`` reaches each way."""
    require_alpha(alpha)
    return float(special.ndtri(1 - alpha / 2))


def percentiles(draws: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """The equal-tailed interval of each column, as ``lower, upper``."""
    require_alpha(alpha)
    # Interpolating beside an infinite draw would give NaN.
    ends = draws.clip(-1e300, 1e300).quantile([alpha / 2, 1 - alpha / 2])
    return ends.mask(ends.abs() > 1e280, ends * np.inf).set_axis(["lower", "upper"]).T
