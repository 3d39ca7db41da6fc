"""Running a function on the complete rows of every partition."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.delayed import delayed

from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.formula.frame import Frame, complete_rows
from mlmshrink.formula.parse import Formula
from mlmshrink.formula.scope import resolve
from mlmshrink.formula.table import Table

# How many results a task adds up. They are in one worker's memory together.
_BRANCHES = 4


@dataclass(frozen=True)
class Recipe:
    """What a worker needs to read a partition."""

    formula: Formula
    variables: dict[str, Any]
    weights: str | None

    def frame(self, partition: Any) -> Frame:
        """A partition's complete rows, of which there may be none."""
        return complete_rows(self.formula.columns, Table(partition), {}, self.weights)


@dataclass(frozen=True)
class Partitions:
    """A Dask DataFrame of just the columns that a formula uses."""

    table: Any
    recipe: Recipe

    @classmethod
    def of(cls, text: str, data: Any, weights: Any, caller: Mapping[str, Any]) -> "Partitions":
        """Check the names against the table's columns, which reads no rows."""
        empty = Table(data._meta)
        formula, _, variables = resolve(text, empty, caller)
        if weights is not None and not isinstance(weights, str):
            raise ValueError("With a Dask DataFrame, weights must be the name of a column.")
        recipe = Recipe(formula, variables, weights)
        recipe.frame(data._meta)
        return cls(
            data[list(dict.fromkeys([*formula.columns, *[weights] * bool(weights)]))], recipe
        )

    def each(self, function: Callable[..., Any], *shared: Any) -> list[Any]:
        """For each partition, the lazy ``function(frame, recipe, *shared)``."""
        # As one node of the graph, the arguments travel to a worker once. Scattering them instead
        # would lose them with that worker.
        arguments = delayed(Opaque((self.recipe, *shared)), pure=False, traverse=False)
        task = delayed(partial(_on_frame, function), pure=False)
        return [task(partition, arguments) for partition in self.table.to_delayed()]

    def first(self, function: Callable[..., Any], *shared: Any) -> Any:
        """``function(frame, recipe, *shared)`` of the first partition where that is not None."""
        found = (task.compute() for task in self.each(function, *shared))
        return next((result for result in found if result is not None), None)


class Opaque:
    """Values that Dask must not search for tasks, as it does tuples and dataclasses."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


@single_threaded_blas()
def _on_frame(function: Callable[..., Any], partition: Any, arguments: Opaque) -> Any:
    try:
        return function(arguments.values[0].frame(partition), *arguments.values)
    except ValueError as error:
        error.add_note(f"Any count above is that of one partition, of {len(partition):,} rows.")
        raise


def _combine(add: Callable[[list[Any]], Any], *results: Any) -> Any:
    return (
        add(present) if (present := [result for result in results if result is not None]) else None
    )


def folded(tasks: Sequence[Any], add: Callable[[list[Any]], Any]) -> Any:
    """Add up lazy results in their order, leaving out those that are None."""
    combine = delayed(partial(_combine, add), pure=False)
    while True:
        tasks = [combine(*tasks[i : i + _BRANCHES]) for i in range(0, len(tasks), _BRANCHES)]
        if len(tasks) == 1:
            return tasks[0].compute()
