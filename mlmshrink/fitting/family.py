"""A model's family, as the user chose it and as its formulas complete it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from mlmshrink.engine.families import FAMILIES
from mlmshrink.engine.families.distribution import Distribution
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.engine.families.outcome import Outcome
from mlmshrink.engine.families.response import Response
from mlmshrink.formula.design import Design, Rows
from mlmshrink.limits import MAX_GRID, MAX_NODES
from mlmshrink.notices import examples, level_text

IDENTITY = LINKS["identity"]

# R's names, and ours for the same family.
_FROM_R = {
    "nbinom2": "negative_binomial",
    "nbinom1": "negative_binomial1",
    "truncated_nbinom2": "truncated_negative_binomial",
    "Gamma": "gamma",
    "beta_family": "beta",
    "ordbeta": "ordered_beta",
    "t_family": "student_t",
    "student": "student_t",
    "cumulative": "ordinal",
    "normal": "gaussian",
}


@dataclass(frozen=True)
class Gaussian:
    """A linear model's family. It has what is asked of every family, and `Family` has it too.

    Attributes
    ----------
    latent
        Whether the residual variance is only that of a latent scale, and no parameter.
    labels, parameters
        What tells the family from others in a table, and the names of what it estimates beside σ.
    name, formulas
        Those that `Family` has for the same model.
    """

    latent, labels, parameters, name, formulas = False, (), (), "gaussian", ("mean",)
    link, form, mean_is_link, categories = IDENTITY, "numbers", True, 0

    nagq: int | None = 1

    def outcome(self, design: Design, rows: Rows) -> Outcome:
        """The response of these rows. Precision weights are no multipliers of its likelihood."""
        return Family.of(self.name, None, 1).outcome(design, replace(rows, weights=None))

    def with_cuts(self, design: Design, names: list[str]) -> list[str]:
        """The names of the mean's coefficients as they are reported, and of any cut points."""
        return names


@dataclass(frozen=True)
class Family:
    """What the user of glmer chose. ``nagq`` is None for whatever the likelihood needs.

    Attributes
    ----------
    formulas, n_random, categories
        As in the engine's `Response` and `Distribution`.
    """

    latent = True

    name: str
    link_name: str
    nagq: int | None
    formulas: tuple[str, ...] = ("mean",)
    n_random: int = 1
    categories: int = 0

    @classmethod
    def of(cls, family: Any, link: Any, nagq: Any) -> "Family":
        """From names, or from statsmodels' families and links or their classes."""
        if isinstance(family, str) and family in _FROM_R:
            raise ValueError(f"R's family {family!r} is family={_FROM_R[family]!r} here.")
        names = {_plain(name): name for name in FAMILIES}
        if (name := names.get(_plain(family))) is None:
            raise ValueError(f"family must be one of {list(FAMILIES)}, not {family!r:.60}.")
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

    def for_design(self, design: Design) -> "Family":
        """With the formulas that a design has, and its response's categories."""
        random = {group.role for group in design.groups} | {"mean"}
        formulas = sorted(["mean", *design.secondary], key=lambda role: role not in random)
        levels = design.variables[design.response].levels
        categories = len(levels) if levels is not None and self.kind.form == "categories" else 0
        return replace(self, formulas=tuple(formulas), n_random=len(random), categories=categories)

    @property
    def kind(self) -> type[Distribution]:
        """The engine's class."""
        return FAMILIES[self.name]

    @cached_property
    def model(self) -> Response:
        """The distribution of a row."""
        return Response(self.kind(self.link_name, self.categories), self.formulas, self.n_random)

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.link_name]

    @property
    def form(self) -> str:
        """What the response is, as in `Distribution`."""
        return self.kind.form

    @property
    def mean_is_link(self) -> bool:
        """Whether the response's mean is the inverse link of one predictor, and nothing more."""
        return "zero" not in self.formulas and self.model.distribution.mean_is_link

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the family and the link."""
        return self.name, self.link_name

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the shapes that are not among the coefficients."""
        return tuple(shape.name for shape in self.model.shapes if not shape.listed)

    def with_cuts(self, design: Design, names: list[str]) -> list[str]:
        """The names of the mean's coefficients as they are reported, and of any cut points."""
        levels = design.variables[design.response].levels
        if levels is None or not self.categories:
            return [*names, *(shape.name for shape in self.model.shapes if shape.listed)]
        return [*names[1:], *(f"cut({a}|{b})" for a, b in pairwise(map(level_text, levels)))]

    def outcome(self, design: Design, rows: Rows) -> Outcome:
        """The response of these rows. Whole weights of one binomial column are its trials."""
        values, weights, form = rows.values[design.response], rows.precisions, self.kind.form
        y, trials = values[0], np.ones_like(weights)
        if len(values) == 2:
            y, trials = y.round(), values.round().sum(axis=0)
        elif form == "successes" and np.allclose(weights, weights.round(), rtol=1e-9, atol=0):
            y, trials, weights = y * weights.round(), weights.round(), trials
        elif form == "counts":
            y = y.round()
        return Outcome(self.model, np.array([[y, trials, weights]]))


def refusal_of_nodes(design: Design, nodes: int) -> str | None:
    """Why a design cannot be integrated with so many nodes, if it cannot."""
    if nodes > 1 and (linked := [group.name for group in design.groups if group.linked]):
        return (
            f"nagq={nodes} needs independent groups, and the levels of {linked[0]!r} are related "
            "or share rows. Leave nagq out for the accurate likelihood, or use nagq=1."
        )
    if nodes > 1 and len(design.groups) != 1:
        names = examples(group.name for group in design.groups)
        return (
            f"nagq={nodes} needs one grouping factor, and the model has {names}. Leave nagq out "
            "for the accurate likelihood, or use nagq=1."
        )
    if nodes > 1 and nodes ** (width := len(design.groups[0].columns)) > MAX_GRID:
        return (
            f"nagq={nodes} with {width} random effects makes a grid of {nodes**width:,} nodes, "
            f"and the limit is {MAX_GRID:,}. Use nagq={int(MAX_GRID ** (1 / width))} or less."
        )
    return None


def _plain(given: Any) -> str:
    name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
    return "".join(filter(str.isalnum, name.lower()))
