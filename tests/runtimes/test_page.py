"""The page, in headless Chromium."""

import json
import os
import shutil
import subprocess
import threading

import pytest
from report_support import HOSTILE, finding, hostile_run, result

from llm_conformance.reports.page.tokens import rows_of
from llm_conformance.reports.publish import publish
from llm_conformance.reports.results import Run, Status
from llm_conformance.reports.text import printable

PROGRAM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


class Browser:
    """Speaks the DevTools protocol over a pipe, which takes no driver and no port."""

    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += ["--no-first-run", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", PROGRAM, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.received, self.events, self.session = b"", [], {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def read(self):
        while b"\0" not in self.received:
            watchdog = threading.Timer(120, self.process.kill)
            watchdog.start()
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            watchdog.cancel()
            assert chunk, "Chromium ended"
            self.received += chunk
        message, _, self.received = self.received.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        while "id" not in (reply := self.read()):
            pass
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def press(self, key, code):
        for type in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=type, key=key, windowsVirtualKeyCode=code)

    def open(self, file, scheme="light", width=1280, height=800, rest=""):
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.send(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.events.clear()
        self.send("Page.navigate", url=file.as_uri() + rest)
        while not self.seen("Page.loadEventFired"):
            self.read()

    def value(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent.trim())")

    def click(self, selector):
        self.value(f"document.querySelector({json.dumps(selector)}).click(); new Promise(r => setTimeout(r))")

    def close(self):
        self.process.stdin.close()  # which ends Chromium
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("Chromium is not installed: apt-get install chromium")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(run, **options):
        publish(run, tmp_path)
        browser.open(tmp_path / "report.html", **options)

    yield show
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")
    assert len(browser.seen("Network.requestWillBeSent")) == 1  # the page itself


def test_hostile_text_stays_text(browser, show, tmp_path):
    run = hostile_run()
    run.results[0].findings[1].repro = "repro/x"
    (tmp_path / "repro/x").mkdir(parents=True)
    (tmp_path / "repro/x/repro.py").write_text(HOSTILE, encoding="utf-8")
    show(run)
    assert browser.value("[document.scripts.length, document.images.length]") == [1, 0]
    assert browser.value("[...document.links].every(link => link.protocol == 'file:')")
    assert browser.texts(".summary")[0].startswith(printable(HOSTILE))
    browser.click("summary:has(~ pre.script)")
    assert "</script><img" in browser.texts("pre.script")[0]
    browser.click("td[data-status=unsupported] button")
    assert printable(HOSTILE) in browser.texts("dialog p")[1]


def test_a_finding_shows_its_rule_diff_plot_and_link(browser, show):
    known = {"id": "k", "reason": "Why.", "upstream": "https://example.org/issues/1"}
    errors = {"error": None, "error_by_position": [0, 1e-6, 0.4, None]}
    findings = [
        finding(Status.KNOWN, expected="a \n\u200bb", actual="ab", known=known),
        finding(Status.KNOWN, expected=[1, 2], actual=[1, 3], pieces={"1": "x", "2": " y", "3": "\0"}),
        finding(Status.KNOWN, expected={"error_at_most": 0.001}, actual=errors, claim="c"),
    ]
    show(Run([result("known", findings=findings)], {"p": "The rule."}))
    assert set(browser.texts(".rule")) == {"The rule."}
    assert browser.texts("del") == ["a", "·", "\\n", "\\u200b", "b", "·y2"]
    assert browser.texts("ins") == ["ab", "\\x003"]
    assert browser.texts("rect.over") == ["position 2: 0.4", "position 3: inf"]
    heights = browser.value("[...document.querySelectorAll('rect')].map(bar => bar.getBBox().height)")
    assert heights == sorted(set(heights)) and len(heights) == 4
    assert browser.texts("dd > a") == [known["upstream"]]


def test_300_architectures_can_be_filtered(browser, show):
    statuses = {7: "fail", 150: "known", 299: "fail"}
    results = [
        result(
            statuses.get(n, "pass") if runtime == "r" else "unsupported", f"tiny:a{n}", runtime, property=id
        )
        for runtime in "rs"
        for n in range(300)
        for id in ("cache.prefix", "cache.history", "cache.reuse")
    ]
    show(Run(results))
    assert len(browser.texts("tbody th")) == 300
    browser.value("scrollTo(0, 3000); new Promise(requestAnimationFrame)")
    assert 0 < browser.value("document.querySelector('thead').getBoundingClientRect().top") < 200
    browser.click("input[value=fail]")
    assert browser.texts("tbody th") == ["tiny:a299", "tiny:a7"]
    browser.value("document.querySelector('[name=q]').focus()")
    browser.send("Input.insertText", text="A29")
    assert browser.texts("tbody th") == ["tiny:a299"]
    browser.value("filters.runtime.value = 's 1'; filters.dispatchEvent(new Event('input'))")
    assert browser.texts("#nothing") and not browser.texts("article")
    browser.click("[type=reset]")
    assert len(browser.texts("tbody th")) == 300
    browser.click("td[data-status=known] a")
    assert "tiny:a150" in browser.texts("article.linked h3")[0]


def two_faults(version="1"):
    known = {"id": "k", "reason": "Tabs are lost.", "upstream": None}
    findings = [
        finding(summary="Bangs are lost.", claim="a", input="!", expected="!", actual="", repro="repro/x"),
        finding(Status.KNOWN, claim="b", known=known),
    ]
    cells = [result("fail", findings=findings), result("unsupported", runtime="s", reason="s runs no server")]
    cells += [result("pass", runtime=runtime, property="q") for runtime in "rs"]
    for cell in cells:
        cell.runtime_version = version
    return Run(cells)


def test_filters_act_on_findings_and_live_in_the_url(browser, show):
    show(two_faults())
    browser.value("filters.q.focus()")
    browser.send("Input.insertText", text="tabs")
    assert browser.texts(".summary") == ["Tabs are lost."]
    assert browser.value("location.search") == "?q=tabs"
    show(two_faults(), rest="?status=fail")
    assert browser.texts(".summary") == ["Bangs are lost."]


def test_a_link_to_a_finding_works_in_the_next_run(browser, show):
    show(two_faults())
    link = browser.value("[...document.querySelectorAll('.sightings a')].pop().hash")
    later = two_faults(version="2")
    later.results.insert(0, result("fail", property="new"))
    show(later, rest=f"?q=bangs{link}")
    assert browser.texts(".linked .summary") == ["Tabs are lost."] and not browser.texts("#gone")
    later.results[1] = result("pass")
    show(later, rest=f"?q=r{link}")
    assert browser.texts("#gone") and browser.texts("td.linked") == ["✓pass"]


def test_the_script_and_the_facts_are_copied(browser, show, tmp_path):
    (tmp_path / "repro/x/model").mkdir(parents=True)
    (tmp_path / "repro/x/repro.py").write_text(script := 'print("<a> & \\n")\n')
    show(two_faults())
    browser.send("Emulation.setFocusEmulationEnabled", enabled=True)
    browser.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    browser.click("[data-copy=script]")
    assert browser.value("navigator.clipboard.readText()") == script
    browser.click("[data-copy=facts]")
    facts = browser.value("navigator.clipboard.readText()")
    assert "runtime: r 1\n" in facts and 'input: "!"\nexpected: "!"\nactual: ""' in facts
    assert "model/" in browser.texts(".needs")[0] and "zip" in browser.texts(".actions a")


def test_an_empty_cell_says_how_to_get_it_judged(browser, show):
    show(two_faults())
    browser.click("td[data-status=unsupported] button")
    assert "s runs no server" in (said := browser.texts("dialog p")[1]) and "another runtime" in said
    assert len(browser.texts("#legend dd")) == len(Status)


def test_a_matrix_is_one_tab_stop_with_arrow_keys(browser, show):
    show(two_faults())
    browser.value("document.querySelector('[type=reset]').focus()")
    browser.press("Tab", 9)
    browser.press("ArrowDown", 40)
    browser.press("ArrowRight", 39)
    at = browser.value("({...document.activeElement.parentElement.dataset})")
    assert (at["runtime"], at["property"]) == ("s 1", "q")
    browser.press("ArrowLeft", 37)
    browser.press("Tab", 9)
    assert not browser.value("document.activeElement.closest('.matrix') !== null")


def test_a_phone_does_not_scroll_sideways(browser, show):
    run = hostile_run()
    run.results += [result("fail", runtime=f"runtime-{n}", model="a/" * 60) for n in range(12)]
    show(run, width=390)
    browser.value("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert browser.value("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_status_is_legible_and_told_by_its_word(scheme, browser, show):
    show(Run([result(status, property=status) for status in Status]), scheme=scheme)
    assert [text[1:] for text in browser.texts("td .badge")] == list(Status)[:-1]
    page, *badges = browser.value(
        "[document.body, ...document.querySelectorAll('td .badge')].map(e => getComputedStyle(e))"
        ".map(style => [style.color, style.backgroundColor].map(c => c.match(/\\d+/g).map(Number)))"
    )
    assert (luminance(page[1]) > 0.5) == (scheme == "light")
    for text, behind in [page, *badges]:
        dark, light = sorted(map(luminance, [text, page[1] if behind[3:] == [0] else behind]))
        assert (light + 0.05) / (dark + 0.05) >= 4.5  # WCAG's AA


def luminance(colour):
    linear = [c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_a_difference_deep_in_a_long_list_is_the_part_shown():
    rows = rows_of(finding(expected=[1] * 50_000, actual=[1] * 30_000 + [2] + [1] * 19_999))
    assert [token.id for token in rows["actual"] if token.changed] == [2]
    assert len(rows["actual"]) < 1000 and rows["actual"][0].gap and rows["actual"][-1].gap
