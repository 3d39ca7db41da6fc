"""A linear model's clusters, each reduced to the few directions that its correction acts in.

With V a cluster's covariance, those are spanned by X, V⁻¹X, VX, V⁻²X and so on. Under one factor
and equal weights the first two span them all, since V is the identity plus a matrix of low rank.
Otherwise the span grows until the scores settle. V⁻¹X is always in it, so CR2 is exactly unbiased
wherever the growth stops.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mlmshrink.arrays import Floats, Ints, diagonals, offsets, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.robust.shares import POWERS, Shares, shares_of

# Takes columns × rows to a matrix times those columns.
Operator = Callable[[Floats], Floats]

# A column that keeps less of its square than this is in the span, as far as rounding can tell.
_SPANNED = 1e-14
# The scores cost more than a step, so they are looked at only after these.
_CHECKED_STEPS, _MOST_STEPS = (2, 4, 7, 11, 16), 22
# Their change since the last look, in standard errors. What remains is a small part of that.
_SETTLED = 1e-4


class _Span:
    """Orthonormal directions for each of some clusters, which are padded to one size.

    Attributes
    ----------
    rows
        Clusters × positions of their rows. Padding has the position after the last row.
    basis, covariance
        Clusters × directions × rows, and V in those. A cluster that has fewer ends in zeros.
    """

    def __init__(self, rows: Ints, n_rows: int) -> None:
        self.rows, self._real = rows, rows < n_rows
        self.basis: Floats = np.zeros((len(rows), 0, rows.shape[1]))
        self.covariance: Floats = np.zeros((len(rows), 0, 0))
        self._whole = False

    def gathered(self, values: Floats) -> Floats:
        """Columns × all rows, as clusters × columns × their rows."""
        return values.take(self.rows, axis=1, mode="clip").swapaxes(0, 1) * self._real[:, None]

    def extend(self, block: Floats) -> Floats:
        """Add what is new in some columns, and return those directions."""
        if self._whole or not block.size:
            return block[:, :0]
        if (size := block.shape[2]) <= 2 * block.shape[1] and not self.basis.size:
            self.basis, self._whole = np.eye(size) * self._real[:, None], True
            return self.basis
        block = self._apart(block / (np.sqrt(np.vecdot(block, block))[:, :, None] + 1e-300))
        if np.vecdot(block, block).max() <= _SPANNED:
            return block[:, :0]
        squares, axes = np.linalg.eigh(block @ transposed(block))
        count = (squares > _SPANNED).sum(axis=1).max()
        squares, axes = squares[:, -count:, None], transposed(axes)[:, -count:]
        # A faint direction comes out of that with few digits, so it is made orthonormal again.
        block = self._apart(axes / np.sqrt(np.where(squares > _SPANNED, squares, np.inf)) @ block)
        block = inverse_cholesky(_filled(block @ transposed(block))) @ block
        self.basis = np.concatenate([self.basis, block], axis=1)
        return block

    def _apart(self, block: Floats) -> Floats:
        return block - block @ transposed(self.basis) @ self.basis if self.basis.size else block

    def record(self, products: Floats) -> None:
        """Take V times the directions that are new since the last call."""
        known, rows = self.covariance.shape[1], products @ transposed(self.basis)
        above = np.concatenate([self.covariance, transposed(rows[:, :, :known])], axis=2)
        self.covariance = np.concatenate([above, rows], axis=1)

    def shares(self, data: Floats, kind: str) -> Shares:
        """From X and the residuals, gathered."""
        covariance = _filled(self.covariance)
        whiten = inverse_cholesky(covariance)
        white, root = whiten @ (self.basis @ transposed(data)), whiten @ covariance
        metric = root @ transposed(root) if kind == "CR2" else None
        return shares_of(white[:, :, :-1], white[:, :, -1], POWERS[kind], metric)


def _filled(stack: Floats) -> Floats:
    """With ones on the diagonal for the directions that a cluster lacks."""
    return stack + (diagonals(stack) == 0)[:, None] * np.eye(stack.shape[1])


def _spans(codes: Ints) -> list[_Span]:
    """Sizes above the mean go by powers of two, so padding at most quadruples the rows."""
    sizes, order = np.bincount(codes), np.append(np.argsort(codes, kind="stable"), len(codes))
    classes, starts = np.ceil(np.log2(np.maximum(sizes, sizes.mean()))), offsets(sizes)
    spans = []
    for clusters in (np.flatnonzero(classes == each) for each in np.unique(classes)):
        places = np.arange(sizes[clusters].max())
        places = np.where(places < sizes[clusters, None], starts[clusters, None] + places, -1)
        spans.append(_Span(order[places], len(codes)))
    return spans


def linear_shares(
    data: Floats, codes: Ints, times: Operator, solved: Operator, kind: str
) -> Shares:
    """``data`` is X above the residuals. The operators are V and V⁻¹, and X'V⁻¹X is I."""
    spans = _spans(codes)

    def applied(operator: Operator, blocks: Sequence[Floats]) -> list[Floats]:
        values = np.zeros((max(block.shape[1] for block in blocks), len(codes) + 1))
        for span, block in zip(spans, blocks, strict=True):
            values[: block.shape[1], span.rows] = block.swapaxes(0, 1)
        values = operator(values[:, :-1]) if len(values) else values
        return [s.gathered(values[: b.shape[1]]) for s, b in zip(spans, blocks, strict=True)]

    def extended(blocks: Sequence[Floats]) -> list[Floats]:
        return [span.extend(block) for span, block in zip(spans, blocks, strict=True)]

    def shares() -> Shares:
        parts = (span.shares(values, kind) for span, values in zip(spans, own, strict=True))
        scores, variances, loadings, unseen = zip(*parts, strict=True)
        by_cluster = np.concatenate(scores), np.concatenate(variances), np.concatenate(loadings)
        return Shares(*by_cluster, np.sum(unseen, axis=0))

    own, before = [span.gathered(data) for span in spans], np.array(np.inf)
    upward, downward = extended([values[:, :-1] for values in own]), [v[:, :-1] for v in own]
    for step in range(1, _MOST_STEPS + 1):
        downward = extended(applied(solved, downward))
        new = [np.concatenate(pair, axis=1) for pair in zip(upward, downward, strict=True)]
        products = applied(times, new)
        for span, block in zip(spans, products, strict=True):
            span.record(block)
        if kind != "CR2" or step == _MOST_STEPS:
            break
        if step in _CHECKED_STEPS:
            if np.linalg.norm((found := shares()).scores - before) < _SETTLED:
                return found
            before = found.scores
        upward = extended([p[:, : b.shape[1]] for p, b in zip(products, upward, strict=True)])
        if not any(block.size for block in upward):
            break
    return shares()
