"""A model's parameters under their public names."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, consecutive, diagonals, transposed
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.state import Fitted
from mlmshrink.notices import examples


class Component(NamedTuple):
    """A standard deviation, or with two different columns of the K, a correlation."""

    name: str
    group: str
    terms: tuple[str, str]
    columns: tuple[int, int]


def components(model: Prepared) -> list[Component]:
    """Block by block, the standard deviations and then the correlations."""
    found = []
    for group, span in zip(model.design.groups, model.problem.layout.columns, strict=True):
        for block in consecutive(group.block_sizes):
            inside = range(block.start, block.stop)
            for i, j in [*zip(inside, inside, strict=True), *combinations(inside, 2)]:
                a, b = group.columns[i], group.columns[j]
                name = f"sd({a}|{group.name})" if i == j else f"cor({a},{b}|{group.name})"
                found.append(Component(name, group.name, (a, b), (span.start + i, span.start + j)))
    return found


def correlation(covariance: Floats) -> Floats:
    """The correlation matrices, with NaN beside a zero variance."""
    sd = np.sqrt(diagonals(covariance))
    sd[sd == 0] = np.nan
    return np.clip(covariance / sd[..., None] / sd[..., None, :], -1, 1)


def apart_from(coefficients: Sequence[str], name: str) -> str:
    """A parameter's name, with underscores after it while a coefficient has that name too."""
    while name in coefficients:
        name += "_"
    return name


def parameter_table(
    model: Prepared,
    beta: Floats,
    roots: Floats,
    scale: Floats,
    residual_params: Floats | None = None,
) -> pd.DataFrame:
    """A row for each member of a batch of β, K × K roots, σ² and the ``residual_params``."""
    covariance, listed = roots @ transposed(roots), components(model)
    i, j = np.array([component.columns for component in listed], int).reshape(-1, 2).T
    random = np.where(i == j, np.sqrt(covariance[:, i, i]), correlation(covariance)[:, i, j])
    unknown = model.known_scale is None
    others = [
        *(component.name for component in listed),
        *["sigma"] * unknown,
        *model.residual_names,
    ]
    names = model.coefficient_names
    names = [*names, *(apart_from(names, name) for name in others)]
    columns = [
        beta,
        random,
        *[np.sqrt(scale)] * unknown,
        beta[:, :0] if residual_params is None else residual_params,
    ]
    return pd.DataFrame(np.column_stack(columns), columns=names)


def positions_of(names: str | Sequence[str], parameters: pd.Index) -> Ints:
    """Where the parameters that the user named are, in the model's order."""
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in parameters] if chosen else [chosen]:
        raise ValueError(
            f"There is no parameter {unknown[0]!r}. Choose from {examples(parameters, 20)}."
        )
    return np.flatnonzero(parameters.isin(chosen))


def estimates(fit: Fitted) -> pd.Series:
    """The fitted value of each parameter."""
    solution, residual_params = (
        fit.solution,
        np.array([list(fit.solution.residual_params.values())]),
    )
    table = parameter_table(
        fit, fit.params[None], solution.root[None], np.array([solution.scale]), residual_params
    )
    return table.iloc[0].rename(None)
