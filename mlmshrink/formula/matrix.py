"""A model matrix as a recipe: patsy decides the coding, and rows are built as they are needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from mlmshrink.arrays import Flags, Floats, consecutive
from mlmshrink.formula.parse import Expression, Term
from mlmshrink.limits import MAX_FIXED_COLUMNS

# An expression's code and, if it is categorical, its contrasts as columns × levels.
Ingredient = tuple[str, Floats | None]


@dataclass(frozen=True)
class Matrix:
    """The columns that some terms make.

    Attributes
    ----------
    terms
        For each term's name, the codes of its expressions and its number of columns.
    products
        Runs of columns, each with all products of its ingredients' columns, the first varying
        fastest. With no ingredient it is the intercept.
    written
        The terms' names in the formula's order, which patsy's is not.
    """

    names: list[str]
    terms: dict[str, tuple[list[str], int]]
    products: list[list[Ingredient]]
    written: list[str]

    @property
    def constant(self) -> Flags:
        """The columns that add up to one in every row: the intercept or a full set of dummies."""
        flags = np.zeros(len(self.names), bool)
        contrasts = [contrast for _, contrast in self.products[0]] if self.products else [None]
        full = [len(c) for c in contrasts if c is not None and np.array_equal(c, np.eye(len(c)))]
        if len(full) == len(contrasts):
            flags[: math.prod(full)] = True
        return flags

    @property
    def term_columns(self) -> dict[str, slice]:
        """Where each term's columns are."""
        return dict(zip(self.terms, consecutive(w for _, w in self.terms.values()), strict=True))

    def fill(self, out: Floats, values: Mapping[str, Any], rows: Any) -> Floats:
        """Write the columns × rows of the matrix, from each expression's numbers or codes."""
        first = 0
        for ingredients in self.products:
            block = np.ones((1, 1))
            for number, (code, contrast) in enumerate(ingredients):
                part = values[code][..., rows]
                part = part if contrast is None else contrast.take(part, axis=1)
                block = (part[:, None] * block).reshape(-1, out.shape[1]) if number else part
            out[first : first + len(block)] = block
            first += len(block)
        return out


class _Prototype:
    """A patsy factor with no rows, only the shape or the levels that decide the coding."""

    origin = None

    def __init__(self, expression: Expression, shape: int | pd.Index, contrast: Any) -> None:
        self.expression = expression
        if isinstance(shape, int):
            self.size, self._value = shape, np.empty((0, shape))
        else:
            self.size, self._value = len(shape), patsy.builtins.C([], contrast, shape.tolist())

    def name(self) -> str:
        return self.expression.name

    def memorize_passes_needed(self, state: Any, eval_env: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self._value


def code_terms(
    termlists: list[list[Term]], shapes: Mapping[Expression, tuple[int | pd.Index, Any]]
) -> list[Matrix]:
    """Have patsy code each list of terms, given each expression's width or levels and contrast."""
    prototypes = {e: _Prototype(e, *shape) for e, shape in shapes.items()}
    described = [
        [patsy.Term([prototypes[e] for e in term]) for term in terms] for terms in termlists
    ]
    for terms in described:
        _refuse_too_many_columns(terms)
    try:
        infos = patsy.design_matrix_builders(described, lambda: [None], patsy.EvalEnvironment([]))
    except (patsy.PatsyError, ValueError) as error:
        coded = [e.name for e, (_, contrast) in shapes.items() if contrast is not None]
        raise ValueError(
            f"The terms could not be coded: {error}. "
            + (f"Check the contrasts of {', '.join(coded)} against the levels in use." if coded else
               "Two columns of the model would have one name; rename a column of the data.")
        ) from None  # fmt: skip
    return [_recipe(info, terms) for info, terms in zip(infos, described, strict=True)]


def _refuse_too_many_columns(terms: list[patsy.Term]) -> None:
    sizes = {term.name(): math.prod(factor.size for factor in term.factors) for term in terms}
    if sum(sizes.values()) > MAX_FIXED_COLUMNS:
        name = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"The term {name} has {sizes[name]:,} levels or columns, and the limit for all terms "
            f"together is {MAX_FIXED_COLUMNS:,}. If it identifies groups, write (1 | {name})."
        )


def _recipe(info: patsy.DesignInfo, written: list[patsy.Term]) -> Matrix:
    def ingredient(factor: _Prototype, subterm: patsy.SubtermInfo) -> Ingredient:
        contrast = subterm.contrast_matrices.get(factor)
        columns = None if contrast is None else np.array(contrast.matrix.T, float, order="C")
        return factor.expression.code, columns

    codings = info.term_codings.items()
    terms = {
        term.name(): (
            [f.expression.code for f in term.factors],
            sum(s.num_columns for s in subterms),
        )
        for term, subterms in codings
    }
    products = [[ingredient(f, s) for f in s.factors] for _, subterms in codings for s in subterms]
    return Matrix(info.column_names, terms, products, [term.name() for term in written])
