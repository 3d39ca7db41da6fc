"""A generalized model's tests, with the small-sample corrections of its working linear model.

With few groups, maximum likelihood makes the variances too small, and Wald's test takes them as
known. The linear model that matches the fit shows how much both matter. It is fitted by ML and by
REML. The likelihood's own Cov(β) is widened as that model's widens from the one to the other, and
the degrees of freedom are Satterthwaite's for the second.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import absolute, inverse_cholesky
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.fisher import expected_information
from mlmshrink.engine.linear.newton import descend
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.satterthwaite import Satterthwaite

# X'WX is about the inverse of Cov(β) or more. Far below that, as under separation, it is rounding.
_LEAST_INFORMATION = 0.1
# A zero variance's error fades with this power. In simulations of six groups, a lower one makes
# tests too cautious where the variance is zero, and a higher one too bold where it is small.
_FADING = 4
# Beyond this, the 5% point of t is that of z to three decimals.
_ENDLESS_DF = 1e4


class WorkingReml(Satterthwaite):
    """Cut points, and coefficients outside the working model, move with those inside it."""

    @single_threaded_blas()
    @np.errstate(all="ignore")
    def __init__(self, solution: GeneralizedSolution) -> None:
        products, n_mean = solution.products_of_all_formulas, len(solution.beta)
        count = len(products.fixed) - 1
        # The root is triangular, so its last rows are the errors that move these coefficients.
        first = len(solution.auxiliary) - count
        whitened = _whitened(products, solution.estimates.cov_root[first:, first:])
        criterion = _matched(replace(solution.criterion, products=whitened), solution.optimum)
        ml, reml = _refitted(solution, criterion)
        super().__init__(reml, None)
        if reml.optimum.zero.any():
            self._add_errors(_slopes_at_zero(reml))

        _, sizes, axes = np.linalg.svd(ml.final.cov_root[0])
        widening = reml.final.cov_root[0] @ (axes.T / sizes @ axes)
        root = solution.coefficients.cov_root
        self._listed = self._with(
            np.r_[root[:first], widening @ root[first:]],
            np.pad(self.slopes, ((0, 0), (first, 0), (first, 0))),
        )
        turn, self._widening = np.linalg.qr(widening[:, count - n_mean :])
        root = self._widening @ solution.cov_root
        Denominator.__init__(self, root, root, turn.T @ self.slopes @ turn)

    def _add_errors(self, slopes: Floats) -> None:
        """They move Cov(β) alone."""
        self.slopes = np.r_[self.slopes, slopes]
        self.scale_slopes, self.strata_slopes, self.random_slopes = (
            np.r_[each, np.zeros((len(slopes), *each.shape[1:]))]
            for each in (self.scale_slopes, self.strata_slopes, self.random_slopes)
        )

    def df(self, contrasts: Floats) -> Floats:
        """At least one: below that, no effect would be large enough to be significant."""
        df = np.maximum(super().df(contrasts), 1)
        return np.where(df > _ENDLESS_DF, np.inf, df)

    def widened(self, errors: Floats) -> Floats:
        """From ML's to REML's."""
        return self._widening @ errors

    def _with(self, root: Floats, slopes: Floats) -> Denominator:
        other = copy(self)
        Denominator.__init__(other, root, root, slopes)
        return other

    @property
    def listed(self) -> Denominator:
        """The same for contrasts of all the reported coefficients."""
        return getattr(self, "_listed", self)


def _slopes_at_zero(solution: Solution) -> Floats:
    """Those of Cov(β) along the errors of the variances that are estimated as zero.

    Satterthwaite's method takes such a variance as known, and with six unequal groups a 5% test
    then rejects up to 11%. Here it has the error of the expected information if it is only just
    zero, and less the further the groups' spread falls short of what chance gives.
    """
    point, zero = solution.near_final, solution.optimum.zero
    expected, observed = (moment[0][np.ix_(zero, zero)] for moment in point.moments())
    whiten = inverse_cholesky(expected[None])[0]
    if not np.isfinite(whiten).all():
        return np.zeros((0, *point.cov_root.shape[1:]))
    shares, axes = np.linalg.eigh(whiten @ observed @ whiten.T)
    information, changes = expected_information(point)
    loadings, slopes = point.loadings[0, :-1], []
    for share, axis in zip(shares, axes.T @ whiten @ np.eye(len(zero))[zero], strict=True):
        change = np.outer(axis, axis) * solution.layout.in_block
        weights = np.linalg.lstsq(changes.reshape(len(changes), -1).T, change.ravel())[0]
        size = min(share, 1) ** _FADING / np.sqrt(weights @ information @ weights)
        slopes.append(np.nan_to_num(size) * solution.layout.multiply(change, loadings) @ loadings.T)
    return np.array(slopes)


def _whitened(products: CrossProducts, root: Floats) -> CrossProducts:
    """For the columns whose coefficients have the identity as their covariance in the fit."""
    change = np.eye(len(root) + 1)
    change[:-1, :-1] = root
    gram = change @ products.fixed @ change.T
    values, axes = np.linalg.eigh(gram[:-1, :-1])
    gram[:-1, :-1] = axes * np.maximum(values, _LEAST_INFORMATION) @ axes.T
    return replace(
        products,
        fixed=gram,
        random_fixed=change @ products.random_fixed,
        within=tuple(map(_upright, products.within)),
    )


def _upright(blocks: Floats) -> Floats:
    """Mixtures and heavy tails can give a level a negative weight, which no linear model has."""
    return np.ascontiguousarray(absolute(blocks.T).T)


def _matched(criterion: Criterion, optimum: Optimum) -> Criterion:
    """With the response rescaled, so that the variances are as large as the fit's own.

    The working model of binary data in small groups makes them far too small, and even zero.
    """
    expected, observed = criterion.at(optimum.lambdas[None]).moments()[:, 0]
    ratio = expected.diagonal()[~optimum.zero].sum() / observed.diagonal()[~optimum.zero].sum()
    sizes = np.r_[np.ones(criterion.n_fixed), ratio**0.5 if 0 < ratio < np.inf else 1][:, None]
    gram, border = criterion.products.fixed, criterion.products.random_fixed
    products = replace(
        criterion.products, fixed=sizes * gram * sizes.T, random_fixed=sizes * border
    )
    return replace(criterion, products=products)


def _refitted(solution: GeneralizedSolution, criterion: Criterion) -> tuple[Solution, Solution]:
    """The working model by ML and by REML. If it has no peak, it stays at the fit's variances."""
    size, start = criterion.n_fixed + 1, solution.optimum
    problem = replace(solution.problem, products=criterion.products, fixed_map=np.eye(size))

    def at(chosen: Criterion, optimum: Optimum) -> Solution:
        return Solution(problem, optimum, chosen.at(optimum.exact[None]))

    choices = [criterion]
    if _has_scale(solution):
        choices.insert(0, _with_free_scale(criterion, start.exact))
    for by_ml in choices:
        both = by_ml, replace(by_ml, reml=True)
        ml, reml = (descend(each.at(start.lambdas[None])).optimum(0) for each in both)
        if ml.converged and reml.converged:
            return at(both[0], ml), at(both[1], reml)
    if not np.isfinite(criterion.at(start.exact[None]).cov_root).all():
        # Away from any maximum there may be no such model. Without Z'X, the tests are z tests.
        apart = replace(criterion.products, random_fixed=0 * criterion.products.random_fixed)
        criterion = replace(criterion, products=apart)
    return at(criterion, start), at(replace(criterion, reml=True), start)


def _has_scale(solution: GeneralizedSolution) -> bool:
    """Whether the rows' own variance was estimated, from rows that the effects leave over."""
    parameters, problem = solution.parameters, solution.problem
    if parameters.response.n_random > 1 or not parameters.response.distribution.shapes:
        return False
    first = parameters.response.distribution.shapes[0]
    vanished = first.name in parameters.places and first.bounded
    vanished = vanished and not solution.auxiliary[parameters.places[first.name]]
    # However many they are, linked levels give a covariance between rows, which no residual does.
    layout = problem.layout
    used = sum(
        layout.widths[f] * layout.levels[f] for f in layout.factors if f not in layout.linked
    )
    return not vanished and used + len(solution.auxiliary) < problem.nobs


def _with_free_scale(criterion: Criterion, lambdas: Floats) -> Criterion:
    """The weights hold the estimated dispersion, so y'Wy is made to give a scale of one."""
    gram = criterion.products.fixed.copy()
    gram[-1, -1] += criterion.nobs - criterion.at(lambdas[None]).rss[0]
    return replace(criterion, products=replace(criterion.products, fixed=gram), scale=None)
