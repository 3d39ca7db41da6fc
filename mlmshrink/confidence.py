"""The level of an interval."""

from scipy import special


def require_alpha(alpha: float) -> None:
    """Refuse a significance level that is not one."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")


def normal_quantile(alpha: float) -> float:
    """How many standard deviations an interval of the level ``1 - alpha`` reaches each way."""
    require_alpha(alpha)
    return float(special.ndtri(1 - alpha / 2))
