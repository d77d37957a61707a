"""The examples and links in the README and docs/. tests/support/doc_examples.py runs a page."""

import re

import pytest

from tests.support.doc_examples import (
    PAGES,
    blocks,
    pages_with_blocks,
    run_page,
)
from tools.daemon import ROOT


@pytest.mark.parametrize("page", pages_with_blocks(downloads=False), ids=lambda page: page.name)
def test_examples_give_what_they_show(page, tmp_path):
    run_page(page, tmp_path, skip_downloads=True)


def test_cpp_examples_are_taken_from_the_sources():
    sources = [
        path.read_text()
        for folder in ("examples", "kernels", "kernels/ops")
        for path in (ROOT / folder).glob("*.cc")
    ]
    examples = [text for page in PAGES for language, text in blocks(page) if language == "cpp"]
    assert examples
    for example in examples:
        assert any(example in source for source in sources), example


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
            target = page.parent / name if name else page
            assert anchor in anchors_of(target), f"{page.name} links to {name}#{anchor}"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
