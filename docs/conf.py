"""Sphinx's settings. pytest runs the examples, and ``tox -e docs`` does both."""

import mlmshrink

project = "mlmshrink"
author = "The mlmshrink developers"
release = mlmshrink.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
exclude_patterns = ["_build"]
# Links to headings are spelt as on a git host.
myst_heading_anchors = 3
# The primes in X'WX are not quotation marks.
smartquotes = False

add_module_names = False
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autosummary_generate = False
# numpydoc's own table of members would list all that statsmodels' base classes have.
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"mlmshrink {release}"
html_copy_source = False
html_show_copyright = False
