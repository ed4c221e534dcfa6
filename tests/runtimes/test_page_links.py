"""Links to a fault on the report page, in headless Chromium."""

import pytest
from browser import DESKTOP, PHONE
from page_support import known, many_faults_run, servers_run
from report_support import finding, result

from llm_conformance.reports.results import Outcomes, Run, Status


def run_with(*findings, version="1", **fields):
    cell = result(findings[0].status, version=version, findings=list(findings), outcomes=Outcomes(), **fields)
    return Run([cell])


def unlisted(name, *marks, **fields):
    """Faults of one claim and kind, which only their symptoms tell apart."""
    return finding(summary=f"{name}.", input=name, marks=list(marks), **fields)


def fragment_of(browser, headline):
    cards = browser.evaluate(
        "all('.card').map(card => [card.querySelector('.headline').textContent, card.id])"
    )
    return f"#{dict(cards)[headline]}"


@pytest.mark.parametrize("screen", [DESKTOP, PHONE, {"width": 700, "height": 500}])
def test_a_link_loaded_afresh_opens_with_its_headline_in_view(screen, browser, show, tmp_path):
    show(many_faults_run())
    for n in (0, 1, 20, 38, 39):
        browser.open(f"{(tmp_path / 'report.html').as_uri()}#r~fault-{n}", **screen)
        assert browser.texts(".linked .headline") == [f"Headline number {n}."]
        assert browser.is_in_view(".linked .headline") and browser.texts(".linked .example")
        assert browser.evaluate("document.querySelector('.linked').getBoundingClientRect().top") < 200
    browser.evaluate("scrollTo(0, 0)")
    browser.reload()
    assert browser.is_in_view(".linked .headline")


def test_a_link_pasted_into_the_open_page_is_followed(browser, show):
    show(many_faults_run())
    browser.evaluate("location.hash = 'r~fault-20'")
    browser.wait_for_paint()
    assert browser.texts(".linked .headline") == ["Headline number 20."]
    assert browser.is_in_view(".linked .headline")


def test_copy_link_gives_the_faults_address_without_the_filters(browser, show, tmp_path):
    show(servers_run(), "?q=dies")
    browser.click(".card summary")
    link = browser.copy("link")
    assert link == f"{(tmp_path / 'report.html').as_uri()}#shaky~crash"
    browser.open(link)
    assert browser.texts(".linked .headline") == ["The server dies."]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (known("a", "First."), known("b", "Second.")),
        (unlisted("First", "loses tab"), unlisted("Second", "loses space")),
        (unlisted("First", ways=["crop"], actual=0.5), unlisted("Second", ways=["reorder"], actual=0.5)),
    ],
)
def test_a_link_never_lands_on_another_fault_in_a_later_run(first, second, browser, show):
    show(run_with(first, second))
    link = fragment_of(browser, "First.")
    show(run_with(second, first, version="2"), link)
    assert browser.texts(".linked .headline") == ["First."] and not browser.texts("#fault-absent")
    show(run_with(second, version="3"), link)
    assert not browser.texts(".linked") and browser.is_in_view("#fault-absent")
    show(run_with(first, runtime="other"), link)
    assert not browser.texts(".linked") and browser.is_in_view("#fault-absent")


def test_a_link_survives_another_seed_and_a_baseline(browser, show):
    show(run_with(unlisted("Before", "loses tab", "loses space")))
    link = fragment_of(browser, "Before.")
    show(run_with(unlisted("After", "loses digit", "loses tab", status=Status.KNOWN, in_baseline=True)), link)
    assert browser.texts(".linked .headline") == ["After."] and browser.is_in_view(".linked .headline")


def test_a_link_to_an_unlisted_fault_does_not_land_on_a_known_one_of_the_same_claim(browser, show):
    show(run_with(unlisted("New", ways=["server"], actual=0.5)))
    link = fragment_of(browser, "New.")
    show(run_with(known("k", "Old.", ways=["server"], actual=0.5)), link)
    assert not browser.texts(".linked") and browser.texts("#fault-absent")


def test_each_version_of_a_runtime_has_its_own_link(browser, show):
    fault = known("k", "Why.")
    show(Run([result("known", version=version, findings=[fault]) for version in "12"]))
    browser.click("td[data-label='r 2'] a")
    assert browser.texts(".linked .where b") == ["r 2"]
    show(run_with(fault, version="3"), browser.evaluate("location.hash"))
    assert browser.texts(".linked .where b") == ["r 3"]


def test_a_cell_with_several_faults_offers_each(browser, show):
    show(servers_run())
    browser.click("td[data-runtime=shaky][data-model=m][data-property='serve.text'] a")
    assert browser.texts("dialog li a") == ["The server dies.", "A NUL byte is garbled."]
    browser.click("dialog li:last-child a")
    assert browser.texts(".linked .headline") == ["A NUL byte is garbled."]
    assert browser.is_in_view(".linked .headline")


def test_errors_and_fixed_faults_have_cards(browser, show):
    show(Run([result("error", reason="The disk is full."), result("fixed", property="q", stale=["old"])]))
    browser.click("td[data-status=error] a")
    assert browser.texts(".linked .headline") == ["The disk is full."]
    assert browser.texts(".linked .command") == ["llm-conformance check m --runtime r --property p"]
    browser.click("td[data-status=fixed] a")
    assert browser.texts(".linked .headline") == ["No longer occurs: old"]
