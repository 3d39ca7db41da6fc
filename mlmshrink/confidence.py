"""The level of an interval."""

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
