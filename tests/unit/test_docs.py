"""The manual matches the product."""

import re
import runpy

import pytest
from support import ROOT

from llm_conformance.harness.options import ARGUMENTS, places
from llm_conformance.harness.rules import properties

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(
    ("name", "script"), [("known-failures", "known_failures"), ("adapters", "roles_table")]
)
def test_generated_page_is_up_to_date(name, script):
    page = runpy.run_path(str(ROOT / f"scripts/{script}.py"))["page"]
    assert (ROOT / f"docs/{name}.md").read_text() == page()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "tutorial"], ids=lambda page: page.name
)
def test_paths_named_in_page_exist(page):
    folders = "adapters|benchmarks|fixtures|harness|scripts|suites|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_property_and_option_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md") if page.stem != "known-failures")
    assert [name for name in properties() if f"`{name}`" not in manual] == []
    options_page = (ROOT / "docs/running.md").read_text()
    assert [flag for flag in [*ARGUMENTS, *places()] if f"`{flag}" not in options_page] == []


def heading_anchors(page):
    """The anchors that GitHub generates for a Markdown file's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in heading_anchors(target)):
            broken.append(link)
    assert broken == []
