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
def test_a_generated_page_is_current(name, script):
    page = runpy.run_path(str(ROOT / f"scripts/{script}.py"))["page"]
    assert (ROOT / f"docs/{name}.md").read_text() == page()


@pytest.mark.parametrize(
    "page", [each for each in PAGES if each.stem != "tutorial"], ids=lambda page: page.name
)
def test_the_files_that_a_page_names_exist(page):
    folders = "adapters|benchmarks|fixtures|harness|scripts|suites|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_property_and_option_is_documented():
    manual = (ROOT / "docs/properties.md").read_text() + (ROOT / "docs/running.md").read_text()
    assert [name for name in [*properties(), *ARGUMENTS, *places()] if f"`{name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
