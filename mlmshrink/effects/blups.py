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
    """By factor, the fixed effects with each level's BLUPs added to those of the same name."""
    tables = {}
    for group, effects in zip(fit.design.groups, fit.solution.effects, strict=True):
        names = list(dict.fromkeys(fit.names + group.columns))
        values = np.zeros((len(names), len(group.levels)))
        values[: len(fit.names)] = fit.beta[:, None]
        for name, effect in zip(group.columns, effects, strict=True):
            values[names.index(name)] += effect
        tables[group.name] = pd.DataFrame(values.T, group.levels.copy(), names, copy=False)
    return tables
