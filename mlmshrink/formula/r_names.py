"""What to write in a formula instead of R's names."""

_NUMBERS = (
    "Write x.astype(float). For a factor's codes, give them: f.map({'low': 1, 'high': 2}).astype"
    "(float). For a date, write (x - x.min()).dt.days"
)
_ORDERED = (
    "Write C(x, levels=[...]) for an order, and C(x, Poly) for R's polynomial contrasts: "
    "here ordered factors get treatment contrasts"
)
# R's C() also takes them without the prefix "contr.".
CONTRASTS = {
    "sum": "Write C(x, Sum)",
    "treatment": "Write C(x, Treatment), or C(x, Treatment('level')) to choose the baseline",
    "poly": "Write C(x, Poly)",
    "helmert": "Write C(x, Helmert)",
    "sdif": "Write C(x, Diff)",
    "SAS": "Write C(x, Treatment(-1))",
}

# These cannot be the user's own names.
SYNTAX = {
    **{f"contr.{name}": remedy for name, remedy in CONTRASTS.items()},
    **dict.fromkeys(("as.numeric", "as.double"), _NUMBERS),
    "as.integer": "Write x.astype(int)",
    "as.logical": "Write x.astype(bool)",
    "as.character": "Write C(x)",
    "as.ordered": _ORDERED,
    "as.Date": "Write pd.to_datetime(x), with pandas imported as pd",
    "is.na": "Compute it as a column: rows with a missing value are dropped first",
    "na.rm": "Leave it out: rows with a missing value are dropped first",
    "%in%": "For a nested term write b:a, and for a test x.isin([...])",
}

FUNCTIONS = {
    "ns": "For a natural spline, write cr(x, df=4, constraints='center')",
    "relevel": "To choose the baseline, write C(x, Treatment('level'))",
    "ifelse": "Write np.where(condition, a, b)",
    "diag": "For uncorrelated effects, write (x || g)",
    "ar1": "Pass correlation=mlm.AR1(time=, within=)",
    "us": "Pass correlation=mlm.Unstructured(time=, within=)",
    "toep": "Pass correlation=mlm.Toeplitz(time=, within=)",
    "cs": "Pass correlation=mlm.CompoundSymmetry(within=)",
    "ordered": _ORDERED,
    "interaction": "Write a:b",
    "droplevels": "Leave it out: levels without rows are dropped",
    "c": "Write a list, such as [1, 2]",
    "pmin": "Write np.minimum(a, b)",
    "pmax": "Write np.maximum(a, b)",
    "ave": "Write group_mean(x, g)",
    "length": "Write len(x)",
    "quantile": "Write x.quantile(0.9)",
    "cut": "Write pd.cut(x, [0, 5, 10]), with pandas imported as pd",
    "ceiling": "Write np.ceil(x)",
    **{name: f"Write np.{name}(x)" for name in ("floor", "sign", "tan", "tanh")},
    **{name: f"Write np.arc{name[1:]}(x)" for name in ("asin", "acos", "atan", "asinh")},
}


def message(name: str, remedies: dict[str, str]) -> str:
    """The error for one of R's names."""
    return f"{name} is R's spelling. {remedies[name]}."
