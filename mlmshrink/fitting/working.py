"""The fitted rows in the engine's working basis, for what must go back to them."""

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Floats
from mlmshrink.engine.rows.members import touches
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.formula.design import Rows


def fixed_columns(model: Prepared, rows: Rows, chunk: slice, role: str = "mean") -> Floats:
    """Some rows of a formula's X, as working columns × rows."""
    basis = model.basis(role)
    return basis.fixed_map.T @ rows.build(model.design.of_role(role).fixed, chunk)[basis.kept]


def random_columns(model: Prepared, rows: Rows, chunk: slice, factor: int) -> Floats:
    """Some rows of one factor's columns, as working columns × rows."""
    to_user = model.problem.layout.corner(model.problem.random_map, factor)
    return to_user.T @ rows.build(model.design.groups[factor], chunk)


def all_columns(model: Prepared, rows: Rows, role: str = "mean") -> Floats:
    """The K random columns, a formula's X and y, as working columns × rows."""
    problem, whole = model.problem, slice(0, len(rows))
    y = rows.values[model.design.response][0] - rows.offset(model.design)
    y = y + problem.fixed_map[:-1, -1] @ rows.build(model.design.fixed, whole)[problem.kept]
    random = [random_columns(model, rows, whole, f) for f in problem.layout.factors]
    return np.vstack([*random, fixed_columns(model, rows, whole, role), y])


def random_matrix(model: Prepared) -> sparse.csr_array:
    """Z itself, with a column for each level's effects, in the order of the vector of all."""
    layout, rows = model.problem.layout, model.rows
    values: list[Floats] = [np.zeros((0, len(rows)))]
    columns = [np.zeros((0, len(rows)), int)]
    for f, group in enumerate(model.design.groups):
        own = random_columns(model, rows, slice(0, len(rows)), f)
        for codes, shares in touches(rows.codes[group.name]):
            values.append(own * shares)
            columns.append(layout.of_factor(np.arange(layout.n_effects), f)[:, codes])
    entries = np.vstack(values).T.ravel(), np.vstack(columns).T.ravel()
    starts = np.arange(len(rows) + 1) * sum(map(len, values))
    return sparse.csr_array((*entries, starts), shape=(len(rows), layout.n_effects))
