"""Whether some terms have an intercept, by R's rule: the last 0 or 1 decides, wherever it stands.

patsy forgets a 0 inside a product or after a plus, and refuses a 1 inside a product.
"""

from mlmshrink.formula.tokens import Token

_SIGNS, _PRODUCTS = ("+", "-"), ("*", "/", ":", "**")
_BEFORE, _AFTER = ("~", "(", *_SIGNS, *_PRODUCTS), (")", *_SIGNS, *_PRODUCTS)
# To patsy, no terms and nothing about the intercept.
_NOTHING = "(0+0)"


def split_intercept(tokens: list[Token]) -> tuple[bool, list[Token]]:
    """Whether there is an intercept, and the tokens with its 0s and 1s made void."""
    places = [place for place, token in enumerate(tokens) if token.kind != "space"]
    codes = ["~", *(tokens[place].code for place in places), ")"]
    intercept, tokens = True, list(tokens)
    # For each open parenthesis, whether its current term is subtracted.
    subtracted, python_depth, operator, negation = [False], 0, "~", None
    for place, before, code, after in zip(places, codes, codes[1:], codes[2:], strict=False):
        opens, closes = code in ("(", "[", "{", "I("), code in (")", "]", "}")
        if python_depth or (opens and (code != "(" or before not in _BEFORE)):
            python_depth += opens - closes
        elif opens:
            subtracted.append(False)
            continue
        elif closes:
            subtracted = subtracted[:-1] or [False]
        elif code in _SIGNS:
            unary = before in _BEFORE
            subtracted[-1] = (unary and subtracted[-1]) != (code == "-")
            operator, negation = code, place if unary and code == "-" else None
            continue
        elif code in ("0", "1") and before in _BEFORE and after in _AFTER and operator != "**":
            # 1/x and x*1 are arithmetic by mistake, and are left for patsy to refuse.
            if code == "0" or negation is not None or not {before, after} & set(_PRODUCTS):
                intercept = (code == "1") != sum(subtracted) % 2
                tokens[place] = tokens[place]._replace(code=_NOTHING)
            if negation is not None:
                tokens[negation] = tokens[negation]._replace(code="+")
        operator, negation = code, None
    return intercept, tokens
