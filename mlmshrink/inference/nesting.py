"""Whether one model is a special case of another, read from their columns, not their formulas."""

from collections.abc import Callable, Iterable

import numpy as np

from mlmshrink.arrays import Floats, probe_generator
from mlmshrink.engine.dense import inverse_cholesky, stacked_root
from mlmshrink.engine.serial.structure import Structure
from mlmshrink.fitting import working
from mlmshrink.fitting.residual_cov import structure_of
from mlmshrink.fitting.state import Fitted

# The share of a column that may lie outside a span, by rounding.
_OUTSIDE = 1e-6
# Uncorrelated effects of 1 and a calendar year have eigenvalues a million times apart.
_ZERO = 1e-10


def _in_span(chunks: Iterable[Floats]) -> Floats | None:
    """The weights that make the last column of columns × rows from the others, if there are any."""
    triangle = stacked_root(chunks)
    sizes = np.maximum(np.linalg.norm(triangle, axis=0), 1e-300)
    others, last = (triangle / sizes)[:, :-1], triangle[:, -1] / sizes[-1]
    weights = np.linalg.lstsq(others, last, rcond=1e-12)[0]
    if np.linalg.norm(others @ weights - last) > _OUTSIDE:
        return None
    return weights * sizes[-1] / sizes[:-1]


def spans_mean(large: Fitted, mean: Floats) -> bool:
    """Whether the fixed effects and offsets of a model can give this mean of its rows."""
    rows = large.rows
    target = mean - rows.offset(large.design)
    chunks = rows.chunks(len(large.names))
    return (
        _in_span(np.vstack([working.fixed_columns(large, rows, c), target[c]]) for c in chunks)
        is not None
    )


def random_mean(fit: Fitted) -> Floats:
    """A mean that the model can give, with every column's part of about the offsets' size."""
    rows, offset = fit.rows, fit.rows.offset(fit.design)
    weights = probe_generator().normal(size=len(fit.names)) * (offset.std() or 1)
    if len(weights):
        weights = weights @ inverse_cholesky(fit.problem.fixed_squares[None])[0]
    parts = [
        weights @ working.fixed_columns(fit, rows, chunk) for chunk in rows.chunks(len(weights))
    ]
    return offset + np.concatenate(parts)


def residual_zeros(small: Fitted, large: Fitted) -> int | None:
    """The larger model's residual parameters that are at a bound in the smaller, or None."""
    if large.family.latent:
        added = len(large.family.parameters) - len(small.family.parameters)
        return added if added >= 0 and small.family.link is large.family.link else None
    # Any variances of the smaller model must be the larger one's, up to a factor a stratum.
    inner_strata, strata = (fit.residual_cov.series(fit.rows).strata for fit in (small, large))
    ratio = small.rows.precisions / large.rows.precisions * np.sqrt(1 + inner_strata * np.pi)
    factors = np.empty(strata.max() + 1)
    factors[strata] = ratio
    same = np.allclose(ratio, factors[strata], rtol=1e-10, atol=0) and (
        large.known_scale is None
        or np.isclose((small.known_scale or 0) / factors[0], large.known_scale, atol=0)
    )
    inner, outer = _series(small), _series(large)
    if inner is None:
        # On an irregular grid the correlation cannot be negative.
        return int(outer is not None and not outer.regular) if same else None
    if not same or outer is None:
        return None
    return 0 if np.allclose(_links(inner), _links(outer), rtol=1e-12, atol=1e-5) else None


def _links(structure: Structure) -> Floats:
    """For each fitted row, the position of its predecessor and the gap to it."""
    links = np.empty((2, len(structure.order)))
    links[:, structure.order] = np.roll(structure.order, 1), structure.gaps
    return np.where(np.isinf(links[1]), -1, links)


def _series(fit: Fitted) -> Structure | None:
    return structure_of(fit.design, fit.rows) if fit.residual_cov.correlated else None


def zero_variances(small: Fitted, large: Fitted) -> int | None:
    """The rank that the larger model's covariances lose in the smaller, or None if not nested.

    One arbitrary covariance of the smaller model is expressed in the larger one's parameters.
    The n × n matrices are compared through their products with a few random vectors.
    """
    generator, inner, layout = probe_generator(), small.problem.layout, large.problem.layout
    if not inner.factors or not layout.factors:
        return None if inner.factors else layout.n_columns
    root = (np.eye(inner.n_columns) + 0.3 * generator.random(inner.in_block.shape)) * inner.in_block
    theirs, ours = _products(small, (root @ root.T)[None]), _products(large, layout.cone.directions)
    probes = generator.normal(size=(max(*inner.widths, *layout.widths) + 1, len(large.rows)))
    weights = _in_span(np.vstack([ours(probe), theirs(probe)]) for probe in probes)
    if weights is None:
        return None
    values = np.linalg.eigvalsh(layout.cone.to_matrix(weights))
    if values[0] < -_OUTSIDE * values[-1]:
        return None
    return int(np.count_nonzero(values < _ZERO * values[-1]))


def _products(fit: Fitted, covariances: Floats) -> Callable[[Floats], Floats]:
    """A function for ZΣZ'v with each Σ, given for standardised columns."""
    layout, z = fit.problem.layout, working.random_matrix(fit)
    unit = inverse_cholesky(fit.problem.mean_squares[None])[0]
    covariances = unit.T @ covariances @ unit
    return lambda vector: (z @ layout.multiply(covariances, (z.T @ vector)[None]).T).T
