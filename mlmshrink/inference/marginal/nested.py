"""Fixed factors that are nested in others, read from the columns that this makes aliased."""

from itertools import permutations

import numpy as np
import pandas as pd
from scipy import linalg

from mlmshrink.arrays import Flags
from mlmshrink.inference.marginal.columns import Columns


def all_cells(columns: Columns, names: list[str]) -> pd.DataFrame:
    """Every combination of positions among some columns' values, the last varying fastest."""
    sizes = [len(columns.values[name]) for name in names]
    columns.require_room(count := int(np.prod(sizes, dtype=float)))
    return pd.DataFrame(np.indices(sizes).reshape(len(names), count).T, columns=names)


def nested_factors(columns: Columns) -> dict[str, pd.DataFrame]:
    """For each nested factor, the cells that exist: a column for each parent, and its own last.

    A factor is nested in another if each of its levels occurs with only one of that one's, or if
    the formula has it only in terms with that one, as in ``a/b``, and some cells are empty.
    Parents come before their children.
    """
    if not columns.fit.aliased:
        return {}
    whole, relations = Columns(columns.fit, (), None), columns.fit.problem.null_space
    terms = whole.pieces[:-1]
    involved = set[str]().union(*(used for used, place in terms if relations[place].any()))
    factors = [name for name in whole.values if name in involved and whole.is_factor(name)]
    ancestors: dict[str, set[str]] = {name: set() for name in factors}
    for child, parent in permutations(factors[::-1], 2):
        if child in ancestors[parent]:
            continue
        written = all(parent in used for used, _ in terms if child in used)
        written &= any(parent in used and child not in used for used, _ in terms)
        cells = all_cells(whole, [parent, child])
        if written or cells.loc[_possible(whole, cells), child].is_unique:
            ancestors[child] |= {parent, *ancestors[parent]}
            for others in ancestors.values():
                others |= ancestors[child] if child in others else set()

    found: dict[str, pd.DataFrame] = {}
    for child in sorted(factors, key=lambda name: len(ancestors[name])):
        cells = pd.DataFrame(index=[0])
        for name in [*sorted(ancestors[child], key=lambda n: (len(ancestors[n]), n)), child]:
            cells = joined(cells, found.get(name, all_cells(columns, [name])))
        if ancestors[child] and not (possible := _possible(columns, cells)).all():
            found[child] = cells[possible]
    return found


def joined(cells: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """Each cell with each of the others that agrees with it in the columns that both have."""
    shared = [name for name in others if name in cells]
    return cells.merge(others, on=shared) if shared else cells.merge(others, how="cross")


def _possible(columns: Columns, cells: pd.DataFrame) -> Flags:
    """Which cells obey the relations that the fitted rows show among these factors' own columns."""
    problem = columns.fit.problem
    foreign = np.zeros(len(problem.null_space), bool)
    for used, place in columns.pieces[:-1]:
        foreign[place] = any(columns.is_factor(name) and name not in cells for name in used)
    relations = problem.null_space / np.abs(problem.null_space).max(axis=0)
    if relations[foreign].any():
        relations = relations @ linalg.null_space(relations[foreign], rcond=1e-9)
    rows = columns.matrix(columns.settings(cells))[:, :-1]
    relations = relations * (np.abs(relations) > 1e-12)
    return (np.abs(rows @ relations) <= 1e-6 * (np.abs(rows) @ np.abs(relations))).all(axis=1)
