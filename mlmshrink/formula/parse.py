"""The structure of a formula: its response, fixed terms, offsets and random terms."""

import ast
import re
import tokenize as python_tokenize
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import patsy

from mlmshrink.formula.intercept import split_intercept
from mlmshrink.formula.tokens import ALIAS, Token, formula_error, tokenize
from mlmshrink.notices import warn

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# patsy lets some errors of Python's tokenizer through, and asserts that there are no others.
_PARSER_ERRORS = (
    patsy.PatsyError,
    python_tokenize.TokenError,
    SyntaxError,
    ValueError,
    AssertionError,
    IndexError,
)
_PLACEHOLDER = re.compile(r"_random(\d+)_")


@dataclass(frozen=True)
class Expression:
    """One factor of a term, such as ``log(x)``.

    Attributes
    ----------
    code
        Python, with aliases for the columns.
    name
        The user's spelling.
    columns
        The column that each alias stands for.
    span
        Where it stands in the formula.
    """

    code: str
    name: str = field(compare=False)
    columns: dict[str, str] = field(compare=False)
    span: tuple[int, int] = field(compare=False)

    @cached_property
    def column(self) -> str | None:
        """The column, if the expression is nothing more."""
        return self.columns.get(self.code)

    @property
    def is_membership(self) -> bool:
        """Whether, to the right of a bar, it gives a row several levels."""
        return self.code.startswith("mm(")

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """The nodes of the code's syntax tree, the root first. They must not be changed."""
        return list(ast.walk(ast.parse(self.code, mode="eval")))


Term = tuple[Expression, ...]


@dataclass(frozen=True)
class RandomTerm:
    """``(terms | group)``, for one grouping factor."""

    terms: list[Term]
    group: Term
    correlated: bool


@dataclass(frozen=True)
class Formula:
    """A parsed formula, which fits share and never change. The intercept is the empty term.

    ``idle_powers`` names the x of each ``x^2`` that is outside a call, and so is no power.
    ``secondary`` has the formulas of the extra zeros and of the dispersion, whose responses are
    only their roles. The properties cover those too.
    """

    text: str
    response: Expression
    fixed: list[Term]
    offsets: list[Expression]
    random: list[RandomTerm]
    idle_powers: list[str]
    secondary: dict[str, "Formula"] = field(default_factory=dict)

    @cached_property
    def each(self) -> list["Formula"]:
        """The formula itself, and the secondary ones."""
        return [self, *self.secondary.values()]

    @cached_property
    def predictors(self) -> list[Expression]:
        """The distinct expressions that make columns of X or Z."""
        terms = [t for f in self.each for listed in f.term_lists for t in listed]
        return list(dict.fromkeys(expression for term in terms for expression in term))

    @cached_property
    def term_lists(self) -> list[list[Term]]:
        """Its own fixed terms, and the effects of each of its own random terms."""
        return [self.fixed, *(random.terms for random in self.random)]

    @cached_property
    def all_offsets(self) -> list[Expression]:
        """The offsets."""
        return [offset for formula in self.each for offset in formula.offsets]

    @cached_property
    def groupings(self) -> list[Expression]:
        """The distinct expressions to the right of a bar."""
        found = (part for parts in self.factors.values() for part in parts)
        return list(dict.fromkeys(part for part in found if not part.is_membership))

    @cached_property
    def memberships(self) -> dict[str, Expression]:
        """By the name of its factor, each ``mm(...)``. The other properties leave them out."""
        return {name: parts[0] for name, parts in self.factors.items() if parts[0].is_membership}

    @cached_property
    def factors(self) -> dict[str, Term]:
        """The parts of each grouping factor by its name, as and where it was first written."""
        first: dict[frozenset[Expression], Term] = {}
        for random in self.random:
            first.setdefault(frozenset(random.group), random.group)
        named = {":".join(part.name for part in parts): parts for parts in first.values()}
        for role, formula in self.secondary.items():
            named |= {f"{role}~{name}": parts for name, parts in formula.factors.items()}
        return named

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns that the formula uses."""
        return list(dict.fromkeys(name for e in self.expressions for name in e.columns.values()))

    @cached_property
    def expressions(self) -> list[Expression]:
        """Every distinct expression."""
        return list(
            dict.fromkeys([self.response, *self.predictors, *self.all_offsets, *self.groupings])
        )


def parse(
    text: str, columns: Collection[object], secondary: Mapping[str, str] | None = None
) -> Formula:
    """Parse a formula for a table with these columns, with the secondary formulas by role."""
    if not isinstance(text, str):
        raise TypeError(
            f"The formula must be a string such as 'y ~ x + (1 | g)', not {text!r:.60}."
        )
    texts = {role: f"{role} {given}" for role, given in (secondary or {}).items()}
    for role, given in (secondary or {}).items():
        if not isinstance(given, str) or not given.lstrip().startswith("~"):
            raise ValueError(
                f"{role}= must be a formula without a response, such as '~ 1' or "
                f"'~ x + (1 | g)', not {given!r:.60}."
            )
    whole = " ".join([text, *texts.values()])
    used = frozenset([c for c in columns if isinstance(c, str) and c in whole])
    first = tuple(sorted(used)) if texts else ()
    formula = _parse(text, used, first)
    if texts:
        formula = replace(formula, secondary={r: _parse(t, used, first) for r, t in texts.items()})
    for name in (name for each in formula.each for name in each.idle_powers):
        warn(f"In a formula, {name}^2 is {name} crossed with itself, which is just {name}. "
             f"For a power, write I({name}^2).")  # fmt: skip
    return formula


# Parsing takes longer than a small fit, and simulations fit one formula many times.
@lru_cache(maxsize=256)
def _parse(text: str, columns: frozenset[str], first: tuple[str, ...]) -> Formula:
    outer, bars, idle_powers = _split_off_bars(text, tokenize(text, columns, first))
    response, right = _response(text, outer)

    fixed, offsets, added = [], [], set()
    for term in right:
        special = [e for e in term if _PLACEHOLDER.search(e.code) or e.code.startswith("offset(")]
        if not special:
            fixed.append(term)
        elif len(term) == 1 and special[0].code.startswith("offset("):
            offsets.append(special[0])
        elif len(term) == 1 and (placeholder := _PLACEHOLDER.fullmatch(special[0].code)):
            added.add(int(placeholder[1]))
        else:
            raise formula_error("This can only be added, with '+'.", text, *special[0].span)

    random: list[RandomTerm] = []
    for number, bar in enumerate(bars):
        if number not in added:
            raise formula_error(
                "This can only be added, with '+'.", text, bar[0].start, bar[-1].end
            )
        random += _random_terms(text, bar)
    return Formula(text, response, fixed, offsets, random, idle_powers)


def _response(text: str, tokens: list[Token]) -> tuple[Expression, list[Term]]:
    """The left side, which as in R is arithmetic and not a list of terms, and the right side."""
    tilde = next((i for i, token in enumerate(tokens) if token.code == "~"), 0)
    left = _stripped(tokens[:tilde])
    if not left or any(token.kind == "random" for token in left):
        raise formula_error("The formula needs a response: 'y ~ x + (1 | g)'.", text, 0, 1)
    right = _describe(text, tokens[tilde:])
    if len(left) == 1:
        return _expression(text, left[0].code, left), right
    start, end = left[0].start, left[-1].end
    wrapped = [Token("symbol", "I(", start, start), *left, Token("symbol", ")", end, end)]
    inner = _describe(text, wrapped)[-1][0]
    # Some text is an argument of a call and yet no expression, such as "y = 2".
    _require_expression(text, inner.code[2:-1], left)
    return replace(inner, code=inner.code[2:-1], name=inner.name[2:-1]), right


def _stripped(tokens: list[Token]) -> list[Token]:
    solid = [i for i, token in enumerate(tokens) if token.kind != "space"]
    return tokens[solid[0] : solid[-1] + 1] if solid else []


def _split_off_bars(
    text: str, tokens: list[Token]
) -> tuple[list[Token], list[list[Token]], list[str]]:
    """The tokens with a placeholder for each ``( … | … )``, those terms, and the idle powers.

    Inside a call, a bar stays Python's operator.
    """
    idle_powers = []
    outer: list[Token] = []
    bars: list[list[Token]] = []
    # For each open bracket: its place in `outer`, and whether what it encloses is Python.
    opened: list[tuple[int, bool]] = []
    previous = Token("symbol", "+", 0, 0)
    for token in tokens:
        in_python = bool(opened) and opened[-1][1]
        outer.append(token)
        if token.code in _CLOSERS:
            applies = previous.kind != "symbol" or previous.code in _CLOSERS.values()
            opened.append((len(outer) - 1, in_python or applies or token.code != "("))
        elif token.code in _CLOSERS.values():
            if not opened or _CLOSERS[outer[opened[-1][0]].code] != token.code:
                raise formula_error("This bracket closes nothing.", text, token.start, token.end)
            first = opened.pop()[0]
            if any(inner.kind == "bar" for inner in outer[first:]):
                bars.append(outer[first:])
                code = f"_random{len(bars) - 1}_"
                outer[first:] = [Token("random", code, outer[first].start, token.end)]
        elif token.code in ("|", "||") and not in_python:
            if not opened:
                message = "A random term needs parentheses around it: '(1 | g)'."
                raise formula_error(message, text, token.start, token.end)
            outer[-1] = token._replace(kind="bar")
        elif (
            token.code == "**" and previous.column and not in_python and "~" in text[: token.start]
        ):
            idle_powers.append(text[previous.start : previous.end])
        if token.kind != "space":
            previous = token
    if opened:
        bracket = outer[opened[-1][0]]
        raise formula_error("This bracket is never closed.", text, bracket.start, bracket.end)
    return outer, bars, idle_powers


def _random_terms(text: str, tokens: list[Token]) -> Iterator[RandomTerm]:
    whole, inner = (tokens[0].start, tokens[-1].end), tokens[1:-1]
    marks = [
        i for i, token in enumerate(inner) if token.kind in ("bar", "random") or token.code == "~"
    ]
    sides = inner[: marks[0]], inner[marks[0] + 1 :]
    if len(marks) > 1 or not all(map(_stripped, sides)):
        raise formula_error("A random term has the form '(effects | group)'.", text, *whole)
    terms = _describe(text, sides[0])
    groups = [group for group in _describe(text, sides[1]) if group]
    if not terms:
        raise formula_error(
            "This term has no effects. Write '(1 | g)' or '(0 + x | g)'.", text, *whole
        )
    if not groups:
        raise formula_error("This term has no grouping column right of its bar.", text, *whole)
    if any(part.code.startswith("offset(") for term in terms + groups for part in term):
        raise formula_error("An offset belongs with the fixed terms.", text, *whole)
    if any(len(group) > 1 and any(part.is_membership for part in group) for group in groups):
        message = "mm() cannot be combined with ':' or '/'. Give it columns of the combined labels."
        raise formula_error(message, text, *whole)
    return (RandomTerm(terms, group, inner[marks[0]].code == "|") for group in groups)


def _describe(text: str, tokens: list[Token]) -> list[Term]:
    """Have patsy expand the operators, and tie each factor back to the user's text."""
    intercept, tokens = split_intercept(_stripped(tokens))
    starts = list(accumulate((len(token.code) for token in tokens[:-1]), initial=0))

    def covered(origin: patsy.Origin | None) -> list[Token]:
        if origin is None:
            return tokens
        first = bisect_right(starts, origin.start) - 1
        return tokens[first : max(bisect_left(starts, origin.end), first + 1)]

    try:
        description = patsy.ModelDesc.from_formula("".join(token.code for token in tokens))
    except _PARSER_ERRORS as error:
        culprit = covered(getattr(error, "origin", None))
        names = {token.code: text[token.start : token.end] for token in tokens if token.column}
        cause = getattr(error, "message", "unexpected symbol")
        message = (
            f"The formula has a syntax error: {ALIAS.sub(lambda m: names.get(m[0], m[0]), cause)}."
        )
        raise formula_error(message, text, culprit[0].start, culprit[-1].end) from None
    terms = [
        tuple(_expression(text, factor.code, covered(factor.origin)) for factor in term.factors)
        for term in description.rhs_termlist
        if term.factors
    ]
    return [(), *terms] if intercept else terms


def _expression(text: str, code: str, tokens: list[Token]) -> Expression:
    span = tokens[0].start, tokens[-1].end
    if len(tokens) == 1 and tokens[0].column is not None and code.isidentifier():
        written = text[slice(*span)]
        name = patsy.EvalFactor(written).code if written.startswith("Q(") else tokens[0].column
        return Expression(code, name, {code: tokens[0].column}, span)

    _require_expression(text, code, tokens)
    columns, spellings = {}, {}
    for token in tokens:
        if token.column is not None:
            alias, written = token.code.partition(".")[0], text[token.start : token.end]
            columns[alias] = token.column
            spellings[alias] = written if token.kind == "quoted" else token.column
    has_caret = any(text[token.start : token.end] == "^" for token in tokens)
    name = code.replace(" ** ", "^") if has_caret else code
    return Expression(code, ALIAS.sub(lambda m: spellings.get(m[0], m[0]), name), columns, span)


def _require_expression(text: str, code: str, tokens: list[Token]) -> None:
    try:
        ast.parse(code, mode="eval")
    except (SyntaxError, ValueError):
        message = "The formula has a syntax error here."
        if code == ".":
            message = "'.' for all other columns is not supported. Name them."
        elif any(a.kind != "symbol" != b.kind for a, b in pairwise(tokens)):
            message += " Join terms with '+', and put a name that has spaces in `backticks`."
        raise formula_error(message, text, tokens[0].start, tokens[-1].end) from None
