"""A model matrix as a recipe: patsy decides the coding, and rows are built as they are needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import patsy

from mlmshrink.arrays import Flags, Floats, consecutive
from mlmshrink.formula.labels import as_list
from mlmshrink.formula.parse import Expression, Term
from mlmshrink.limits import MAX_FIXED_COLUMNS

# An expression's code and, if it is categorical, its contrasts as columns × levels.
Ingredient = tuple[str, Floats | None]
# By expression, its width or its levels, and the contrast that the formula gives it.
Shapes = Mapping[Expression, tuple[int | pd.Index, Any]]
# A run of a term's columns: the code of each expression in it, and whether that has full rank.
Subterm = list[tuple[str, bool]]

_INTERCEPT = np.ones((1, 1))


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
            block = _INTERCEPT
            for number, (code, contrast) in enumerate(ingredients):
                part = values[code][..., rows]
                part = part if contrast is None else contrast.take(part, axis=1)
                block = (part[:, None] * block).reshape(-1, out.shape[1]) if number else part
            out[first : first + len(block)] = block
            first += len(block)
        return out


def code_terms(termlists: list[list[Term]], shapes: Shapes) -> list[Matrix]:
    """The matrix of each list of terms, with the columns and the names that patsy gives it."""
    for terms in termlists:
        _refuse_too_many_columns(terms, shapes)
    try:
        return [_matrix(terms, shapes) for terms in termlists]
    except (patsy.PatsyError, ValueError) as error:
        coded = [e.name for e, (_, contrast) in shapes.items() if contrast is not None]
        raise ValueError(
            f"The terms could not be coded: {error}. "
            + (f"Check the contrasts of {', '.join(coded)} against the levels in use." if coded else
               "Two columns of the model would have one name; rename a column of the data.")
        ) from None  # fmt: skip


def _term_name(term: Term) -> str:
    return ":".join([e.name for e in term]) or "Intercept"


def _refuse_too_many_columns(terms: list[Term], shapes: Shapes) -> None:
    each = [[shapes[e][0] for e in term] for term in terms]
    sizes = [math.prod([s if isinstance(s, int) else len(s) for s in term]) for term in each]
    if sum(sizes) > MAX_FIXED_COLUMNS:
        name = _term_name(terms[sizes.index(max(sizes))])
        raise ValueError(
            f"The term {name} has {max(sizes):,} levels or columns, and the limit for all terms "
            f"together is {MAX_FIXED_COLUMNS:,}. If it identifies groups, write (1 | {name})."
        )


def _matrix(terms: list[Term], shapes: Shapes) -> Matrix:
    expressions = {e.code: e for term in terms for e in term}
    categorical = [code for code, e in expressions.items() if not isinstance(shapes[e][0], int)]
    codes = tuple([tuple([e.code for e in term]) for term in terms])
    order, codings = _subterms(codes, tuple(categorical))
    columns = {
        (code, full): _columns(expressions[code].name, *shapes[expressions[code]], full)
        for code, full in codings
    }
    matrix, taken = Matrix([], {}, [], [_term_name(term) for term in terms]), []
    for number, subterms in order:
        name, names = matrix.written[number], []
        for subterm in subterms:
            matrix.products.append([(code, columns[code, full][1]) for code, full in subterm])
            slowest_first = product(*[columns[coding][0] for coding in reversed(subterm)])
            names += [":".join(pieces[::-1]) or "Intercept" for pieces in slowest_first]
        matrix.names.extend(names)
        matrix.terms[name] = list(codes[number]), len(names)
        taken += names if names == [name] else [name, *names]
    if len(set(taken)) < len(taken):
        raise ValueError(f"the name {max(taken, key=taken.count)!r} occurs twice")
    return matrix


def _columns(
    name: str, shape: int | pd.Index, contrast: Any, full_rank: bool
) -> tuple[list[str], Floats | None]:
    """The names of an expression's columns and, if it has levels, its columns × levels."""
    if isinstance(shape, int):
        return [name] if shape == 1 else [f"{name}[{i}]" for i in range(shape)], None
    contrast = patsy.Treatment if contrast is None else contrast
    contrast = contrast() if callable(contrast) else contrast
    if coder := getattr(contrast, f"code_{'with' if full_rank else 'without'}_intercept", None):
        contrast = coder(tuple(as_list(shape)))
    elif not isinstance(contrast, patsy.ContrastMatrix):
        suffixes = [f"[custom{i}]" for i in range(np.atleast_2d(contrast).shape[1])]
        contrast = patsy.ContrastMatrix(np.atleast_2d(contrast), suffixes)
    if len(contrast.matrix) != len(shape):
        raise ValueError(
            f"{name} has {len(shape)} levels and {len(contrast.matrix)} rows of contrasts"
        )
    names = [f"{name}{suffix}" for suffix in contrast.column_suffixes]
    return names, np.array(contrast.matrix.T, float, order="C")


# patsy takes longer than a small fit, so it gets stand-ins and its answer serves any data.
@lru_cache(maxsize=256)
def _subterms(
    terms: tuple[tuple[str, ...], ...], categorical: tuple[str, ...]
) -> tuple[list[tuple[int, list[Subterm]]], list[tuple[str, bool]]]:
    """Each term's number and subterms, in patsy's order, and the distinct codings among them."""
    described = [patsy.Term([patsy.LookupFactor(code) for code in term]) for term in terms]
    data = {code: [False, True] if code in categorical else [0, 1] for t in terms for code in t}
    (info,) = patsy.design_matrix_builders([described], lambda: [data], patsy.EvalEnvironment([]))

    def coding(factor: patsy.LookupFactor, subterm: patsy.SubtermInfo) -> tuple[str, bool]:
        contrast = subterm.contrast_matrices.get(factor)
        return factor.name(), contrast is None or len(contrast.column_suffixes) == 2

    order = [
        (described.index(term), [[coding(f, s) for f in s.factors] for s in subterms])
        for term, subterms in info.term_codings.items()
    ]
    return order, sorted({pair for _, each in order for subterm in each for pair in subterm})
