"""Learning the states of a formula's transforms from all partitions."""

from typing import Any, NamedTuple

import dask.array
import numpy as np
import pandas as pd
import patsy
from dask.delayed import delayed

from mlmshrink.formula.evaluate import Unlearnt, evaluate, learnt_state
from mlmshrink.formula.frame import Frame
from mlmshrink.formula.functions import FUNCTIONS, Polynomial, Standardize
from mlmshrink.formula.group_means import GroupMean, added_totals, level_totals
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.reading import States
from mlmshrink.formula.summaries import TransformStates
from mlmshrink.partitioned.passes import Opaque, Partitions, Recipe, folded

# By position or by name.
Arguments = dict[int | str, Any]


class _Call(NamedTuple):
    """A transform's call on some rows: the arguments with a value for each row, and the others."""

    transform: Any
    columns: Arguments
    others: Arguments

    def spelt(self, columns: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with these columns."""
        both = self.others | columns
        named = {key: value for key, value in both.items() if isinstance(key, str)}
        return [both[place] for place in range(len(both) - len(named))], named


def learn_states(partitions: Partitions) -> States:
    """Learn each transform's state in a pass of its own, since one may take another's result."""
    recipe, states = partitions.recipe, States()
    known = (FUNCTIONS | recipe.variables).items()
    names = [name for name, value in known if hasattr(value, "__patsy_stateful_transform__")]
    for expression in recipe.formula.expressions:
        learnt = states[expression] = []
        while any(name in expression.code for name in names):
            if not (outline := partitions.first(_outline, expression, learnt)):
                break
            try:
                learnt.append(
                    _learn(partitions.each(_columns, expression, list(learnt), outline), outline)
                )
            except (TypeError, ValueError) as error:
                raise ValueError(f"{expression.name} could not be evaluated: {error}") from error
    return states


def _call(
    frame: Frame, recipe: Recipe, expression: Expression, states: TransformStates
) -> _Call | bool | None:
    """The first call that has no state: False if there is none, and None without rows."""
    if not (count := len(frame.index)):
        return None
    try:
        evaluate(expression, frame.columns, recipe.variables, states, learn=False)
    except Unlearnt as call:
        transform, positional, named = call.args
        both = dict(enumerate(positional)) | named
        columns = {
            key: value for key, value in both.items() if getattr(value, "shape", ())[:1] == (count,)
        }
        return _Call(transform, columns, {key: both[key] for key in both if key not in columns})
    return False


def _outline(frame: Frame, *shared: Any) -> _Call | bool | None:
    """The first call that has no state, as `_call` gives it, with its columns emptied."""
    if not isinstance(call := _call(frame, *shared), _Call):
        return call
    return call._replace(columns={key: value[:0].copy() for key, value in call.columns.items()})


def _columns(
    frame: Frame, recipe: Recipe, expression: Expression, states: TransformStates, outline: _Call
) -> Arguments:
    call = _call(frame, recipe, expression, states)
    return call.columns if isinstance(call, _Call) else outline.columns


def _learn(parts: list[Any], outline: _Call) -> dict[str, Any]:
    shared = delayed(Opaque((outline,)), traverse=False)
    if issubclass(outline.transform, GroupMean):
        means = GroupMean()
        means.learn(folded([delayed(_totals)(shared, part) for part in parts], added_totals))
        return vars(means)
    from_sums = issubclass(outline.transform, Polynomial | Standardize)
    if not (from_sums or outline.transform is patsy.state.Center) or len(outline.columns) != 1:
        # A spline's knots are quantiles, so one worker has to see the whole of its column.
        return delayed(_from_all)(shared, *parts).compute()
    ((key, empty),) = outline.columns.items()
    pieces = [
        dask.array.from_delayed(
            delayed(np.asarray)(part[key], float), (np.nan, *empty.shape[1:]), float
        )
        for part in parts
    ]
    values = dask.array.concatenate(pieces, allow_unknown_chunksizes=True)
    if outline.transform is patsy.state.Center:
        return learnt_state(
            outline.transform, *outline.spelt({key: np.asarray(values.mean(axis=0))[None]})
        )
    learner = outline.transform()
    (positional, named) = outline.spelt({key: values.compute_chunk_sizes()})
    learner.learn(*positional, **named)
    return vars(learner)


def _totals(outline: Opaque, part: Arguments) -> pd.DataFrame | None:
    positional, named = outline.values[0].spelt(part)
    return level_totals(*positional, **named)


def _from_all(outline: Opaque, *parts: Arguments) -> dict[str, Any]:
    (call,), columns = outline.values, Arguments()
    for key, empty in call.columns.items():
        each = [part[key] for part in parts]
        labelled = isinstance(empty, pd.Series | pd.DataFrame)
        columns[key] = pd.concat(each, ignore_index=True) if labelled else np.concatenate(each)
    return learnt_state(call.transform, *call.spelt(columns))
