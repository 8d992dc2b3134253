"""Sphinx's settings for `make docs`, which builds the README, the manual and the docstrings into one site."""

import re
from importlib import import_module

from sphinx.application import Sphinx

from sde_sim import __version__

project = "sde_sim"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*.md"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
add_module_names = False
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"  # The docstrings give the types in words.
napoleon_use_ivar = True
suppress_warnings = ["ref.python"]  # A word in a type, such as "steps", may also name several attributes.


def add_contents(app: Sphinx, name: str, source: list[str]) -> None:
    """Give the site's sidebar the pages of the README's table, in its order."""
    if name == root_doc:
        pages = re.findall(r"^\|.*\]\((\S+\.md)\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def as_restructured_text(app: Sphinx, what: str, name: str, member: object, options: object, lines: list[str]) -> None:
    """Keep a docstring's mathematics as it is written: |x| is no substitution, and a formula keeps its lines."""
    text = re.sub(r"\|(?=\S)", r"\\|", "\n".join(lines))
    text = re.sub(
        r"^(\S.*)\n\n((    .*\n)+)",
        lambda block: f"{block[1]}\n\n::\n\n" + block[2].replace("\\|", "|"),
        text,
        flags=re.MULTILINE,
    )
    lines[:] = text.split("\n")


def is_private(app: Sphinx, what: str, name: str, member: object, skip: bool, options: object) -> bool:
    """Leave out the package's own members of a class whose docstring lists the public ones."""
    if what != "class":
        return skip
    module = import_module(app.env.temp_data["autodoc:module"])
    owner = getattr(module, app.env.temp_data["autodoc:class"])
    return skip or ("Its public members are" in owner.__doc__ and ">>>" not in (member.__doc__ or ""))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-skip-member", is_private)
    app.connect("autodoc-process-docstring", as_restructured_text, priority=400)  # before Napoleon reads the sections
