"""A distribution's parameters beside its mean, and the coordinates in which they are estimated."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True)
class Shape:
    """A positive parameter, estimated as its logarithm. The methods take arrays or expressions.

    Attributes
    ----------
    name
        That of the reported value.
    bounded
        Whether the coordinate cannot be negative, and zero is an answer.
    listed
        Whether it is reported among the coefficients.
    """

    bounded: ClassVar[bool] = False
    listed: ClassVar[bool] = False

    name: str

    @property
    def symbol(self) -> str:
        """The name under which the distribution gets the `value`."""
        return self.name

    def value(self, coordinate: Any) -> Any:
        """The parameter in the form that the distribution takes."""
        return np.exp(coordinate)

    def of_log(self, predictor: Any) -> Any:
        """The same from the logarithm of the reported value, which a formula predicts."""
        return np.exp(predictor)

    def shown(self, coordinate: Any) -> Any:
        """The reported value."""
        return self.shown_value(self.value(coordinate))

    def shown_value(self, value: Any) -> Any:
        """The reported value, from the form that the distribution takes."""
        return value

    def coordinate(self, shown: Any) -> Any:
        """The inverse of `shown`."""
        return np.log(shown)


@dataclass(frozen=True)
class Vanishing(Shape):
    """The reported value to a ``power`` of ±1, at whose zero the family becomes a simpler one.

    Its coordinate is the logarithm of one plus that.

    Attributes
    ----------
    at_zero
        What a fit says of that.
    """

    bounded = True

    letter: str
    power: int
    at_zero: str

    @property
    def symbol(self) -> str:
        """The letter for that power."""
        return self.letter

    def value(self, coordinate: Any) -> Any:
        """That power."""
        return np.expm1(coordinate)

    def of_log(self, predictor: Any) -> Any:
        """The same from the logarithm of the reported value, which a formula predicts."""
        return np.exp(self.power * predictor)

    def shown_value(self, value: Any) -> Any:
        """The reported value, which may be infinite."""
        with np.errstate(divide="ignore"):
            return np.power(value, 1.0 * self.power)

    def coordinate(self, shown: Any) -> Any:
        """The inverse of `shown`, which is NaN for a negative value."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.logaddexp(0, self.power * np.log(shown))


class Power(Shape):
    """A parameter between one and two, estimated as the logit of its excess."""

    def value(self, coordinate: Any) -> Any:
        """The parameter itself."""
        return 1 + 1 / (1 + np.exp(-coordinate))

    def coordinate(self, shown: Any) -> Any:
        """The logit."""
        return np.log((shown - 1) / (2 - shown))


class Cut(Shape):
    """A point on the scale of the link."""

    listed = True

    def value(self, coordinate: Any) -> Any:
        """The coordinate itself."""
        return coordinate

    def coordinate(self, shown: Any) -> Any:
        """The point itself."""
        return shown
