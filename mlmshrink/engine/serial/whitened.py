"""The cross-products of the whitened rows, and the criterion's gradient in ψ."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.dense import inverse_cholesky, row_products
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.engine.serial.structure import Band, Structure, shifted
from mlmshrink.engine.sparse.pattern import analyse
from mlmshrink.engine.sparse.schedule import Plan


class Whitened:
    """A whitened row mixes two rows. Where a factor's level changes between them, it touches both.

    Parameters
    ----------
    problem
        That of the same rows with independent residuals, for its basis.
    columns, codes
        The working columns [Z X y] × rows, and each factor's levels, in the fitted rows' order.
    """

    def __init__(
        self, problem: Problem, structure: Structure, columns: Floats, codes: list[Ints]
    ) -> None:
        self.problem, self.structure, layout = problem, structure, problem.layout
        columns = columns.take(structure.order, axis=1)
        codes = [level[structure.order] for level in codes]
        count, follows = len(structure.order), np.isfinite(structure.gaps)
        self._random = [columns[part] for part in layout.columns]
        self._fixed = columns[layout.n_columns :]
        # A touch is a factor, its levels, and what each row puts there and in the next row's.
        touches: list[tuple[Any, ...]] = []
        for f, (level, now) in enumerate(zip(codes, self._random, strict=True)):
            earlier = np.where(follows, np.roll(level, 1), level)
            if np.array_equal(earlier, level):
                touches.append((f, level, now, now))
                continue
            # The lower level comes first, so that a pair of levels has one edge.
            touches.append(
                (
                    f,
                    np.minimum(level, earlier),
                    now * (level <= earlier),
                    now * np.roll(earlier <= level, -1),
                )
            )
            touches.append(
                (
                    f,
                    np.maximum(level, earlier),
                    now * (level > earlier),
                    now * np.roll(earlier > level, -1),
                )
            )
        factors, levels, self._now, self._passed = (
            [touch[i] for touch in touches] for i in range(4)
        )
        self._before = [shifted(part) for part in self._passed]
        self._refill = Refill(layout, factors, levels, count)
        plain = len(touches) == len(codes)
        self._plain = self._refill if plain else Refill(layout, layout.factors, codes, count)
        self._plan = Plan(analyse(layout, self._refill.edges))

    def with_fixed(self, mix: Floats) -> Self:
        """With combinations of the columns of [X y] in their place."""
        changed = copy(self)
        changed._fixed = mix @ self._fixed
        return changed

    def with_response(self, response: Floats) -> Self:
        """With another working y, in the fitted rows' order."""
        changed = copy(self)
        changed._fixed = np.vstack([self._fixed[:-1], response[self.structure.order]])
        return changed

    def _touches(self, band: Band) -> list[Floats]:
        return list(map(band.whiten, self._now, self._passed))

    def at(self, psi: Floats) -> Problem:
        """The ordinary linear model at ψ."""
        band, refill = self.structure.band(psi), self._refill
        touches, fixed = self._touches(band), band.whiten(self._fixed)
        within, between = refill.blocks(touches, refill.ones)
        products = CrossProducts(
            row_products(fixed[None], fixed[None])[0],
            refill.transposed_times(touches, fixed, refill.ones)[0],
            tuple(blocks[0] for blocks in within),
            refill.edges,
            {pair: blocks[0] for pair, blocks in between.items()},
        )
        return replace(
            self.problem,
            products=products,
            log_weights=2 * float(np.log(band.diagonal).sum()),
            mean_inverse_weight=float(np.exp(2 * psi[1:]) @ self.structure.shares),
        ).with_plan(self._plan)

    def gradient(self, psi: Floats, point: Evaluation) -> Floats:
        """That in ψ, at a batch of one Λ.

        The criterion's derivative in the cross-products is ΛC⁻¹Λ' plus a matrix of rank p + 1,
        and only its forms with each row and with the row before are needed.
        """
        band, layout, cholesky = self.structure.band(psi), self.problem.layout, point.cholesky
        used = slice(None) if point.criterion.reml else slice(-1, None)
        loadings = np.vstack([point.loadings[0, :-1], point.modes])[used]
        low = point.fixed_sensitivity[0, used] @ self._fixed
        self._plain.add_times(low, self._random, -layout.multiply(point.lambdas[0], loadings))
        white, touches = band.whiten(low), self._touches(band)

        spread = cholesky.selected_inverse.sandwiched(layout, transposed(point.lambdas))
        in_diagonal, in_back = (
            self._refill.forms(spread, side, touches)[0] for side in (self._now, self._before)
        )
        in_diagonal += np.einsum("cn,cn->n", low, white)
        in_back[1:] += np.einsum("cn,cn->n", low[:, :-1], white[:, 1:])
        return self.structure.gradient(psi, band, 2 * in_diagonal, 2 * in_back)

    def random_products(self, vector: Floats) -> Floats:
        """ZEZ'v for each of the layout's directions E, in the sorted rows."""
        layout, plain = self.problem.layout, self._plain
        sums = plain.transposed_times(self._random, plain.ones, vector[None])[0, 0]
        effects = layout.multiply(layout.cone.directions, sums[None])
        return plain.add_times(np.zeros((len(effects), len(vector))), self._random, effects)

    def residuals(self, values: Floats) -> Floats:
        """Columns × sorted rows, less their least-squares fit on X."""
        root = inverse_cholesky(self.problem.fixed_squares[None] * values.shape[1])[0]
        return values - values @ self._fixed[:-1].T @ root.T @ root @ self._fixed[:-1]
