"""Runs the worked analyses, and draws each one's figure into this folder."""

import doctest
from pathlib import Path

from plots import save

if __name__ == "__main__":
    for name in ("experiment", "schools", "planning", "ratings"):
        page = (Path(__file__).parents[1] / f"{name}.md").read_text(encoding="utf-8")
        variables: dict = {}
        for example in doctest.DocTestParser().get_examples(page):
            exec(example.source, variables)
        save(variables["figure"], name)
