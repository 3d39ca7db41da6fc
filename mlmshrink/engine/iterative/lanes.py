"""Eight vectors side by side, so that one pass over the edges serves them all.

A row of such an array is one line of the cache. Kernels hold it in vector registers, which Numba
would not do for a loop of eight steps.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from mlmshrink.arrays import Floats

LANES = 8
_ROW = ir.VectorType(ir.DoubleType(), LANES)


def empty(*shape: int) -> Floats:
    """An array with a last axis of lanes, whose rows start where the cache's lines do."""
    size = math.prod(shape) * LANES
    spare = np.empty(size + LANES)
    first = -spare.ctypes.data // 8 % LANES
    return spare[first : first + size].reshape(*shape, LANES)


def zeros(*shape: int) -> Floats:
    """The same, full of zeros."""
    (result := empty(*shape)).fill(0)
    return result


def in_lanes(vectors: Floats) -> Iterator[tuple[slice, Floats]]:
    """Each eight rows of a matrix: which they are, and a copy of them as lanes."""
    for first in range(0, len(vectors), LANES):
        part, lanes = slice(first, min(first + LANES, len(vectors))), zeros(vectors.shape[1])
        lanes[:, : part.stop - first] = vectors[part].T
        yield part, lanes


class _Row(types.Type):
    def __init__(self) -> None:
        super().__init__("Row")


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _ROW)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, values[0]).data
    row = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(start, _ROW.as_pointer()), [row])


def _spread(builder: Any, value: Any) -> Any:
    if value.type == _ROW:
        return value
    first = builder.insert_element(_ROW(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


def _load(_typing: Any, array: Any, row: Any) -> Any:
    """``load(array, i)`` is the i-th row of lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=8)

    return _Row()(array, row), generate


def _store(_typing: Any, array: Any, row: Any, lanes: Any) -> Any:
    """``store(array, i, lanes)`` overwrites that row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values), align=8)
        return context.get_dummy_value()

    return types.none(array, row, lanes), generate


def _plus(_typing: Any, base: Any, left: Any, right: Any) -> Any:
    """``plus(a, b, c)`` is a + bc in each lane. A number stands for a row of itself."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        a, b, c = (_spread(builder, value) for value in values)
        return builder.fadd(a, builder.fmul(b, c, flags=["contract"]), flags=["contract"])

    return _Row()(base, left, right), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
plus: Any = intrinsic(_plus)
