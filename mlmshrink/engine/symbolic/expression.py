"""Arithmetic expressions and their derivatives. Equal expressions are one object."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<": operator.lt}


class Expression:
    """An operation and its arguments. A "number" or a "symbol" has its value or name as ``label``.

    A "call" has a `Function` and the order of its derivative there.
    """

    __slots__ = ("arguments", "label", "operation", "symbols")

    def __init__(self, operation: str, label: Any, arguments: tuple["Expression", ...]) -> None:
        self.operation, self.label, self.arguments = operation, label, arguments
        own: frozenset[Any] = frozenset([label] if operation == "symbol" else [])
        self.symbols: frozenset[Any] = own.union(*[argument.symbols for argument in arguments])

    def __add__(self, other: "Term") -> "Expression":
        return apply("+", self, other)

    def __sub__(self, other: "Term") -> "Expression":
        return apply("-", self, other)

    def __mul__(self, other: "Term") -> "Expression":
        return apply("*", self, other)

    def __truediv__(self, other: "Term") -> "Expression":
        return apply("/", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return apply("-", other, self)

    def __rtruediv__(self, other: float) -> "Expression":
        return apply("/", other, self)

    def __neg__(self) -> "Expression":
        return apply("*", -1, self)

    def __abs__(self) -> "Expression":
        return apply("abs", self)

    def __lt__(self, other: "Term") -> "Expression":
        return apply("<", self, other)

    def __gt__(self, other: "Term") -> "Expression":
        return apply("<", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def exp(self) -> "Expression":
        """The exponential, which ``numpy.exp`` finds here."""
        return apply("exp", self)

    def expm1(self) -> "Expression":
        """The same for ``numpy.expm1``."""
        return self.exp() - 1


Term = Expression | float


@cache
def _node(operation: str, label: Any, *arguments: Expression) -> Expression:
    return Expression(operation, label, arguments)


def symbol(name: Any) -> Expression:
    """An input."""
    return _node("symbol", name)


def number(value: Term) -> Expression:
    """A constant, unless the value is an expression already."""
    return value if isinstance(value, Expression) else _node("number", float(value))


ZERO, ONE = number(0), number(1)


def apply(operation: str, *terms: Term) -> Expression:
    """One of the operations that `Program` runs, with constants folded and zeros dropped."""
    arguments = [number(term) for term in terms]
    if operation in "+*" and arguments[1].operation == "number":
        arguments.reverse()
    a, b, known = arguments[0], arguments[-1], arguments[0].operation == "number"
    if known and b.operation == "number" and operation in _FOLDED:
        return number(_FOLDED[operation](a.label, b.label))
    # In b, a constant factor and the rest.
    scaled = b.operation == "*" and b.arguments[0].operation == "number"
    match operation:
        case "*" | "/" if a is ZERO:
            return ZERO
        case "*" if known and scaled:
            return apply("*", a.label * b.arguments[0].label, b.arguments[1])
        case "*" if a is ONE:
            return b
        case "+" if a is ZERO:
            return b
        case "-" if a is b:
            return ZERO
        case "-" if a is ZERO:
            return -b
        case "-" if b is ZERO:
            return a
        case "/" if b.operation == "number" and b is not ZERO:
            return a * (1 / b.label)
        case "abs" if scaled:
            return abs(b.arguments[0].label) * abs(b.arguments[1])
        case "where" if known or arguments[1] is b:
            return arguments[1] if a is ONE else b
    return _node(operation, None, *arguments)


def exp(x: Term) -> Expression:
    """The exponential."""
    return apply("exp", x)


def log(x: Term) -> Expression:
    """The natural logarithm."""
    return apply("log", x)


def where(condition: Term, chosen: Term, otherwise: Term) -> Expression:
    """One of two values. The other may be NaN or infinite, and so may its derivatives."""
    return apply("where", condition, chosen, otherwise)


class Function:
    """A function of one variable, and of data that it is not differentiated in.

    Its derivatives are worked out once, whatever is put in. ``slope`` gives the first, where
    differentiating ``value`` would lose digits or time.
    """

    def __init__(
        self, value: Callable[..., Expression], slope: Callable[..., Term] | None = None
    ) -> None:
        self._value, self._slope, self.__doc__ = value, slope, value.__doc__

    def __call__(self, x: Term, *data: Term) -> Expression:
        """The function at x."""
        return _node("call", (self, 0), number(x), *map(number, data))

    def body(self, order: int, count: int) -> Expression:
        """A derivative, in symbols that are numbered like the ``count`` arguments."""
        symbols = [symbol(position) for position in range(count)]
        if order == 1 and self._slope is not None:
            return number(self._slope(*symbols))
        return derivative(self.body(order - 1, count), 0) if order else self._value(*symbols)


@cache
def derivative(of: Expression, name: Any) -> Expression:
    """The derivative in a symbol."""
    if name not in of.symbols or of.operation in ("<", "floor", "held"):
        return ZERO
    if of.operation == "symbol":
        return ONE
    (a, *rest), (da, *others) = of.arguments, [derivative(x, name) for x in of.arguments]
    match of.operation:
        case "+" | "-":
            return apply(of.operation, da, others[0])
        case "*":
            return da * rest[0] + a * others[0]
        case "/":
            return (da - of * others[0]) * (1 / rest[0])
        case "exp":
            return of * da
        case "log":
            return da * (1 / a)
        case "abs":
            return where(a < 0, -da, da)
        case "where":
            return where(a, *others)
    function, order = of.label
    return _node("call", (function, order + 1), *of.arguments) * da


@cache
def expanded(of: Expression, *given: Expression) -> Expression:
    """The expression without calls, and with ``given`` in place of any numbered symbols."""
    if not of.arguments:
        return given[of.label] if of.operation == "symbol" and given else of
    arguments = [expanded(argument, *given) for argument in of.arguments]
    if of.operation == "call":
        return expanded(_body(*of.label, len(arguments)), *arguments)
    return arguments[0] if of.operation == "held" else apply(of.operation, *arguments)


_body = cache(Function.body)


def split(total: Expression, names: frozenset[Any]) -> tuple[Expression, Expression]:
    """The terms of a sum that have any of some symbols, and the others."""
    if not total.symbols & names:
        return ZERO, total
    first, *rest = total.arguments or (total,)
    if total.operation in "+-":
        sides = zip(split(first, names), split(rest[0], names), strict=True)
        varying, constant = (apply(total.operation, *side) for side in sides)
    elif total.operation in ("*", "where") and not first.symbols & names:
        sides = zip(*(split(argument, names) for argument in rest), strict=True)
        varying, constant = (apply(total.operation, first, *side) for side in sides)
    else:
        return total, ZERO
    return varying, constant
