"""Models that have no answer. The engine knows no names, so its callers word the messages."""

from typing import Literal

from mlmshrink.arrays import Flags


class Unidentified(Exception):  # noqa: N818
    """The data cannot determine the variances of some of the K random columns.

    Attributes
    ----------
    cause
        "collinear": a column is zero or a combination of its block's others. "residual": no level
        has more rows than columns. "fixed": the fixed effects absorb them. "each other":
        different values give the same covariance of the response.
    """

    def __init__(
        self, cause: Literal["collinear", "residual", "fixed", "each other"], columns: list[int]
    ) -> None:
        super().__init__(cause, columns)
        self.cause, self.columns = cause, columns


class Confounded(Exception):  # noqa: N818
    """Some ``entries`` of ψ can be offset by each other, X or some of the K random columns."""

    def __init__(self, columns: list[int], entries: Flags) -> None:
        super().__init__(columns, entries)
        self.columns, self.entries = columns, entries


class PerfectFit(Exception):  # noqa: N818
    """The "fixed" effects, or those and the "random" ones, leave no residual."""

    def __init__(self, cause: Literal["fixed", "random"]) -> None:
        super().__init__(cause)
        self.cause = cause
