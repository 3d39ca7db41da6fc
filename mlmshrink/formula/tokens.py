"""Rewriting an lme4 formula, token by token, into text that patsy and Python can read."""

import ast
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import patsy

from mlmshrink.formula import r_names

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_TOKEN = re.compile(
    rf"""(?P<quoted>`[^`]*`|Q\(\s*{_STRING}\s*\))
    |(?P<literal>{_STRING}|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)
    |(?P<name>\.?[^\W\d][\w.]*)
    |(?P<space>\s+)
    |(?P<symbol>%in%|\|\||\*\*|.)""",
    re.VERBOSE | re.DOTALL,
)
_CALL, _KEYWORD_ARGUMENT = re.compile(r"\s*\("), re.compile(r"\s*=(?!=)")
_ARGUMENT_VALUE, _LATER_ARGUMENT = re.compile(r"\w\s*=\s*$"), re.compile(r",\s*$")
ALIAS = re.compile(r"_column\d+_")


class Token(NamedTuple):
    """A piece of the formula, what stands for it, and the column that it names, if any."""

    kind: str
    code: str
    start: int
    end: int
    column: str | None = None


def formula_error(message: str, formula: str, start: int, end: int) -> ValueError:
    """An error with the culprit underlined."""
    one_line = re.sub(r"\s", " ", formula)
    return ValueError(
        f"{message}\n{patsy.Origin(one_line, start, max(end, start + 1)).caretize(4)}"
    )


def tokenize(formula: str, columns: Collection[object], first: Sequence[str] = ()) -> list[Token]:
    """Split a formula, with an identifier in place of each column and ``**`` in place of ``^``.

    Aliases let a column have any name, even that of a keyword or of a function in use. The
    ``first`` columns get theirs in that order, so that several formulas can share them.
    """
    tokens: list[Token] = []
    aliases = {column: f"_column{number}_" for number, column in enumerate(first)}
    # What stands before each open parenthesis.
    calls = [""]
    for match in _TOKEN.finditer(formula):
        kind, text, (start, end) = str(match.lastgroup), match[0], match.span()
        column, attributes = None, ""
        if kind == "quoted":
            column = text[1:-1] if text[0] == "`" else _string(text[2:-1], formula, start, end)
        elif kind == "name" and not _KEYWORD_ARGUMENT.match(formula, end):
            column = _leading_column(text, columns, called=bool(_CALL.match(formula, end)))
            attributes = text[len(column or text) :]
            is_flag = calls[-1] == "scale" and _LATER_ARGUMENT.search(formula, 0, start)
            if column is None and (is_flag or _ARGUMENT_VALUE.search(formula, 0, start)):
                text = {"T": "True", "F": "False"}.get(text, text)
        elif text in ("`", "'", '"'):
            raise formula_error("This quote is never closed.", formula, start, end)
        elif text == "(":
            calls.append(tokens[-1].code if tokens else "")
        elif text == ")":
            calls = calls[:-1] or [""]

        spelt = text.strip("'\"") if calls[-1] == "C" else text
        if column is None and spelt in r_names.SYNTAX:
            raise formula_error(r_names.message(spelt, r_names.SYNTAX), formula, start, end)
        if column is not None:
            text = aliases.setdefault(column, f"_column{len(aliases)}_") + attributes
        elif kind == "space":
            text = " "
        tokens.append(
            Token(kind, {"^": "**", "as.factor": "factor"}.get(text, text), start, end, column)
        )
    return tokens


def _string(literal: str, formula: str, start: int, end: int) -> str:
    try:
        return str(ast.literal_eval(literal.strip()))
    except (SyntaxError, ValueError):
        raise formula_error("This is not a valid string.", formula, start, end) from None


def _leading_column(name: str, columns: Collection[object], *, called: bool) -> str | None:
    """The longest column that a dotted name starts with. What is called is never a column."""
    parts = name.split(".")
    prefixes = (".".join(parts[:count]) for count in range(len(parts) - called, 0, -1))
    return next((prefix for prefix in prefixes if prefix in columns), None)
