"""The manual's Python examples run, and its links resolve."""

import doctest
import re

import pytest

from .support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall("^#+ (.*)", read_prose(page), re.MULTILINE)
    return [
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in headings
    ]


@each_page
def test_python_examples_run(page):
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, {"__name__": __name__})
    assert doctest.testfile(str(page), module_relative=False).failed == 0


@each_page
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK.findall(read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)
