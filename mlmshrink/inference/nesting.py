"""Whether one model is a special case of another, read from their columns, not their formulas."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats, Ints, probe_generator, scattered, series_order
from mlmshrink.engine.dense import inverse_cholesky, stacked_root
from mlmshrink.engine.families import FAMILIES
from mlmshrink.fitting import working
from mlmshrink.fitting.residual_cov import positions_of, structure_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.series import varies_within
from mlmshrink.limits import MAX_VISITS

# The share of a column that may lie outside a span, by rounding.
_OUTSIDE = 1e-6
# Uncorrelated effects of 1 and a calendar year have eigenvalues a million times apart.
_ZERO = 1e-10
# Correlations are compared at this many pairs of rows for each lag.
_MOST_PAIRS = 5000


def _in_span(chunks: Iterable[Floats]) -> Floats | None:
    """The weights that make the last column of columns × rows from the others, if there are any."""
    triangle = stacked_root(chunks)
    sizes = np.maximum(np.linalg.norm(triangle, axis=0), 1e-300)
    others, last = (triangle / sizes)[:, :-1], triangle[:, -1] / sizes[-1]
    weights = np.linalg.lstsq(others, last, rcond=1e-12)[0]
    if np.linalg.norm(others @ weights - last) > _OUTSIDE:
        return None
    return weights * sizes[-1] / sizes[:-1]


def spans_mean(large: Fitted, mean: Floats, role: str = "mean") -> bool:
    """Whether the fixed effects and offsets of a formula can give this predictor of its rows."""
    if role not in large.family.formulas:
        return bool(np.ptp(mean) < _OUTSIDE)
    rows = large.rows
    target = mean - rows.offset(large.design.of_role(role))
    chunks = rows.chunks(len(large.coefficient_names))
    columns = (np.vstack([working.fixed_columns(large, rows, c, role), target[c]]) for c in chunks)
    return _in_span(columns) is not None


def random_mean(fit: Fitted, role: str = "mean") -> Floats:
    """A predictor that a formula can give, with every column's part of about the offsets' size."""
    rows, offset = fit.rows, fit.rows.offset(fit.design.of_role(role))
    weights = probe_generator().normal(size=len(fit.basis(role).kept)) * (offset.std() or 1)
    if len(weights) and role == "mean":
        weights = weights @ inverse_cholesky(fit.problem.fixed_squares[None])[0]
    parts = [weights @ working.fixed_columns(fit, rows, c, role) for c in rows.chunks(len(weights))]
    return offset + np.concatenate(parts)


def zeros(small: Fitted, large: Fitted) -> int | None:
    """How many of the larger model's variance parameters are at a bound in the smaller one.

    It is None if the smaller one's covariance is no special case. Its random effects within a
    series may be part of the larger one's residuals, as a subject's intercept is of Toeplitz.
    """
    codes, none = small.rows.codes, np.zeros(len(small.design.groups), bool)
    moved = none.copy()
    if large.residual_cov.correlated and large.n_parameters > small.n_parameters:
        series = large.residual_cov.series(large.rows)
        for f, group in enumerate(small.design.groups):
            moved[f] = group.name not in large.rows.codes and not len(
                varies_within(series, codes[group.name])
            )
    for in_residuals in [none, moved][: 1 + moved.any()]:
        residual = _row_zeros(small, large, in_residuals)
        if (
            residual is not None
            and (random := _zero_variances(small, large, in_residuals)) is not None
        ):
            return residual + random
    return None


def _row_zeros(small: Fitted, large: Fitted, moved: Flags) -> int | None:
    """The parameters of the larger model's rows that are at a bound in the smaller, or None.

    They are those of the residuals, the family, the extra zeros and the dispersion.
    """
    inner, outer = (FAMILIES[fit.family.name] for fit in (small, large))
    if small.family.link is not large.family.link:
        return None
    if not large.family.latent:
        if inner is not outer or "zero" in small.family.formulas:
            return None
        return _residual_zeros(small, large, moved)
    if small.residual_cov.correlated or (inner is not outer and outer.limit != small.family.name):
        return None
    zeros = int(inner is not outer)
    if inner.shapes:
        if not spans_mean(large, _log_dispersions(small), "dispersion"):
            return None
    elif "dispersion" in large.family.formulas:
        zeros = len(large.basis("dispersion").kept)
    if "zero" in small.family.formulas:
        has_zeros = "zero" in large.family.formulas
        return (
            zeros if has_zeros and spans_mean(large, random_mean(small, "zero"), "zero") else None
        )
    if "zero" not in large.family.formulas:
        return zeros
    # The extra zeros vanish only if their formula can fall in all rows.
    falls = spans_mean(large, large.rows.offset(large.design.of_role("zero")) - 1, "zero")
    return zeros + len(large.basis("zero").kept) if falls else None


def _log_dispersions(fit: Fitted) -> Floats:
    """Some that the model can give its rows. Those of a linear model are its residual sds."""
    if "dispersion" in fit.family.formulas:
        return random_mean(fit, "dispersion")
    if fit.family.latent:
        return np.full(len(fit.rows), 0.37)
    structure = structure_of(fit.design.residuals)
    psi = probe_generator().normal(size=structure.size)
    psi[structure.main.start] *= fit.known_scale is None
    variances = structure.ratios(psi)[positions_of(fit.rows).strata] * (fit.known_scale or 1)
    return np.log(variances / fit.rows.precisions) / 2


class _Arbitrary:
    """A covariance that a model can give its residuals plus the effects of some factors."""

    def __init__(self, fit: Fitted, factors: Flags) -> None:
        generator, rows, structure = probe_generator(), fit.rows, structure_of(fit.design.residuals)
        self._places, self.series, strata = positions_of(rows)
        self._correlation = structure.correlation
        self._x = self._correlation.bounded(
            generator.uniform(0.2, 0.3, (1, self._correlation.size))
        )
        psi = generator.normal(0, 0.3, structure.size)
        psi[structure.main.start] *= fit.known_scale is None
        self._variances = structure.ratios(psi)[strata] * (fit.known_scale or 1) / rows.precisions
        self._effects = []
        for f in np.flatnonzero(factors).tolist():
            root = (
                fit.problem.layout.corner(_arbitrary_root(fit), f) * self._variances.mean() ** 0.5
            )
            loads = root.T @ working.random_columns(fit, rows, slice(0, len(rows)), f)
            self._effects.append((rows.codes[fit.design.groups[f].name], loads))
        self.variances = self._variances + sum((loads**2).sum(axis=0) for _, loads in self._effects)

    def correlations(self, a: Ints, b: Ints) -> Floats:
        """Those of some pairs of different rows."""
        total = self._correlation.between(self._x, self._places[:, a], self._places[:, b])[0]
        total *= (self.series[a] == self.series[b]) * np.sqrt(
            self._variances[a] * self._variances[b]
        )
        for codes, loads in self._effects:
            total += (codes[a] == codes[b]) * (loads[:, a] * loads[:, b]).sum(axis=0)
        return total / np.sqrt(self.variances[a] * self.variances[b])


def _arbitrary_root(fit: Fitted) -> Floats:
    """That of a covariance of the working columns, in which each has about the same part."""
    in_block = fit.problem.layout.in_block
    root = (np.eye(len(in_block)) + 0.3 * probe_generator().random(in_block.shape)) * in_block
    return inverse_cholesky(fit.problem.mean_squares[None])[0].T @ root


def _residual_zeros(small: Fitted, large: Fitted, moved: Flags) -> int | None:
    """The same for the residuals alone, with the smaller model's ``moved`` factors among them."""
    if moved[small.problem.layout.linked].any():
        return None
    inner, structure = _Arbitrary(small, moved), structure_of(large.design.residuals)
    (places, series, strata), outer = positions_of(large.rows), structure.correlation
    logs = np.log(inner.variances * large.rows.precisions / (large.known_scale or 1))
    held = [structure.main.start] * (large.known_scale is not None)
    free, of_strata = np.delete(structure.log_sds, held, axis=1), np.empty(len(structure.log_sds))
    of_strata[strata] = logs
    nearest = (free @ np.linalg.lstsq(free, of_strata)[0])[strata]
    if np.abs(nearest - logs).max() > 1e-9 or len(varies_within(series, inner.series)):
        return None
    if not large.residual_cov.correlated:
        return 0

    a, b = _pairs(places[0], series, 2 if outer.markov else MAX_VISITS)
    distinct = np.unique(np.vstack([places[:, a], places[:, b], inner.correlations(a, b)]), axis=1)
    ends, wanted = np.split(distinct[:-1], 2), distinct[-1]

    def misses(x: Floats) -> Floats:
        return outer.between(x[None], *ends)[0] - wanted

    found = np.zeros(outer.size)
    if outer.size and wanted.any():
        start = outer.bounded(np.full((1, outer.size), 0.1))[0]
        found = optimize.least_squares(
            misses, start, lambda x: outer.slopes(x, *ends).T, tuple(outer.bounds), gtol=1e-14
        ).x
    nested = np.abs(misses(found)).max(initial=0) < 1e-5
    return int((found == outer.bounds[0]).sum()) if nested else None


def _pairs(times: Floats, series: Ints, lags: int) -> tuple[Ints, Ints]:
    """Some pairs of rows of one series, at each lag up to this many rows."""
    order, pairs = series_order(times, series), [np.zeros((2, 0), int)]
    for lag in range(1, min(lags + 1, np.bincount(series).max())):
        first = np.flatnonzero(series[order[lag:]] == series[order[:-lag]])
        pairs.append(order[first[scattered(len(first), _MOST_PAIRS)] + np.array([[0], [lag]])])
    first, second = np.hstack(pairs)
    return first, second


def _zero_variances(small: Fitted, large: Fitted, moved: Flags) -> int | None:
    """The rank that the larger model's covariances lose in the smaller, or None if not nested.

    One arbitrary covariance of the smaller model is expressed in the larger one's parameters.
    The n × n matrices are compared through their products with a few random vectors.
    """
    generator, inner, layout = probe_generator(), small.problem.layout, large.problem.layout
    if moved.all() or not layout.factors:
        return layout.n_columns if moved.all() else None
    root, unit = _arbitrary_root(small), inverse_cholesky(large.problem.mean_squares[None])[0]
    root *= ~np.repeat(moved, inner.widths)
    roles = list(dict.fromkeys(group.role for fit in (small, large) for group in fit.design.groups))
    theirs = _products(small, (root @ root.T)[None], roles)
    ours = _products(large, unit.T @ layout.cone.directions @ unit, roles)
    probes = generator.normal(size=(max(*inner.widths, *layout.widths) + 1, len(large.rows)))
    weights = _in_span(np.vstack([ours(probe), theirs(probe)]) for probe in probes)
    if weights is None:
        return None
    values = np.linalg.eigvalsh(layout.cone.to_matrix(weights))
    if values[0] < -_OUTSIDE * values[-1]:
        return None
    return int(np.count_nonzero(values < _ZERO * values[-1]))


def _products(fit: Fitted, covariances: Floats, roles: list[str]) -> Callable[[Floats], Floats]:
    """A function for ZΣZ'v with each Σ, given for the working columns, in each formula in turn."""
    layout, z = fit.problem.layout, working.random_matrix(fit)
    owners = np.repeat([group.role for group in fit.design.groups], layout.widths)
    parts = [covariances * (owners == role) for role in roles]

    def products(vector: Floats) -> Floats:
        sums = layout.from_levels((z.T @ vector)[None])
        return np.hstack([(z @ layout.to_levels(layout.multiply(p, sums)).T).T for p in parts])

    return products
