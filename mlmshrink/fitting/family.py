"""A model's family, and its response checked against that family's range."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.families import FAMILIES, Outcome
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.formula.design import Design, Rows
from mlmshrink.limits import MAX_COUNT, MAX_GRID, MAX_NODES
from mlmshrink.notices import examples, warn

IDENTITY = Link(np.positive, np.positive, np.ones_like, np.nan)


@dataclass(frozen=True)
class Gaussian:
    """A linear model's family. It has what is asked of every family, and `Family` has it too.

    Attributes
    ----------
    latent
        Whether the residual variance is only that of a latent scale, and no parameter.
    labels, parameters
        What tells the family from others in a table, and the names of what it estimates beside σ.
    response_rtol
        How far rounding may take two statements of one response apart.
    """

    latent, labels, parameters, response_rtol = False, (), (), 0.0
    link = IDENTITY

    nagq: int = 1

    def response(self, design: Design, rows: Rows) -> Floats:
        """What two models must share for their likelihoods to compare."""
        return rows.values[design.response]


@dataclass(frozen=True)
class Family:
    """What the user of glmer chose. ``nagq`` is None for as many nodes as are needed."""

    latent, response_rtol = True, 1e-12

    name: str
    link_name: str
    nagq: int | None

    @classmethod
    def of(cls, family: Any, link: Any, nagq: Any) -> "Family":
        """From names, or from statsmodels' families and links or their classes."""
        names = {name.replace("_", ""): name for name in FAMILIES}
        if (name := names.get(_plain(family))) is None:
            linear = " For a normal response, use lmer." * (
                _plain(family) in ("gaussian", "normal")
            )
            raise ValueError(f"family must be one of {list(FAMILIES)}, not {family!r:.60}.{linear}")
        links, attached = FAMILIES[name].links, getattr(family, "link", None)
        link = attached if link is None and not isinstance(attached, property) else link
        if (link_name := links[0] if link is None else _plain(link)) not in links:
            raise ValueError(
                f"The {name} family takes link= from {list(links)}, not {link_name!r}."
            )
        counted = isinstance(nagq, Integral) and 1 <= int(nagq) <= MAX_NODES
        if not counted and not (isinstance(nagq, str) and nagq == "auto"):
            raise ValueError(
                f"nagq must be 'auto' or a whole number from 1 to {MAX_NODES}, not {nagq!r:.60}."
            )
        return cls(name, link_name, int(nagq) if counted else None)

    @property
    def kind(self) -> type[Outcome]:
        """The engine's class."""
        return FAMILIES[self.name]

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.link_name]

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the family and the link."""
        return self.name, self.link_name

    @property
    def parameters(self) -> tuple[str, ...]:
        """The name of the dispersion, if there is one."""
        return ("theta",) * self.kind.dispersed

    def response(self, design: Design, rows: Rows) -> Floats:
        """The counts, trials and weights, however the formula gave them."""
        return np.vstack(
            [(found := self.outcome(design, rows)).counts, found.trials, found.weights]
        )

    def outcome(self, design: Design, rows: Rows) -> Outcome:
        """The response of these rows. Whole weights of one binomial column are its trials."""
        values, weights, ones = rows.values[design.response], rows.precisions, np.ones(len(rows))
        if len(values) == 2:
            return self.kind(
                self.link_name, values[:1].round(), values.round().sum(axis=0), weights
            )
        if self.kind.bounded and np.allclose(weights, weights.round(), rtol=1e-9, atol=0):
            return self.kind(self.link_name, values * weights.round(), weights.round(), ones)
        if self.kind.bounded:
            return self.kind(self.link_name, values, ones, weights)
        return self.kind(self.link_name, values.round(), ones, weights)

    def require_range(self, design: Design, rows: Rows) -> None:
        """Refuse a response that the family cannot give."""
        values, name = rows.values[design.response], design.response_name
        fractional = np.abs(values - values.round()) > 1e-9 * np.maximum(np.abs(values), 1)

        def refuse(flags: Flags, what: str, remedy: str) -> None:
            if flags.any():
                raise ValueError(
                    f"The response {name!r} is {what} in {flags.any(axis=0).sum():,} of the rows "
                    f"({_some(values[flags])}), which the {self.name} family cannot give. {remedy}"
                )

        if len(values) == 2:
            remedy = "cbind takes the numbers of successes and of failures, not of trials."
        elif self.kind.bounded:
            remedy = "Give 0 and 1, two labels, cbind(successes, failures), or proportions with "
            remedy += "their numbers of trials as weights."
        else:
            remedy = "Give counts. For rates, add offset(log(exposure)) to the formula."
        refuse(values < 0, "negative", remedy)
        if len(values) == 2 or not self.kind.bounded:
            refuse(values > MAX_COUNT, f"above {MAX_COUNT:.0e}", "Model its logarithm with lmer.")
            refuse(fractional, "not a whole number", remedy)
            return
        refuse(values > 1, "above 1", remedy)
        if rows.weights is None:
            refuse(fractional, "between 0 and 1", remedy)
        elif (np.abs((values * rows.weights + 0.5) % 1 - 0.5) > 0.1)[fractional].any():
            warn(
                f"The proportions in {name!r} times the weights are not whole numbers of "
                "successes. The weights should be the numbers of trials."
            )


def refusal_of_nodes(design: Design, nodes: int) -> str | None:
    """Why a design cannot be integrated with so many nodes, if it cannot."""
    if nodes > 1 and len(design.groups) != 1:
        names = examples(group.name for group in design.groups)
        return f"nagq={nodes} needs one grouping factor, and the model has {names}. Use nagq=1."
    if nodes > 1 and nodes ** (width := len(design.groups[0].columns)) > MAX_GRID:
        return (
            f"nagq={nodes} with {width} random effects makes a grid of {nodes**width:,} nodes, "
            f"and the limit is {MAX_GRID:,}. Use nagq={int(MAX_GRID ** (1 / width))} or less."
        )
    return None


def _plain(given: Any) -> str:
    name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
    return "".join(filter(str.isalpha, name.lower()))


def _some(values: Floats) -> str:
    return examples(np.unique(values[:1000]).tolist(), 3)
