"""Learning the states of a formula's transforms from all partitions."""

from typing import Any, NamedTuple

import dask.array
import numpy as np
import patsy
from dask.delayed import delayed

from mlmshrink.formula.evaluate import TransformStates, Unlearnt, evaluate, learnt_state
from mlmshrink.formula.frame import Frame
from mlmshrink.formula.functions import FUNCTIONS, Polynomial, Standardize
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.reading import States
from mlmshrink.partitioned.passes import Partitions, Recipe, computed


class _Call(NamedTuple):
    """A transform's call on some rows. Arguments with a value for each row are arrays."""

    transform: type
    arguments: list[Any]
    options: dict[str, Any]


def learn_states(partitions: Partitions) -> States:
    """One transform at a time, since one may take another's result."""
    recipe, states = partitions.recipe, States()
    known = (FUNCTIONS | recipe.variables).items()
    names = [name for name, value in known if hasattr(value, "__patsy_stateful_transform__")]
    for expression in recipe.formula.expressions:
        own = states[expression] = []
        while any(name in expression.code for name in names):
            if not (outline := partitions.first(_outline, expression, own)):
                break
            own.append(_learn(partitions, expression, list(own), outline))
    return states


def _call(
    frame: Frame, recipe: Recipe, expression: Expression, states: TransformStates
) -> _Call | bool | None:
    """The first call that has no state: False if there is none, and None without rows."""
    if not len(frame.index):
        return None
    try:
        evaluate(expression, frame.columns, recipe.variables, states, learn=False)
    except Unlearnt as call:
        transform, arguments, options = call.args
        return _Call(
            transform,
            [np.asarray(a) if _is_column(a, len(frame.index)) else a for a in arguments],
            options,
        )
    return False


def _is_column(value: Any, count: int) -> bool:
    return hasattr(value, "shape") and value.shape[:1] == (count,)


def _outline(frame: Frame, *shared: Any) -> _Call | bool | None:
    """The same without its rows."""
    if not isinstance(call := _call(frame, *shared), _Call):
        return call
    return call._replace(
        arguments=[a[:0] if _is_column(a, len(frame.index)) else a for a in call.arguments]
    )


def _columns(
    frame: Frame, recipe: Recipe, expression: Expression, states: TransformStates, outline: _Call
) -> list[Any]:
    call = _call(frame, recipe, expression, states)
    return call.arguments if isinstance(call, _Call) else outline.arguments


def _learn(
    partitions: Partitions, expression: Expression, states: TransformStates, outline: _Call
) -> dict[str, Any]:
    parts = partitions.each(_columns, expression, states, outline)
    transform, (empty, *others), options = outline
    if transform not in (Polynomial, Standardize, patsy.state.Center):
        # A spline's knots are quantiles, so one worker has to see the whole of its column.
        return computed(delayed(_from_all)(transform, options, *parts))
    pieces = [
        dask.array.from_delayed(part[0], (np.nan, *empty.shape[1:]), empty.dtype) for part in parts
    ]
    values = dask.array.concatenate(pieces, allow_unknown_chunksizes=True).astype(float)
    if transform is patsy.state.Center:
        return learnt_state(transform, [np.asarray(values.mean(axis=0))[None], *others], options)
    learner = transform()
    learner.learn(values.compute_chunk_sizes(), *others, **options)
    return vars(learner)


def _from_all(transform: type, options: dict[str, Any], *parts: list[Any]) -> dict[str, Any]:
    counts = [len(part[0]) for part in parts]
    arguments = [
        np.concatenate(each) if all(map(_is_column, each, counts)) else each[0]
        for each in zip(*parts, strict=True)
    ]
    return learnt_state(transform, arguments, options)
