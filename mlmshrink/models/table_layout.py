"""Models side by side, as text, Markdown, HTML and LaTeX."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import pandas as pd

from mlmshrink.models import markup

_RULE = "1px solid"
# LaTeX wraps the labels if one has more characters than this.
_LONG_LABEL = 32


@dataclass(frozen=True, repr=False)
class ModelTable:
    """A table for a paper. It prints as text and shows as HTML in a notebook."""

    _numbers: pd.DataFrame
    _models: Sequence[str]
    # A label's column and then three for each model, in the header and in the rows of each part.
    _header: Sequence[str]
    _parts: dict[str, list[list[str]]]
    _notes: Sequence[str]

    def to_frame(self) -> pd.DataFrame:
        """The unrounded numbers by part and label, with ``estimate, lower, upper, p`` by model."""
        return self._numbers.copy()

    def as_text(self) -> str:
        """Plain text, with aligned columns."""
        every = [self._header, *chain(*self._parts.values())]
        widths = [max(map(len, column)) for column in zip(*every, strict=True)]
        widths[0] = max(widths[0] + 1, *map(len, self._parts))
        names = " " * widths[0]
        for first, name in zip(range(1, len(widths), 3), self._models, strict=True):
            widths[first] = max(widths[first], len(name) - sum(widths[first + 1 : first + 3]) - 4)
            names += "    " + name.center(sum(widths[first : first + 3]) + 4)

        def line(cells: Sequence[str]) -> str:
            text = f" {cells[0]}".ljust(widths[0])
            for column, (cell, width) in enumerate(zip(cells[1:], widths[1:], strict=True)):
                text += cell.rjust(width + (2 if column % 3 else 4))
            return text

        lines = [rule := "-" * len(names), names, line(self._header), rule]
        for title, rows in self._parts.items():
            lines += [title, *map(line, rows)]
        return "\n".join(text.rstrip() for text in (*lines, rule, *self._notes))

    def as_markdown(self) -> str:
        """A pipe table. Markdown has no spans, so a model's name heads its first column."""
        names = ["", *chain(*((name, "", "") for name in self._models))]
        rows = [list(map(markup.markdown, names)), [":--", *["--:"] * (len(names) - 1)]]
        rows.append([f"*{markup.markdown(cell)}*" if cell else "" for cell in self._header])
        for title, part in self._parts.items():
            rows.append([f"**{title}**", *[""] * (len(names) - 1)])
            rows += [list(map(markup.markdown, cells)) for cells in part]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        return "\n\n".join([table, *map(markup.markdown, self._notes)]) + "\n"

    def as_html(self) -> str:
        """An HTML fragment. It is ASCII with inline styles, for word processors to open."""

        def cell(tag: str, text: str, side: str, style: str = "", span: int = 1) -> str:
            style = f"text-align: {side}; padding: 2px 8px; white-space: nowrap; {style}".strip()
            spanning = f' colspan="{span}"' * (span > 1)
            return f'<{tag}{spanning} style="{style}">{html.escape(text)}</{tag}>'

        def row(tag: str, cells: Sequence[str], style: str = "") -> list[str]:
            numbers = (cell(tag, text.replace("-", "−"), "right", style) for text in cells[1:])
            return [cell(tag, cells[0], "left", f"{style} padding-left: 16px;"), *numbers]

        above, below = f"border-top: {_RULE};", f"border-bottom: {_RULE};"
        names = [cell("th", name, "center", above, 3) for name in self._models]
        head = [[cell("th", "", "left", above), *names]]
        head.append(row("th", self._header, f"{below} font-weight: normal; font-style: italic;"))
        body = []
        for title, rows in self._parts.items():
            body.append([cell("td", title, "left", "font-weight: bold;", len(self._header))])
            body += [row("td", cells) for cells in rows]
        body[-1] = row("td", rows[-1], below)
        groups = (
            "<{0}>\n{1}\n</{0}>".format(tag, "\n".join(f"<tr>{''.join(r)}</tr>" for r in lines))
            for tag, lines in (("thead", head), ("tbody", body))
        )
        notes = [f"<p><small>{html.escape(note)}</small></p>" for note in self._notes]
        opening = f'<div {markup.NO_MATHJAX}>\n<table style="border-collapse: collapse">'
        text = "\n".join([opening, *groups, "</table>", *notes, "</div>"])
        return text.encode("ascii", "xmlcharrefreplace").decode()

    def as_latex(self) -> str:
        """A ``tabular`` and its notes, which need no package.

        With several models, each interval is under its estimate, so that they fit on a page.
        """
        stacked = len(self._models) > 1
        wraps = max(len(row[0]) for row in chain(*self._parts.values())) > _LONG_LABEL
        each, indent = 3 - stacked, r"\raggedright\leftskip1em " if wraps else r"\quad "

        def row(cells: Sequence[str]) -> str:
            lines = [list(map(markup.latex_number, cells[1:]))]
            if stacked:
                lines.append([text for interval in lines[0][1::3] for text in (interval, "")])
                del lines[0][1::3]
            labels = indent + markup.latex(cells[0]), ""
            shown = zip(labels, [lines[0], *filter(any, lines[1:])], strict=False)
            return "\n".join(" & ".join([label, *line]) + r" \\" for label, line in shown)

        sides = ("p{14em}" if wraps else "l") + ("cr" if stacked else "rrr") * len(self._models)
        names = "".join(
            rf" & \multicolumn{{{each}}}{{c}}{{{markup.latex(n)}}}" for n in self._models
        )
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", names + r" \\", row(self._header)]
        for title, rows in self._parts.items():
            lines += [
                r"\hline",
                rf"\multicolumn{{2}}{{l}}{{\textbf{{{title}}}}} \\",
                *map(row, rows),
            ]
        notes = [
            rf"\smallskip\noindent{{\footnotesize {markup.latex(n)}\par}}" for n in self._notes
        ]
        table = "\n".join([*lines, r"\hline", r"\end{tabular}"])
        return "\n\n".join([rf"\noindent{{\small{table}}}", *notes]) + "\n"

    __repr__ = as_text
    _repr_html_ = as_html
