"""Text that stays text in HTML, Markdown and LaTeX."""

import re
import unicodedata

# The classes keep MathJax from reading a name with two dollar signs as a formula.
NO_MATHJAX = 'class="tex2jax_ignore mathjax_ignore"'

_LETTERS = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho"
_LETTERS += " varsigma sigma tau upsilon phi chi psi omega"
_GREEK = {chr(ord("α") + place): rf"\{name}" for place, name in enumerate(_LETTERS.split())}
# TeX has no commands for the Greek letters that look like Latin ones.
_GREEK |= {letter.upper(): _GREEK[letter].title() for letter in "γδθλξπσυφψω"}
_GREEK |= {
    greek: rf"\mathrm{{{a}}}" for greek, a in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)
}
_SYMBOLS = {
    "×": r"\times", "−": "-", "±": r"\pm", "≤": r"\leq", "≥": r"\geq", "≠": r"\neq",
    "≈": r"\approx", "∞": r"\infty", "µ": r"\mu", "∆": r"\Delta", "√": r"\surd", "′": "'",
    **{digit: f"^{n}" for n, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}, "⁻": "^-", "⁺": "^+",
    **{digit: f"_{n}" for n, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}  # fmt: skip
_LATEX = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},
        **{symbol: f"${command}$" for symbol, command in (_GREEK | _SYMBOLS).items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "\n": " ",
    }
)


def latex(text: str) -> str:
    """For pdfLaTeX with no package, which reads Latin letters but no Greek or mathematical ones."""
    return unicodedata.normalize("NFC", text).translate(_LATEX)


def latex_number(text: str) -> str:
    """The same with true minus signs."""
    return latex(text.replace("-", "−"))


def markdown(text: str) -> str:
    """For a table's cell. A backslash goes before whatever could be markup."""
    return re.sub(r"[\\`*_|<>&$~^@]|(?<=\])[(\[{]", r"\\\g<0>", " ".join(text.split()))
