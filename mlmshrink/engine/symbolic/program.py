"""Evaluating expressions over rows. One kernel runs them all, an operation at a time.

Each operation is a vector loop over a few rows that stay in the first cache. That is about as fast
as compiled code, and no family has to be compiled.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.symbolic.expression import Expression, expanded

_OPERATIONS = ("*", "+", "-", "where", "/", "<", "abs", "floor", "exp", "log", "number", "symbol")
(_TIMES, _PLUS, _MINUS, _WHERE, _OVER, _LESS, _ABS, _FLOOR, _EXP, _LOG, _NUMBER, _LOAD, _STORE) = (
    range(len(_OPERATIONS) + 1)
)
_ROWS_AT_A_TIME = 128
# The kernel takes this many arrays of inputs and of outputs, so that it has one signature.
_ARRAYS, _UNUSED = 4, np.zeros((1, 0, 0))
_EXP_SERIES = np.array([1 / math.factorial(k) for k in range(13, -1, -1)])
_LOG_SERIES = 2 / np.arange(21.0, 0, -2)
_LOG_TWO, _SQRT_HALF_BITS = math.log(2), int(np.array(0.5**0.5).view(np.int64))


class Program:
    """Some lists of expressions, as a function of some arrays of members × symbols × rows.

    ``inputs`` names each array's symbols. The first array may have several members for each of the
    others', in runs, and what does not depend on it is then computed once a run.
    """

    def __init__(
        self, inputs: Sequence[Sequence[Any]], outputs: Sequence[Sequence[Expression]]
    ) -> None:
        self._sizes, varying = [len(listed) for listed in outputs], frozenset(inputs[0])
        places = {
            name: (array, row)
            for array, names in reversed(list(enumerate(inputs)))
            for row, name in enumerate(names)
        }
        stores: dict[Expression, list[tuple[int, int]]] = {}
        for array, listed in enumerate(outputs):
            for row, output in enumerate(listed):
                stores.setdefault(expanded(output), []).append((array, row))
        order = _in_order(list(stores))
        shared = [node for node in order if not node.symbols & varying]
        repeated = [node for node in order if node.symbols & varying]

        uses = Counter(argument for node in order for argument in node.arguments)
        # What the repeated steps read or store of the shared ones must outlast them.
        uses.update(
            [*stores, *(a for n in repeated for a in n.arguments if not a.symbols & varying)]
        )
        slots: dict[Expression, int] = {}
        steps, free, self._n_slots = [], list[int](), 0
        for node in shared + repeated:
            slots[node] = free.pop() if free else self._n_slots
            self._n_slots = max(self._n_slots, slots[node] + 1)
            given = [slots[argument] for argument in node.arguments]
            given = list(places[node.label]) if node.operation == "symbol" else given
            steps.append([_OPERATIONS.index(node.operation), slots[node], *given, 0, 0, 0][:5])
            uses.subtract(node.arguments)
            free += {slots[argument] for argument in node.arguments if not uses[argument]}
        steps += [[_STORE, slots[node], *at, 0] for node, each in stores.items() for at in each]
        self._steps, self._n_shared = np.array(steps), len(shared)
        self._numbers = np.array([n.label if n.operation == "number" else 0.0 for n in shared])

    def __call__(self, *inputs: Floats) -> list[Floats]:
        """For each list of expressions, members × expressions × rows."""
        members, _, rows = inputs[0].shape
        outputs: list[Floats] = [np.empty((members, size, rows)) for size in self._sizes]
        given = (*map(np.ascontiguousarray, inputs), *(_UNUSED,) * (_ARRAYS - len(inputs)))
        wanted = (*outputs, *(_UNUSED,) * (_ARRAYS - len(outputs)))
        slots = np.empty((self._n_slots, _ROWS_AT_A_TIME))
        _run(self._steps, self._n_shared, self._numbers, given, wanted, slots)
        return outputs


def _in_order(outputs: list[Expression]) -> list[Expression]:
    """All the nodes, each after its arguments."""
    done: dict[Expression, None] = {}
    stack = outputs[::-1]
    while stack:
        if waiting := [argument for argument in stack[-1].arguments if argument not in done]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


@kernel
def _run(
    steps: Ints, n_shared: int, numbers: Floats,
    inputs: tuple[Floats, ...], outputs: tuple[Floats, ...], slots: Floats,
) -> None:  # fmt: skip
    members, _, rows = inputs[0].shape
    run = members // max(len(inputs[1]), len(inputs[2]), len(inputs[3]))
    for first in range(0, rows, _ROWS_AT_A_TIME):
        size = min(_ROWS_AT_A_TIME, rows - first)
        for member in range(members):
            for step in range(n_shared if member % run else 0, len(steps)):
                operation, out = steps[step, 0], slots[steps[step, 1]]
                if operation >= _LOAD:
                    array = (inputs if operation == _LOAD else outputs)[steps[step, 2]]
                    there = array[member * len(array) // members, steps[step, 3], first:]
                    target, source = (out, there) if operation == _LOAD else (there, out)
                    for i in range(size):
                        target[i] = source[i]
                    continue
                a, b, c = slots[steps[step, 2]], slots[steps[step, 3]], slots[steps[step, 4]]
                if operation == _TIMES:
                    for i in range(size):
                        out[i] = a[i] * b[i]
                elif operation == _PLUS:
                    for i in range(size):
                        out[i] = a[i] + b[i]
                elif operation == _MINUS:
                    for i in range(size):
                        out[i] = a[i] - b[i]
                elif operation == _WHERE:
                    for i in range(size):
                        chosen, otherwise = b[i], c[i]
                        out[i] = chosen if a[i] else otherwise
                elif operation == _OVER:
                    for i in range(size):
                        out[i] = a[i] / b[i]
                elif operation == _LESS:
                    for i in range(size):
                        out[i] = a[i] < b[i]
                elif operation == _ABS:
                    for i in range(size):
                        out[i] = abs(a[i])
                elif operation == _FLOOR:
                    for i in range(size):
                        out[i] = np.floor(a[i])
                elif operation == _NUMBER:
                    value = numbers[step]
                    for i in range(size):
                        out[i] = value
                # The C library's exp and log take one number at a time, and five times as long.
                elif operation == _EXP:
                    for i in range(size):
                        x = -710.0 if a[i] < -710 else 710.0 if a[i] > 710 else a[i]
                        power, series = np.floor(x * (1 / _LOG_TWO)), 0.0
                        for term in _EXP_SERIES:
                            series = series * (x - (power + 0.5) * _LOG_TWO) + term
                        biased = np.int32(power) + 1023
                        bits = np.int64(biased * (biased > 0)) << 52
                        out[i] = series * 2**0.5 * np.int64(bits).view(np.float64)
                else:
                    for i in range(size):
                        bits = np.float64(a[i]).view(np.int64)
                        exponent = (bits - _SQRT_HALF_BITS) >> 52
                        mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
                        x, series = (mantissa - 1) / (mantissa + 1), 0.0
                        for term in _LOG_SERIES:
                            series = series * (x * x) + term
                        value = x * series + np.int32(exponent) * _LOG_TWO
                        edge = -np.inf if a[i] == 0 else np.nan if a[i] < 0 else a[i]
                        out[i] = value if (a[i] > 0) & (a[i] < np.inf) else edge
