"""The sizes past which a request is refused instead of attempted."""

from numbers import Integral

from mlmshrink.memory import available_memory

MAX_FIXED_COLUMNS = 5000
MAX_RANDOM_COLUMNS = 60
MAX_STRATA = 1000
# Of a structure that has a parameter for each pair of visits, or for each lag.
MAX_VISITS = 50
# Leaves room for products of columns and weights to be squared.
MAX_MAGNITUDE = 1e50
# Beyond this, rounding error in a count's log-likelihood reaches its third decimal.
MAX_CATEGORIES = 100
MAX_COUNT = 1e11
# How far a generalized model's predictor may lie from its median, over how far nine in ten do.
MAX_OUTLIER = 1e8
# Quadrature nodes for each random effect, and in the whole grid.
MAX_NODES, MAX_GRID = 255, 5000

# Asking the operating system costs more than a small fit's whole factorisation.
_ALWAYS_AFFORDABLE = 2**26


def affordable(size: float) -> bool:
    """Whether this many more bytes fit in memory."""
    return size <= _ALWAYS_AFFORDABLE or size <= available_memory()


def require_memory(
    size: float, what: str, remedy: str, kind: type[ValueError] = ValueError
) -> None:
    """Refuse a job that needs more bytes than are available."""
    if not affordable(size):
        raise kind(
            f"{what} needs at least {size / 1e9:,.1f} GB of memory, "
            f"and {available_memory() / 1e9:,.1f} GB is available. {remedy}"
        )


def require_count(name: str, count: object) -> None:
    """Refuse a number of things that is not one."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"{name} must be a positive integer, not {count!r:.60}.")
