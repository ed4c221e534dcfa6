"""Filters, search and the matrix of the report page, in headless Chromium."""

import pytest
from browser import DESKTOP, PHONE
from page_support import known, many_faults_run, servers_run, unsupported
from report_support import finding, hostile_run, result

from llm_conformance.reports.results import Run

FORM_STATE = "queryFromForm()"


def counts(browser, name):
    return browser.texts(f"label:has([name={name}])")


def test_search_finds_every_word_that_a_card_shows(browser, show, tmp_path):
    (tmp_path / "repro/x").mkdir(parents=True)
    (tmp_path / "repro/x/repro.py").write_text("scriptword()\n")
    fields = {"summary": "Summaryword.", "effect": "Effectword.", "narrowed": ["Narrowword."]}
    fields |= {"call": "callword", "input": "inputword", "expected": "expectword", "actual": "actualword"}
    fault = known("idword", "Headword. Reasonword.", upstream="https://example.org/urlword", **fields)
    fault.known |= {"stance": "bug", "basis": "Basisword."}
    fault.repro, fault.repro_note = "repro/x", "Repronote."
    cell = result("known", "modelword", "runtimeword", "7.7", "propertyword", findings=[fault])
    cell.notes, cell.reason = ["Noteword."], "partword"
    other = result("known", findings=[known("other", "Other.")])
    show(Run([cell, other], {"propertyword": "Ruleword."}))
    browser.evaluate("all('.card details').forEach(details => details.open = true)")
    own_text, other_text = browser.texts(".card")
    words = {word for word in own_text.split() if word.lower() not in other_text.lower()}
    assert {"Basisword.", "Effectword.", "Ruleword.", "Noteword.", "scriptword()"} <= words
    for word in words:
        browser.search(word.upper())
        assert browser.texts(".headline") == ["Headword."], word
        assert browser.texts(".matrix tbody th") == ["propertyword"], word


def test_search_unfolds_what_it_finds_and_folds_it_again(browser, show):
    run = servers_run()
    run.results[0].notes = [f"Stand-in number {n}." for n in range(25)]
    show(run)
    browser.search("example.org/issues")
    assert browser.texts(".upstream") and browser.texts(".headline") == ["The server dies."]
    browser.search("has no server")
    assert set(browser.texts(".omitted .reason")) == {"Not tested: the runtime has no server"}
    browser.search("stand-in number 24")
    assert browser.texts("#notes li") == ["Stand-in number 24."] and not browser.texts("#no-match")
    browser.search("nowhere")
    assert browser.texts("#no-match") and not browser.texts(".card, .matrix")
    browser.click("[type=reset]")
    assert len(browser.texts(".card")) == 4 and not browser.texts(".upstream, .omitted li, #notes li")


def test_search_finds_the_reason_of_an_empty_cell(browser, show):
    show(servers_run(), "?q=cannot+load&model=m")
    assert browser.texts(".matrix tbody th") == ["serve.stop"]
    assert browser.texts(".matrix thead th") == ["Server API and tools", "thin 1"]


def test_filters_survive_a_click_on_a_cell_a_reload_and_back(browser, show):
    show(many_faults_run())
    browser.click("[name=severity][value=low]")
    browser.click("[name=status][value=known]")
    browser.choose("runtime", "r")
    browser.search("number")
    filters, headlines = browser.evaluate(FORM_STATE), browser.texts(".headline")
    assert filters == browser.evaluate("location.search") == "?q=number&runtime=r&severity=low&status=known"
    assert len(headlines) == 13

    cell = "td[data-property='roundtrip.p5'] a"
    browser.click(cell)
    assert browser.is_in_view(".linked .headline")
    assert (browser.evaluate(FORM_STATE), browser.texts(".headline")) == (filters, headlines)
    browser.go_back()
    assert browser.is_in_view(cell) and not browser.texts(".linked")
    assert (browser.evaluate(FORM_STATE), browser.texts(".headline")) == (filters, headlines)
    browser.reload()
    assert (browser.evaluate(FORM_STATE), browser.texts(".headline")) == (filters, headlines)


def test_back_restores_the_filters_of_the_earlier_view(browser, show):
    show(servers_run(), "?runtime=steady")
    browser.click("td[data-status=known] a")
    browser.choose("runtime", "library")
    assert browser.texts(".headline") == ["Tabs are lost."]
    browser.go_back()
    assert browser.evaluate(FORM_STATE) == "?runtime=steady"
    assert browser.texts(".headline") == ["Stop strings are ignored."]


def test_a_link_to_a_fault_outside_the_filters_shows_it_and_keeps_them(browser, show):
    show(servers_run(), "?status=fail#shaky~crash")
    assert browser.texts(".headline") == ["Tabs are lost.", "The server dies."]
    assert browser.is_in_view(".linked .headline") and browser.texts("#outside-filters")
    assert browser.evaluate(FORM_STATE) == "?status=fail"


def test_counts_follow_the_filters(browser, show):
    shaky = "#runtimes tr[data-runtime=shaky]"
    show(servers_run())
    assert counts(browser, "severity") == ["high 1", "medium 2", "low 1"]
    assert counts(browser, "status") == ["✕fail 1", "◆known 3", "✓pass 11", "–unsupported 9"]
    assert browser.texts("h2:has(.count)") == ["Faults 4", "Matrix 24"]
    assert not browser.texts("#counts-filtered")

    browser.choose("model", "n")
    assert counts(browser, "severity") == ["high 1", "medium 1", "low 0"]
    assert counts(browser, "status") == ["✕fail 0", "◆known 2", "✓pass 5", "–unsupported 5"]
    assert browser.texts("h2:has(.count)") == ["Faults 2 of 4", "Matrix 12 of 24"]
    assert browser.texts(f"{shaky} :is(.total a, .coverage)") == ["1", "0", "0", "3 of 3 tested"]
    assert browser.texts(f"{shaky} .worst a") == ["The server dies."] and browser.texts("#counts-filtered")

    browser.click("[name=severity][value=medium]")
    assert counts(browser, "severity") == ["high 1", "medium 1", "low 0"]  # what each toggle would add
    assert browser.texts("h2:has(.count)") == ["Faults 1 of 4", "Matrix 1 of 24"]
    assert browser.texts(f"{shaky} :is(.total a, .coverage)") == ["0", "0", "0", "3 of 3 tested"]


def wide_run():
    runtimes, properties = [f"runtime-{n}" for n in range(12)], [f"roundtrip.p{n}" for n in range(60)]
    return Run([result("pass", runtime=runtime, property=id) for runtime in runtimes for id in properties])


def test_on_a_phone_filtering_to_a_runtime_shows_its_column(browser, show):
    show(wide_run(), **PHONE)
    browser.evaluate("document.querySelector('.matrix').scrollLeft = 300")
    browser.choose("runtime", "runtime-11")
    browser.click("nav a[href='#matrix']")
    assert browser.texts(".matrix thead th")[1:] == ["runtime-11 1"]
    assert browser.is_in_view(".matrix thead th + th") and browser.is_in_view(".matrix td")


@pytest.mark.parametrize("screen", [DESKTOP, PHONE])
@pytest.mark.parametrize("suffix", ["", "?runtime=runtime-11"])
def test_column_headings_stay_in_view(screen, suffix, browser, show):
    show(wide_run(), suffix, **screen)
    browser.evaluate("all('.matrix tbody tr')[25].scrollIntoView()")
    browser.wait_for_paint()
    assert browser.evaluate("document.querySelector('.matrix').getBoundingClientRect().top") < -300
    assert browser.is_in_view(".matrix thead th + th")


def test_ten_runtimes_with_faults_fit_on_a_desktop(browser, show):
    findings = [known("a", "Why."), known("b", "Why.")]
    show(Run([result("known", runtime=f"runtime-{n}", findings=findings) for n in range(10)]))
    assert browser.texts(".matrix.fits")


def test_a_phone_does_not_scroll_sideways(browser, show):
    run = hostile_run()
    long_text = [finding(summary="x" * 400, call="y" * 200)]
    run.results += [result("fail", "a/" * 60, f"runtime-{n}", findings=long_text) for n in range(12)]
    show(run, **PHONE)
    browser.evaluate("all('details').forEach(details => details.open = true)")
    assert browser.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_300_architectures_can_be_filtered(browser, show):
    statuses = {7: "fail", 150: "known", 299: "fail"}
    cells = []
    for n in range(300):
        for id in ("cache.prefix", "cache.history", "cache.reuse"):
            cells.append(result(statuses.get(n, "pass"), f"tiny:a{n}", "r", property=id))
            cells.append(unsupported(model=f"tiny:a{n}", runtime="s", property=id))
    show(Run(cells))
    assert len(browser.texts(".matrix tbody th")) == 300 and len(browser.texts(".matrix")) == 1
    browser.click("input[value=fail]")
    assert browser.texts(".matrix tbody th") == ["tiny:a299", "tiny:a7"]
    browser.search("A29")
    assert browser.texts(".matrix tbody th") == ["tiny:a299"]
    browser.choose("runtime", "s")
    assert browser.texts("#no-match") and not browser.texts(".card")
    browser.click("[type=reset]")
    browser.click("td[data-status=known] a")
    assert "tiny:a150" in browser.texts(".linked .where")[0]


def test_a_table_is_one_tab_stop_with_arrow_keys(browser, show):
    show(Run([result("pass", runtime=runtime, property=id) for id in "pq" for runtime in "rs"]))
    browser.evaluate("document.querySelector('.matrix').focus()")
    browser.press("Tab", 9)
    browser.press("ArrowDown", 40)
    browser.press("ArrowRight", 39)
    focused = browser.evaluate("({...document.activeElement.parentElement.dataset})")
    assert (focused["runtime"], focused["property"]) == ("s", "q")
    browser.press("ArrowLeft", 37)
    browser.press("Tab", 9)
    assert browser.evaluate("document.activeElement.closest('.matrix') === null")
