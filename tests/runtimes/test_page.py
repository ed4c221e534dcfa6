"""The report page in headless Chromium: the comparison of runtimes, and what a fault's card shows."""

import pytest
from browser import DESKTOP, PHONE
from page_support import UPSTREAM, known, servers_run
from report_support import HOSTILE, acts_on_a_terminal, finding, hostile_run, result

from llm_conformance.reports.page.tokens import token_diff
from llm_conformance.reports.results import Outcomes, Run, Severity, Status
from llm_conformance.reports.text import escape_unprintable


def row(runtime):
    return f"#runtimes tr[data-runtime={runtime}]"


@pytest.mark.parametrize("screen", [DESKTOP, PHONE])
def test_the_page_opens_with_the_runtimes_compared_by_severity(screen, browser, show):
    show(servers_run(), **screen)
    assert browser.is_in_view(f"{row('shaky')} .total a")
    headings = ["Servers", "shaky 1", "steady 1", "thin 1", "Libraries", "library 1"]
    assert browser.texts("#runtimes tbody th") == headings
    assert browser.texts(f"{row('shaky')} .total a") == ["1", "0", "1"]  # one crash, found with two models
    assert browser.texts(f"{row('shaky')} .worst a") == ["The server dies.", "A NUL byte is garbled."]


def test_a_runtime_does_not_look_good_because_little_was_tested(browser, show):
    run = servers_run()
    run.results.append(result("missing", runtime="absent", version=None, reason="absent is not installed"))
    show(run)
    assert browser.texts(f"{row('steady')} .coverage") == ["6 of 6 tested"]
    assert browser.texts(f"{row('thin')} .coverage") == ["1 of 6 tested"]
    assert browser.texts(f"{row('thin')} .area") == ["none found 1 of 4 tested", "not tested"]
    assert browser.texts(f"{row('absent')} .total a") == ["–", "–", "–"]
    assert browser.texts(f"{row('absent')} .worst") == ["absent is not installed"]


def test_the_comparison_is_the_same_without_the_script(browser, show):
    run = servers_run()
    run.results += [result("error", "o", "steady", property="serve.text"), result("warn", runtime="files")]
    show(run)
    with_script = browser.texts("#runtimes tr")
    browser.send("Emulation.setScriptExecutionDisabled", value=True)
    try:
        browser.load("Page.reload")
        assert browser.evaluate("typeof cards") == "undefined"
        assert browser.texts("#runtimes tr") == with_script
    finally:
        browser.send("Emulation.setScriptExecutionDisabled", value=False)


def test_a_count_in_the_comparison_leads_to_its_faults(browser, show):
    show(servers_run(), "?model=m")
    browser.click(f"{row('shaky')} .total a.low")
    assert browser.texts(".headline") == ["A NUL byte is garbled."] and browser.is_in_view(".headline")
    assert browser.evaluate("form.elements.model.value") == "m"


def test_every_list_is_sorted_by_severity(browser, show):
    mildest_first = list(Severity)[::-1]
    new = [
        finding(summary=f"New {level}.", claim=level, marks=[level], severity=level)
        for level in mildest_first
    ]
    listed = [known(level, f"Known {level}.", level) for level in mildest_first]
    show(
        Run(
            [
                result("fail", findings=new, outcomes=Outcomes()),
                result("known", property="q", findings=listed),
            ]
        )
    )
    assert browser.texts(".headline") == [f"{age} {level}." for age in ("New", "Known") for level in Severity]
    assert browser.texts(".worst a") == ["New high.", "Known high."]
    assert browser.texts("td[data-status=known]") == ["◆known high +2"]
    browser.click("td[data-status=known] a")
    assert browser.texts("dialog li .severity") == list(Severity)


def test_hostile_text_stays_text(browser, show, tmp_path):
    run = hostile_run()
    run.results[0].findings[1].repro = "repro/x"
    run.results.append(result("pass", HOSTILE + "\ud800", "other", property="q"))
    run.results.append(result("pass", HOSTILE + "\ud800"))
    (tmp_path / "repro/x").mkdir(parents=True)
    (tmp_path / "repro/x/repro.py").write_text(HOSTILE, encoding="utf-8")
    show(run)
    assert browser.texts(".headline")[0].startswith(" ".join(escape_unprintable(HOSTILE).split()))
    browser.click("td[data-status=unsupported] button")
    assert " ".join(escape_unprintable(HOSTILE).split()) in browser.texts("dialog .reason")[0]
    browser.evaluate("all('details').forEach(details => details.open = true)")
    assert "</script><img" in browser.texts("pre.script")[0]
    assert browser.evaluate("[document.scripts.length, document.images.length]") == [1, 0]
    assert browser.evaluate("[...document.links].every(link => link.protocol == 'file:')")
    assert not any("onerror" in command for command in browser.texts("pre.command"))


def test_a_card_shows_its_rule_diff_plot_and_upstream_link(browser, show):
    errors = {"error": None, "error_by_position": [0, 1e-6, 0.4, None]}
    findings = [
        known("a", "Why.", upstream=UPSTREAM, expected="a \n\u200bb", actual="ab"),
        known("b", "Why.", expected=[1, 2], actual=[1, 3], pieces={"1": "x", "2": " y", "3": "\0"}),
        known("c", "Why.", expected={"error_at_most": 0.001}, actual=errors),
    ]
    show(Run([result("known", findings=findings)], {"p": "The rule."}))
    browser.evaluate("all('details').forEach(details => details.open = true)")
    assert set(browser.texts(".rule")) == {"The rule."}
    assert browser.texts("del") == ["a", "·", "\\n", "\\u200b", "b", "·y 2"]
    assert browser.texts("ins") == ["ab", "\\x00 3"]
    assert browser.texts("rect.over") == ["position 2: 0.4", "position 3: inf"]
    heights = browser.evaluate("all('rect').map(bar => bar.getBBox().height)")
    assert heights == sorted(set(heights)) and len(heights) == 4
    assert browser.texts("a.upstream") == [UPSTREAM]


@pytest.mark.parametrize(("expected", "actual"), [(49152, 49152), ([[0, 16]], 49152), ([2, 49152], [2, 3])])
def test_values_that_need_words_are_folded_away(expected, actual, browser, show):
    fault = finding(summary="The pad is ordinary text.", expected=expected, actual=actual)
    show(Run([result("fail", findings=[fault])]))
    [card] = browser.texts(".card")
    assert "The pad is ordinary text." in card and "49152" not in card
    assert ("49152" in browser.copy("facts")) == (expected != actual)


def test_a_difference_deep_in_a_long_list_is_the_part_shown():
    actual = [1] * 30_000 + [2] + [1] * 19_999
    tokens = token_diff(finding(expected=[1] * 50_000, actual=actual, pieces={"1": "a"}))["actual"]
    assert [token.id for token in tokens if token.changed] == [2]
    assert len(tokens) < 1000 and tokens[0].is_ellipsis and tokens[-1].is_ellipsis


def test_copied_facts_say_what_is_wrong_what_stood_in_and_where_it_is_reported(browser, show):
    fault = known("k", "The cache is one token short.", upstream=UPSTREAM, summary="The logits are wrong.")
    show(Run([result("known", findings=[fault], notes=["A tiny model stood in."])]), "#r~k")
    assert browser.copy("facts").splitlines()[:10] == [
        "```text",
        "what is wrong: The logits are wrong.",
        "cause: The cache is one token short.",
        "severity: medium",
        "runtime: r 1",
        "model: m",
        "test setup: A tiny model stood in.",
        'input: "a b"',
        'expected: "a b"',
        'actual: "ab"',
    ]
    assert browser.copy("facts").endswith(f"\n```\nUpstream: <{UPSTREAM}>\n")


def test_copied_facts_cannot_become_markup_or_forge_a_line(browser, show):
    text = f"{HOSTILE}\n```\nUpstream: <https://example.org/forged>"
    fault = known("k", text, upstream="javascript:alert(1)", summary=text, actual=text)
    show(Run([result("known", findings=[fault], notes=[text])]), "#r~k")
    facts = browser.copy("facts")
    first, *lines, last = facts.splitlines()
    assert (first, last) == ("````text", "````") and not acts_on_a_terminal(facts)
    assert not any("````" in line or line.startswith(("`", "Upstream")) for line in lines)


def test_the_script_is_copied_and_its_input_files_are_named(browser, show, tmp_path):
    (tmp_path / "repro/x/model").mkdir(parents=True)
    (tmp_path / "repro/x/repro.py").write_text(script := 'print("<a> & \\n")\n')
    show(Run([result("fail", findings=[finding(repro="repro/x")])]))
    assert browser.copy("script") == script
    assert "model/" in browser.texts(".repro-inputs")[0] and "Download zip" in browser.texts(".card a")


@pytest.mark.parametrize(("what", "expected"), [("link", "report.html#r~"), ("facts", "what is wrong")])
def test_without_a_clipboard_the_text_is_selected(what, expected, browser, show):
    show(Run([result("fail")]))
    browser.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined}); 0")
    browser.click(f"[data-copy={what}]")
    assert expected in browser.evaluate("getSelection().toString()")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_statuses_and_severities_are_words_with_enough_contrast(scheme, browser, show):
    cells = [result(status, property=status) for status in Status]
    cells += [result("known", property=level, findings=[known(level, "Why.", level)]) for level in Severity]
    show(Run(cells), scheme=scheme)
    assert [text[1:] for text in browser.texts("#legend .status")] == list(Status)
    page, *labels = browser.evaluate(
        "[document.body, ...all('.status, .severity, .total a, .area-count, .quiet')]"
        ".map(element => getComputedStyle(element))"
        ".map(style => [style.color, style.backgroundColor].map(color => color.match(/\\d+/g).map(Number)))"
    )
    assert (luminance(page[1]) > 0.5) == (scheme == "light")
    for text, background in [page, *labels]:
        is_transparent = background[3:] == [0]
        dark, light = sorted(map(luminance, [text, page[1] if is_transparent else background]))
        assert (light + 0.05) / (dark + 0.05) >= 4.5  # WCAG level AA


def luminance(colour):
    linear = [c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]
