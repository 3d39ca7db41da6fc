"""Giving a fit cluster-robust errors, and saying so."""

from dataclasses import replace
from itertools import compress

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.robust.linear import linear_shares
from mlmshrink.engine.robust.shares import Sandwich, Shares
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting import working
from mlmshrink.fitting.clusters import Clusters
from mlmshrink.fitting.state import Fitted
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, warn

# A smaller share of a coefficient's variance does not show in its standard error's three digits.
_NOTICEABLE = 1e-3


@single_threaded_blas()
def with_sandwich(fit: Fitted, clusters: Clusters, kind: str) -> Fitted:
    """The fit with robust errors of this kind."""
    size, count = len(fit.solution.coefficients.cov_root), int(clusters.codes.max()) + 1
    if not size:
        raise ValueError("This model has no coefficients to give robust errors to.")
    require_memory(
        8 * size * (8 * count * size + 40 * len(fit.rows)),
        f"A robust covariance of {size:,} coefficients from {count:,} clusters",
        "Use fewer coefficients, or larger clusters.",
    )
    shares = fit.cluster_shares(clusters.codes, kind)
    robust = replace(fit, sandwich=Sandwich(kind, *clusters, shares))
    for note in sandwich_notes(robust)[1:]:
        warn(note)
    return robust


def sandwich_notes(fit: Fitted) -> list[str]:
    """What a robust fit's errors are, and then which of them are not wholly robust."""
    if (sandwich := fit.sandwich) is None:
        return []
    shares, root = sandwich.shares, fit.solution.coefficients.cov_root
    notes = [
        f"Standard errors are cluster-robust ({sandwich.kind}), from {len(shares.scores):,} "
        f"clusters of {sandwich.name}, with Bell and McCaffrey's df."
    ]
    unseen = (shares.unseen @ root * root).sum(axis=0) > _NOTICEABLE * (root**2).sum(axis=0)
    if names := list(compress(fit.coefficient_names, unseen & np.isfinite(fit.params))):
        notes.append(
            f"{examples(names)} rest in part on what a single cluster alone can tell, which has no "
            "robust error. That part of their variance is the model's own."
        )
    return notes


def shares_of_linear(fit: Fitted, codes: Ints, kind: str) -> Shares:
    """Over σ², the rows' covariance is V = R + ZΛΛ'Z'."""
    rows, solution, layout = fit.rows, fit.solution, fit.problem.layout
    root, lambdas = fit.residual_cov.root(rows), solution.optimum.exact
    z = working.random_matrix(fit)

    def through_effects(values: Floats, *, solve: bool) -> Floats | float:
        """ZΛΛ'Z' times the columns, with C⁻¹ in the middle if asked."""
        if not layout.n_effects:
            return 0.0
        effects = layout.multiply(lambdas, (z.T @ values.T).T[None], transpose=True)
        effects = solution.final.solver.solved(effects) if solve else effects
        return (z @ layout.multiply(lambdas, effects)[0].T).T

    def times(values: Floats) -> Floats:
        return root.covariance_times(values) + through_effects(values, solve=False)

    def solved(values: Floats) -> Floats:
        fitted = through_effects(root.transposed(root.whiten(values)), solve=True)
        return root.transposed(root.whiten(values - fitted))

    columns = working.all_columns(fit, rows)[layout.n_columns :]
    fixed, final = columns[:-1], solution.final
    data = np.vstack([final.cov_root[0] @ fixed, columns[-1] - final.beta[0] @ fixed])
    return linear_shares(data / solution.scale**0.5, codes, times, solved, kind)
