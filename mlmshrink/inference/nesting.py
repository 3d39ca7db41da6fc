"""Whether one model is a special case of another, read from their columns, not their formulas."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Floats, Ints, probe_generator, scattered, series_order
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


def residual_zeros(small: Fitted, large: Fitted) -> int | None:
    """The parameters of the larger model's rows that are at a bound in the smaller, or None.

    They are those of the residuals, the family, the extra zeros and the dispersion.
    """
    inner, outer = (FAMILIES[fit.family.name] for fit in (small, large))
    if small.family.link is not large.family.link:
        return None
    if not large.family.latent:
        if inner is not outer or "zero" in small.family.formulas:
            return None
        return _correlation_zeros(small, large) if _spans_variances(small, large) else None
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


def _spans_variances(small: Fitted, large: Fitted) -> bool:
    """Whether a linear model can give the rows some arbitrary variances of the smaller."""
    outer, strata = structure_of(large.design.residuals), positions_of(large.rows).strata
    logs = 2 * _log_dispersions(small) + np.log(large.rows.precisions / (large.known_scale or 1))
    free = np.delete(outer.log_sds, [outer.main.start] * (large.known_scale is not None), axis=1)
    of_strata = np.empty(len(free))
    of_strata[strata] = logs
    return np.allclose(
        (free @ np.linalg.lstsq(free, of_strata)[0])[strata], logs, rtol=0, atol=1e-9
    )


def _correlation_zeros(small: Fitted, large: Fitted) -> int | None:
    """The same for an arbitrary correlation. It counts the parameters that must be at a bound."""
    inner, outer = (structure_of(fit.design.residuals).correlation for fit in (small, large))
    (places, series, _), (own_places, own_series, _) = map(positions_of, (large.rows, small.rows))
    if len(varies_within(series, own_series)):
        return None
    if not large.residual_cov.correlated:
        return 0
    a, b = _pairs(places[0], series, 2 if outer.markov else MAX_VISITS)
    x = inner.bounded(probe_generator().uniform(0.2, 0.3, (1, inner.size)))
    wanted = inner.between(x, own_places[:, a], own_places[:, b])[0] * (
        own_series[a] == own_series[b]
    )
    chosen = np.unique(np.vstack([places[:, a], places[:, b], wanted]), axis=1, return_index=True)[
        1
    ]
    ends, wanted = (places[:, a[chosen]], places[:, b[chosen]]), wanted[chosen]

    def misses(x: Floats) -> Floats:
        return outer.between(x[None], *ends)[0] - wanted

    found = np.zeros(outer.size)
    if outer.size and wanted.any():
        start = outer.bounded(np.full((1, outer.size), 0.1))[0]
        found = optimize.least_squares(
            misses, start, lambda x: outer.slopes(x, *ends).T, tuple(outer.bounds), gtol=1e-14
        ).x
    return (
        int((found == outer.bounds[0]).sum())
        if np.abs(misses(found)).max(initial=0) < 1e-5
        else None
    )


def _pairs(times: Floats, series: Ints, lags: int) -> tuple[Ints, Ints]:
    """Some pairs of rows of one series, at each lag up to this many rows."""
    order, pairs = series_order(times, series), [np.zeros((2, 0), int)]
    for lag in range(1, min(lags + 1, np.bincount(series).max())):
        first = np.flatnonzero(series[order[lag:]] == series[order[:-lag]])
        pairs.append(order[first[scattered(len(first), _MOST_PAIRS)] + np.array([[0], [lag]])])
    first, second = np.hstack(pairs)
    return first, second


def zero_variances(small: Fitted, large: Fitted) -> int | None:
    """The rank that the larger model's covariances lose in the smaller, or None if not nested.

    One arbitrary covariance of the smaller model is expressed in the larger one's parameters.
    The n × n matrices are compared through their products with a few random vectors.
    """
    generator, inner, layout = probe_generator(), small.problem.layout, large.problem.layout
    if not inner.factors or not layout.factors:
        return None if inner.factors else layout.n_columns
    root = (np.eye(inner.n_columns) + 0.3 * generator.random(inner.in_block.shape)) * inner.in_block
    roles = list(dict.fromkeys(group.role for fit in (small, large) for group in fit.design.groups))
    theirs = _products(small, (root @ root.T)[None], roles)
    ours = _products(large, layout.cone.directions, roles)
    probes = generator.normal(size=(max(*inner.widths, *layout.widths) + 1, len(large.rows)))
    weights = _in_span(np.vstack([ours(probe), theirs(probe)]) for probe in probes)
    if weights is None:
        return None
    values = np.linalg.eigvalsh(layout.cone.to_matrix(weights))
    if values[0] < -_OUTSIDE * values[-1]:
        return None
    return int(np.count_nonzero(values < _ZERO * values[-1]))


def _products(fit: Fitted, covariances: Floats, roles: list[str]) -> Callable[[Floats], Floats]:
    """A function for ZΣZ'v with each Σ, given for standardised columns, in each formula in turn."""
    layout, z = fit.problem.layout, working.random_matrix(fit)
    unit = inverse_cholesky(fit.problem.mean_squares[None])[0]
    owners = np.repeat([group.role for group in fit.design.groups], layout.widths)
    parts = [unit.T @ covariances @ unit * (owners == role) for role in roles]
    return lambda vector: np.hstack(
        [(z @ layout.multiply(part, (z.T @ vector)[None]).T).T for part in parts]
    )
