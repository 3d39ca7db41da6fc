"""The error of the fitted mean of a row: the uncertainty of β and of the BLUPs together."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Rows

_VALUES_PER_SOLVE = 2_000_000


class RowErrors(NamedTuple):
    """For each row, the variance is the sum of the squares of the first, plus the second.

    Attributes
    ----------
    through_fixed
        p × rows: how the error moves with independent unit errors of β.
    conditional
        The variance from the random effects of known levels, given β.
    """

    through_fixed: Floats
    conditional: Floats


def row_errors(
    fit: Fitted, parts: Sequence[tuple[Rows, Floats | float]], chunk: slice, factors: Sequence[int]
) -> RowErrors:
    """The errors of Xβ plus some factors' BLUPs, for a weighted sum of sets of rows.

    An unseen level adds nothing here.
    """
    solution, layout, point = fit.solution, fit.problem.layout, fit.solution.final
    fixed = sum(working.fixed_columns(fit, rows, chunk) * weights for rows, weights in parts)
    through_fixed = point.cov_root[0] @ fixed
    conditional, touches = np.zeros(chunk.stop - chunk.start), []
    for f, (rows, weights) in product(factors, parts):
        codes = rows.codes[fit.design.groups[f].name][chunk]
        root = layout.corner(solution.optimum.exact, f) * solution.scale**0.5
        loads = root.T @ working.random_columns(fit, rows, chunk, f) * ((codes >= 0) * weights)
        loadings = layout.of_factor(point.loadings[0, :-1], f)[..., codes]
        through_fixed -= np.einsum("pkr,kr->pr", loadings, loads)
        conditional += _form(loads, point.cholesky.inverse_blocks[f][0][..., codes], loads)
        touches.append((f, np.where(loads.any(axis=0), codes, -1), loads))
    for (f, left, a), (g, right, b) in combinations(touches, 2):
        conditional += 2 * _form(a, _between(fit, f, g, left, right), b)
    return RowErrors(through_fixed, np.maximum(conditional, 0))


def _form(left: Floats, blocks: Floats, right: Floats) -> Floats:
    return np.einsum("ar,abr,br->r", left, blocks, right)


def _between(fit: Fitted, f: int, g: int, left: Ints, right: Ints) -> Floats:
    """The blocks of (LL')⁻¹ between pairs of levels. The selected inverse has those of edges."""
    layout, cholesky = fit.problem.layout, fit.solution.final.cholesky
    if f == g:
        blocks, missing = cholesky.inverse_blocks[f][0][..., left], left != right
    else:
        edges = fit.problem.edge_numbers(f, g, left, right)
        blocks, missing = cholesky.inverse_between[f, g][0][..., edges], edges < 0
    new = np.flatnonzero(missing & (left >= 0) & (right >= 0))
    if not len(new):
        return blocks

    # The rest take whole columns of the inverse, for the side that has fewer levels among them.
    sides, view = [(f, left[new]), (g, right[new])], blocks
    if len(np.unique(left[new])) > len(np.unique(right[new])):
        sides, view = sides[::-1], blocks.swapaxes(0, 1)
    (solved, levels), (read, others) = sides
    distinct, which = np.unique(levels, return_inverse=True)
    width = layout.widths[solved]
    size = max(_VALUES_PER_SOLVE // (layout.n_effects * width), 1)
    for first in range(0, len(distinct), size):
        chosen = distinct[first : first + size]
        units = np.zeros((len(chosen), width, layout.n_effects))
        layout.of_factor(units, solved)[np.arange(len(chosen)), :, :, chosen] = np.eye(width)
        cholesky.solve(cholesky.solve(units.reshape(1, -1, layout.n_effects)), transpose=True)
        own = (which >= first) & (which < first + size)
        found = layout.of_factor(units, read)[which[own] - first, :, :, others[own]]
        view[..., new[own]] = found.transpose(1, 2, 0)
    return blocks
