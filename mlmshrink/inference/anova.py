"""The hypotheses of ANOVA tables of types I, II and III, as lmerTest states them."""

import math
from itertools import product

import numpy as np
import pandas as pd
from scipy import linalg

from mlmshrink.arrays import Floats, consecutive
from mlmshrink.engine.dense import triangular_root
from mlmshrink.fitting.prepared import Basis
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.matrix import Ingredient
from mlmshrink.inference import wald
from mlmshrink.inference.denominator import Denominator
from mlmshrink.notices import examples, warn

_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}


def term_hypotheses(fit: Fitted, kind: int | str) -> dict[str, Floats]:
    """Each term's contrasts, by degree and then as written. The intercept's only if it is alone."""
    if kind not in _TYPES:
        raise ValueError(f"type must be 1, 2 or 3, not {kind!r}. For two fits, use compare().")
    found: dict[str, Floats] = {}
    for role, prefix in wald.prefixes(fit).items():
        fixed = fit.design.of_role(role).fixed
        terms = sorted(fixed.written, key=lambda name: len(fixed.terms[name][0]))
        hypotheses = (_adjusted, _marginal, _equal_weights)[_TYPES[kind] - 1](fit, role, terms)
        alone = len(terms) == 1 and role == "mean" and fit.reported.all()
        found |= {
            prefix + name: fit.listed(rows, role)
            for name, rows in hypotheses.items()
            if fixed.terms[name][0] or alone
        }
    return found


def anova(fit: Fitted, kind: int | str, denominator: Denominator) -> pd.DataFrame:
    """A row for each term of each formula."""
    widths = {
        prefix + name: width
        for role, prefix in wald.prefixes(fit).items()
        for name, (codes, width) in fit.design.of_role(role).fixed.terms.items()
        if codes
    }
    rows = {
        name: f_test(fit, contrasts, denominator)
        for name, contrasts in term_hypotheses(fit, kind).items()
        if name in widths
    }
    table = pd.DataFrame(list(rows.values()), list(rows), ["F", "df_num", "df_den", "p"], float)
    short = [name for name, row in rows.items() if row[1] < widths[name]]
    if short:
        warn(
            f"Only what can be estimated of {examples(short)} is tested, and nothing gives NaN, "
            f"because of empty cells or aliased columns: {examples(fit.aliased)}."
        )
    return table.astype({"df_num": int})


def f_test(
    fit: Fitted, contrasts: Floats, denominator: Denominator
) -> tuple[float, int, float, float]:
    """F, its two degrees of freedom and p, for those of some contrasts that are independent."""
    denominator, coefficients = denominator.listed, fit.solution.coefficients
    spread = contrasts @ denominator.cov_root.T
    if not (rows := wald.independent_rows(spread)):
        return np.nan, 0, np.nan, np.nan
    if not np.isfinite(coefficients.estimate(contrasts)).all():
        return np.nan, len(rows), np.nan, np.nan
    df, multiplier = denominator.joint(contrasts[rows])
    chi2 = multiplier * wald.chi_square(contrasts[rows] @ coefficients.values, spread[rows])
    count = len(rows)
    p = float(wald.f_tail(chi2, count, df))
    return chi2 / count, count, df, float(p)


def _runs(fit: Fitted, role: str) -> list[tuple[list[Ingredient], slice]]:
    """The ingredients of each run of X's columns, and where it is."""
    products, variables = fit.design.of_role(role).fixed.products, fit.design.variables
    sizes = (
        math.prod(variables[code].width if c is None else len(c) for code, c in p) for p in products
    )
    return list(zip(products, consecutive(sizes), strict=True))


def _differences(contrast: Floats) -> Floats:
    """From a factor's coefficients to each later level's effect less the first one's."""
    return (contrast[:, 1:] - contrast[:, :1]).T


def _as_treatment(fit: Fitted, role: str) -> Floats:
    """From each term's coefficients to those of treatment coding, leaving out lower terms' parts.

    Satterthwaite's df depend on the rows that state a hypothesis, so all codings use the same.
    """
    kept, blocks = fit.basis(role).kept, list[Floats]([np.zeros((0, 0))])
    for ingredients, place in _runs(fit, role):
        block: Floats = np.eye(len(kept[(kept >= place.start) & (kept < place.stop)]))
        if len(block) == place.stop - place.start:
            block = np.ones((1, 1))
            for code, c in ingredients:
                size = fit.design.variables[code].width if c is None else len(c)
                reduced = c is not None and c.shape[1] == size + 1
                block = np.kron(
                    _differences(c) if c is not None and reduced else np.eye(size), block
                )
        blocks.append(block)
    return linalg.block_diag(*blocks)


def _adjusted(fit: Fitted, role: str, order: list[str]) -> dict[str, Floats]:
    """Each term's columns adjusted for those before it, by the unweighted X'X."""
    columns, recoding = wald.term_positions(fit, role), _as_treatment(fit, role)
    chosen = np.concatenate([np.zeros(0, int), *(columns[name] for name in order)])
    basis = fit.basis(role)
    root = np.linalg.cholesky(basis.fixed_squares).T @ np.linalg.inv(recoding @ basis.fixed_map)
    triangle = triangular_root(root[:, chosen])
    contrasts = (triangle / triangle.diagonal()[:, None])[:, np.argsort(chosen)] @ recoding
    places = consecutive(len(columns[name]) for name in order)
    return {name: contrasts[place] for name, place in zip(order, places, strict=True)}


def _marginal(fit: Fitted, role: str, terms: list[str]) -> dict[str, Floats]:
    """Each term adjusted for all that do not contain it: the same numbers, and more factors."""
    codes = {name: set(fit.design.of_role(role).fixed.terms[name][0]) for name in terms}
    factors = {
        code for code, variable in fit.design.variables.items() if variable.levels is not None
    }
    recoding = _as_treatment(fit, role)
    hypotheses = {
        name: recoding[term_rows] for name, term_rows in wald.term_positions(fit, role).items()
    }
    for name in terms:
        above = [t for t in terms if codes[t] > codes[name] and codes[t] - codes[name] <= factors]
        if above:
            others = [t for t in terms if t != name and t not in above]
            hypotheses[name] = _adjusted(fit, role, [*others, name, *above])[name]
    return {name: hypotheses[name] for name in terms}


def _equal_weights(fit: Fitted, role: str, terms: list[str]) -> dict[str, Floats]:
    """Each term's effects, averaged over the other factors' levels, with covariates at zero.

    Whatever the coding, a run of columns splits into one part for each subset of its factors:
    differences between the levels of those, and means over the levels of the rest. A part
    belongs to the first term that has it.
    """
    fixed, variables = fit.design.of_role(role).fixed, fit.design.variables
    owners = [name for name, (_, width) in fixed.terms.items() for _ in range(width)]
    parts: dict[frozenset[str], tuple[str, Floats]] = {}
    for ingredients, place in _runs(fit, role):
        options = [
            [(code, np.eye(variables[code].width))]
            if c is None
            else [(None, c.mean(axis=1)[None]), (code, _differences(c))]
            for code, c in ingredients
        ]
        for choice in product(*options):
            block = _in_order_of_codes(choice)
            key = frozenset(code for code, _ in choice if code is not None)
            if key not in parts:
                parts[key] = owners[place.start], np.zeros((len(block), len(owners)))
            parts[key][1][:, place] += block
    nothing = np.zeros((0, len(owners)))
    return {
        name: _estimable_part(
            fit.basis(role),
            np.vstack([nothing, *(rows for t, rows in parts.values() if t == name)]),
        )
        for name in terms
    }


def _in_order_of_codes(choice: tuple[tuple[str | None, Floats], ...]) -> Floats:
    """The Kronecker product, with rows in an order that ``a:b`` and ``b:a`` share."""
    block: Floats = np.ones((1, 1))
    for _, rows in choice:
        block = np.kron(rows, block)
    order = np.argsort([code or "" for code, _ in choice[::-1]], kind="stable")
    shape = [len(rows) for _, rows in choice[::-1]]
    return block.reshape(*shape, -1).transpose(*order, len(order)).reshape(block.shape)


def _estimable_part(basis: Basis, contrasts: Floats) -> Floats:
    """The combinations of contrasts of all columns that the kept columns can estimate."""
    if not basis.estimable(contrasts).all():
        broken = contrasts @ basis.null_space
        broken /= np.maximum((np.abs(contrasts) @ np.abs(basis.null_space)).max(axis=0), 1e-300)
        axes, sizes, _ = linalg.svd(broken)
        contrasts = axes[:, np.count_nonzero(sizes > 1e-6) :].T @ contrasts
    return contrasts[:, basis.kept]
