"""The manual matches the product."""

import re
import runpy

import pytest
from support import ROOT

from llm_conformance.harness.options import ARGUMENTS, places
from llm_conformance.harness.rules import properties

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_page_of_known_failures_is_current():
    page = runpy.run_path(str(ROOT / "scripts/known_failures.py"))["page"]
    assert (ROOT / "docs/known-failures.md").read_text() == page()


def test_every_property_and_option_is_documented():
    manual = (ROOT / "docs/properties.md").read_text() + (ROOT / "docs/running.md").read_text()
    assert [name for name in [*properties(), *ARGUMENTS, *places()] if f"`{name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
