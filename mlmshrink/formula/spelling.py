"""Coefficients' names as a reader would have them, and as a user may have typed them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mlmshrink.formula.design import Design, Variable
from mlmshrink.formula.evaluate import MAKES_CATEGORIES

_CODED_LEVEL = re.compile(r"\[[TSHD]\.(.*)\]", re.DOTALL)
# What the coefficients of a secondary formula begin with.
_ROLE = "(?:zero|dispersion)~"
_PLAINER = {
    r"I\(([\w.]+) ?(?:\*\*|\^) ?(\d+)\)": r"\1^\2",
    r"(?:I|C|factor)\(([^(),]+[<>=][^(),]+)\)": r"\1",
    r"group_center\(([^(),]+), ?([^(),]+)\)": r"\1 within \2",
    r"group_mean\(([^(),]+), ?([^(),]+)\)": r"\2 mean of \1",
}


def squeezed(text: str) -> str:
    """A name without what may differ between two spellings of it."""
    return "".join(text.split()).replace("`", "").replace('"', "'").replace("^", "**")


def parts(design: Design, name: str) -> list[tuple[str, Variable | None]]:
    """The factors of a coefficient's name, such as ``f[T.b]`` and ``x``, with their variables."""
    variables = {variable.expression.name: variable for variable in design.variables.values()}
    known = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    # A colon may also stand inside a column's name or a level.
    part = rf"(({known})(?:\[.*?\]|\.[A-Z]\w+|\^\d+)?|[^:]+)(?::|\Z)"
    role = "" if name in variables else re.findall(rf"\A(?:{_ROLE})?", name)[0]
    found = [(role, "")] * bool(role) + re.findall(part, name[len(role) :], re.DOTALL)
    return [(text, variables.get(variable)) for text, variable in found]


def identity(design: Design, name: str) -> tuple[str, ...]:
    """What is the same for ``a:b`` of one formula and ``b:a`` of another."""
    return tuple(
        sorted(
            squeezed(v.expression.name) + text[len(v.expression.name) :] if v else text
            for text, v in parts(design, name)
        )
    )


def label(design: Design, name: str) -> str:
    """``task [naming] × x`` for ``C(task, Sum)[S.naming]:x``."""
    found = parts(design, name)
    if not found or ("|" in name and found[0][1] is None):
        return name
    prefix = found.pop(0)[0].replace("~", ": ") if re.fullmatch(_ROLE, found[0][0]) else ""
    return prefix + " × ".join(_part_label(text, variable) for text, variable in found)


def labels(design: Design, names: Iterable[str]) -> dict[str, str]:
    """The `label` of each name."""
    return distinct({name: label(design, name) for name in names})


def distinct(labelled: dict[str, str]) -> dict[str, str]:
    """Labels by name, with the names themselves in place of labels that two of them share."""
    counts = Counter(labelled.values())
    return {name: text if counts[text] == 1 else name for name, text in labelled.items()}


def variable_label(variable: Variable) -> str:
    """``task`` for ``C(task, Sum)``, ``x^2`` for ``I(x ** 2)``, and so on."""
    expression = variable.expression
    if (wrapped := MAKES_CATEGORIES.match(expression.code)) and wrapped[1]:
        return expression.columns.get(wrapped[1][:-1], expression.name)
    for pattern, template in _PLAINER.items():
        if found := re.fullmatch(pattern, expression.name):
            return found.expand(template)
    return expression.name


def _part_label(text: str, variable: Variable | None) -> str:
    if variable is None:
        return text
    expression = variable.expression
    name, suffix = variable_label(variable), text[len(expression.name) :]
    if (poly := re.match(r"poly\((\w+),", expression.code)) and poly[1] in expression.columns:
        return f"{expression.columns[poly[1]]} [degree {int(suffix[1:-1] or 0) + 1}]"
    levels = [] if variable.levels is None else list(map(str, variable.levels))
    if (coded := _CODED_LEVEL.fullmatch(suffix)) and suffix[1:-1] not in levels:
        return f"{name} [{coded[1]}]"
    if suffix[:1] in (".", "^"):
        return f"{name} [{suffix.lower().replace('^', 'degree ').lstrip('.')}]"
    return f"{name} {suffix}".strip()


def respelt(design: Design, names: Sequence[str], text: str) -> str:
    """Text with each coefficient under its own name, whatever its spaces and its factors' order.

    A factor may also be given by its label.
    """
    own = {name: parts(design, name) for name in names}
    spellings: dict[str, set[str]] = {}
    for part, variable in (pair for found in own.values() for pair in found):
        if re.fullmatch(_ROLE, part):
            continue
        spellings.setdefault(part, set()).add(part)
        if variable is not None and variable.levels is not None:
            spellings.setdefault(_part_label(part, variable), set()).add(part)
    meanings: dict[str, set[str]] = {}
    for spelling, meant in spellings.items():
        meanings.setdefault(squeezed(spelling), set()).update(meant)
    by_parts = {frozenset(part for part, _ in found): name for name, found in own.items()}
    one = "|".join(map(_pattern, sorted(spellings, key=len, reverse=True)))
    one = rf"(?:{one})(?![\w.\[])"

    def replaced(match: re.Match[str]) -> str:
        meant = [meanings.get(squeezed(part), set()) for part in re.findall(one, match[2])]
        meant += [{match[1]}] if match[1] else []
        if any(len(options) != 1 for options in meant):
            return match[0]
        return by_parts.get(frozenset().union(*meant), match[0])

    return re.sub(rf"(?<![\w.])({_ROLE})?({one}(?:\s*[:×]\s*{one})*)", replaced, text)


def _pattern(spelling: str) -> str:
    """Matches the spellings that are the same when `squeezed`, but for spaces within a word."""
    alike = {"**": r"(?:\*\*|\^)", "'": "['\"]"}
    words = re.findall(r"\w+|\*\*|[^\s`]", spelling.replace('"', "'").replace("^", "**"))
    return "`?" + r"[\s`]*".join(alike.get(word, re.escape(word)) for word in words) + "`?"
