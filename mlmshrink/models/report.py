"""Paragraphs and tables of text, shown as plain text, HTML or LaTeX."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mlmshrink.models.markup import NO_MATHJAX, latex, latex_number


def figures(values: ArrayLike, digits: int = 4) -> list[str]:
    """A column of numbers with common decimals, enough to give each its significant digits."""
    numbers = np.asarray(values, dtype=float)
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if sizes.size and (sizes.min() < 1e-5 or sizes.max() > min(1e10, 1e7 * sizes.min())):
        return [f"{number:.{digits - 1}e}" for number in numbers]
    decimals = max(digits - 1 - int(np.floor(np.log10(sizes.min()))), 0) if sizes.size else 0
    return [f"{number:.{decimals}f}" for number in numbers]


@dataclass(frozen=True)
class Section:
    """A title, a table whose first ``labels`` columns are text, and lines below it."""

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    labels: int = 1
    lines: Sequence[str] = ()

    def as_text(self) -> str:
        """With aligned columns."""
        table = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        body = [
            "  ".join(
                cell.ljust(width) if i < self.labels else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in table
        ]
        title = [f"{self.title}:"] if self.title else []
        return "\n".join([*title, *(f" {line}" for line in body), *self.lines])

    def as_html(self) -> str:
        """A table and a paragraph."""

        def row(cells: Sequence[str], tag: str) -> str:
            sides = ("left" if i < self.labels else "right" for i in range(len(cells)))
            return "<tr>{}</tr>".format("".join(
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            ))  # fmt: skip

        parts = [f"<p><b>{html.escape(self.title)}</b></p>"] if self.title else []
        if self.rows:
            body = "\n".join(row(cells, "td") for cells in self.rows)
            head = row(self.header, "th")
            parts.append(f"<table>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table>")
        if self.lines:
            parts.append("<p>{}</p>".format("<br>\n".join(map(html.escape, self.lines))))
        return "\n".join(parts)

    def as_latex(self) -> str:
        """A ``tabular`` and lines, which need no package."""

        def row(cells: Sequence[str]) -> str:
            texts = [*map(latex, cells[: self.labels]), *map(latex_number, cells[self.labels :])]
            return " & ".join(texts) + r" \\"

        parts = [rf"\textbf{{{latex(self.title)}}}"] if self.title else []
        if self.rows:
            sides = "l" * self.labels + "r" * (len(self.header) - self.labels)
            parts.append("\n".join([
                rf"\begin{{tabular}}{{{sides}}}", r"\hline", row(self.header), r"\hline",
                *map(row, self.rows), r"\hline", r"\end{tabular}",
            ]))  # fmt: skip
        parts += map(latex, self.lines)
        return "\\noindent " + " \\\\*[3pt]\n".join(parts)


class Tables(dict[str | int, pd.DataFrame]):
    """A summary's tables by title, which also answers to the positions of statsmodels' list."""

    numbered: Sequence[pd.DataFrame] = ()

    def __missing__(self, key: str | int) -> pd.DataFrame:
        if isinstance(key, str):
            raise KeyError(f"There is no table {key!r}. The titles are {list(self)}.")
        return self.numbered[key]


@dataclass(frozen=True, repr=False)
class Summary:
    """A fit's summary. It prints as text and shows as HTML in a notebook."""

    sections: Sequence[Section]
    _numbered: Callable[[], Sequence[pd.DataFrame]] = field(default=tuple, compare=False)

    @property
    def tables(self) -> Tables:
        """The tables as they are shown, by title.

        As in statsmodels' MixedLM, ``tables[0]`` describes the model, and ``tables[1]`` has the
        coefficients with their tests and intervals. Those are numbers, and are not rounded.
        """
        shown = {s.title: pd.DataFrame(s.rows, columns=s.header) for s in self.sections if s.rows}
        tables = Tables(shown.items())
        tables.numbered = self._numbered()
        return tables

    def as_text(self) -> str:
        """Plain text."""
        return "\n\n".join(section.as_text() for section in self.sections)

    def as_html(self) -> str:
        """An HTML fragment, in which the user's names stay text."""
        body = "\n".join(section.as_html() for section in self.sections)
        return f"<div {NO_MATHJAX}>\n{body}\n</div>"

    def as_latex(self) -> str:
        """A LaTeX fragment, in which the user's names stay text."""
        return "\n\n\\medskip\n".join(section.as_latex() for section in self.sections) + "\n"

    __repr__ = as_text
    _repr_html_ = as_html
