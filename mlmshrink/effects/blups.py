"""Each level's random effects and coefficients."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.fitting.state import Fitted


def ranef(fit: Fitted) -> dict[str, pd.DataFrame]:
    """By factor, the BLUPs with a row for each level."""
    return {
        group.name: pd.DataFrame(effects.T, group.levels.copy(), group.columns, copy=True)
        for group, effects in zip(fit.design.groups, fit.solution.effects, strict=True)
    }


def ranef_cov(fit: Fitted) -> dict[str, Floats]:
    """By factor, the conditional covariances as levels × k × k."""
    groups = enumerate(fit.design.groups)
    return {group.name: fit.solution.conditional_covariances(f) for f, group in groups}


def coef(fit: Fitted) -> dict[str, pd.DataFrame]:
    """By factor, its formula's coefficients with each level's BLUPs added to their namesakes."""
    tables = {}
    for group, effects in zip(fit.design.groups, fit.solution.effects, strict=True):
        own = np.array(fit.formula_names(group.role), object)
        picks = fit.listed(np.eye(len(own)), group.role)
        fixed = own[picks.any(axis=1)].tolist()
        names = list(dict.fromkeys(fixed + group.columns))
        values = np.zeros((len(names), len(group.levels)))
        values[: len(fixed)] = fit.params[picks.any(axis=0), None]
        for name, effect in zip(group.columns, effects, strict=True):
            values[names.index(name)] += effect
        tables[group.name] = pd.DataFrame(values.T, group.levels.copy(), names, copy=False)
    return tables
