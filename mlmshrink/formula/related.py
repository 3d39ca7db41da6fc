"""``level_cov=``: giving a factor the levels of a known covariance, and that covariance."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.related.downdate import lost_shares
from mlmshrink.engine.related.relation import Relation
from mlmshrink.engine.related.spectrum import Indefinite, Spectrum
from mlmshrink.engine.rows.members import level_totals, renumbered
from mlmshrink.formula import labels
from mlmshrink.formula.design import Design, Group, Rows
from mlmshrink.formula.pedigree import Pedigree
from mlmshrink.limits import MAX_MAGNITUDE, require_memory
from mlmshrink.notices import examples

# Two entries that should be equal may have been rounded differently, to six digits or so.
_ASYMMETRY = 1e-6
_TILE = 256


def with_level_cov(design: Design, rows: Rows, level_cov: Any) -> tuple[Design, Rows]:
    """The design with its related factors, and the rows with their places among those levels."""
    if not isinstance(level_cov, Mapping):
        raise TypeError(
            "level_cov must be a dict from a grouping factor to its matrix or its Pedigree, as in "
            f"level_cov={{'animal': K}}, not {type(level_cov).__name__}."
        )
    names = [group.name.removeprefix(f"{group.role}~") for group in design.groups]
    if unknown := [name for name in level_cov if name not in names]:
        raise ValueError(
            f"level_cov names {unknown[0]!r}, which is no grouping factor of the formula. Choose "
            f"from {list(dict.fromkeys(names))}."
        )
    groups, codes = list(design.groups), dict(rows.codes)
    for f, (name, group) in enumerate(zip(names, design.groups, strict=True)):
        if name in level_cov:
            groups[f], codes[group.name] = _related(group, rows, level_cov[name])
    return replace(design, groups=groups), replace(rows, codes=codes)


def reused(design: Design, rows: Rows, level_cov: Any, present: Flags) -> Any:
    """``level_cov`` for some of a design's rows, with its own factors where that spares work."""
    found = level_cov and dict(level_cov)
    for group in design.groups:
        if isinstance(spectrum := group.relation, Spectrum):
            left = level_totals(
                rows.codes[group.name], len(group.levels), rows.precisions * present
            )
            # Beside other effects C is dense anyway, and any root will do.
            dense = len(design.groups) > 1 or group.membership is not None
            if dense or (
                group.columns == ["Intercept"] and lost_shares(spectrum, left) is not None
            ):
                found[group.name] = group
    return found


def _related(group: Group, rows: Rows, given: Any) -> tuple[Group, Any]:
    what = f"level_cov[{group.name!r}]"
    if len(group.parts) > 1:
        raise ValueError(
            f"{what} is for a combination of columns. Make one column of its labels, and give the "
            "covariance of those."
        )
    relation: Relation | None
    if isinstance(given, Pedigree):
        levels, relation = given._levels, given._ancestry
    elif isinstance(given, Group):
        levels, relation = given.levels, given.relation
    else:
        (levels, matrix), relation = _matrix(what, given), None
    codes = renumbered(rows.codes[group.name], places_among(levels, group.levels, what))
    try:
        relation = relation or Spectrum.of(matrix, level_totals(codes, len(levels), rows.weights))
    except Indefinite:
        raise ValueError(
            f"{what} is not positive semidefinite, or is zero for the levels with rows, so it "
            "is no covariance. If it was rounded, compute it again with all its digits. If it "
            "is a distance or an inverse, convert it."
        ) from None
    variance = float(np.average(relation.variances, weights=level_totals(codes, len(levels))))
    # Heritability is stated for the founders, who are not inbred.
    variance = 1.0 if isinstance(given, Pedigree) else variance
    levels = levels.rename(group.levels.name)
    return replace(group, levels=levels, relation=relation, level_variance=variance), codes


def places_among(levels: pd.Index, used: pd.Index, what: str) -> Ints:
    """Where the levels that rows have are among those of a covariance, which must have all."""
    places = labels.look_up(used, levels)
    if (places < 0).any():
        labels.refuse_other_type("the data", used[places < 0], levels, f"in {what}")
        raise ValueError(
            f"{what} lacks {(places < 0).sum():,} of the levels in the data: "
            f"{examples(used[places < 0].tolist())}. Add them to it, or drop their rows."
        )
    return places


def _matrix(what: str, given: Any) -> tuple[pd.Index, Floats]:
    """The labels in sorted order, and the matrix in that order."""
    if not isinstance(given, pd.DataFrame):
        raise TypeError(
            f"{what} must be a Pedigree, or a pandas DataFrame with the levels as its index and "
            f"its columns, not {type(given).__name__}. Use pd.DataFrame(K, index=ids, columns=ids)."
        )
    index, columns = given.index, given.columns
    if index.nlevels > 1 or index.hasnans or not len(index):
        raise ValueError(f"{what} needs one label for each row, in its index.")
    for axis in (index, columns):
        if axis.has_duplicates:
            twice = examples(axis[axis.duplicated()].unique().tolist())
            raise ValueError(
                f"{what} has {twice} more than once. Keep one row and column for each."
            )
    codes, levels = labels.encode(np.asarray(index))
    across = columns.get_indexer(levels)
    if (across < 0).all():
        # A CSV file's header is read as text, even where its first column is read as numbers.
        across = columns.astype(str).get_indexer(levels.astype(str))
    if (across < 0).any() or len(columns) != len(index):
        odd = [*levels[across < 0], *columns.delete(across[across >= 0])]
        raise ValueError(
            f"{what} must have the same labels for its rows and its columns, and only one of them "
            f"has {examples(odd)}."
        )
    require_memory(56.0 * len(index) ** 2, f"Decomposing {what}", "Use fewer levels or a Pedigree.")
    if any(kind.kind not in "fiub" for kind in set(given.dtypes)):
        raise ValueError(f"{what} must hold numbers only.")
    matrix = given.to_numpy(float, na_value=np.nan)
    # pandas keeps columns together, and the order of the axes means nothing if they agree.
    matrix = matrix.T[np.ix_(across, np.argsort(codes))]
    largest = max(matrix.max(), -matrix.min())
    if not largest < MAX_MAGNITUDE:
        i, j = np.argwhere(~(np.abs(matrix) < MAX_MAGNITUDE))[0]
        raise ValueError(
            f"{what} is missing or infinite for {examples(levels[[i, j]].tolist())}. Fill it in."
        )
    for first in range(0, len(matrix), _TILE):
        gaps = np.abs(
            matrix[first : first + _TILE, first:] - matrix[first:, first : first + _TILE].T
        )
        if gaps.max() > _ASYMMETRY * largest:
            i, j = first + np.argwhere(gaps == gaps.max())[0]
            raise ValueError(
                f"{what} is not symmetric: between {examples(levels[[i, j]].tolist())} it has both "
                f"{matrix[i, j]:.6g} and {matrix[j, i]:.6g}. Fill in both of its triangles."
            )
    return levels, matrix
