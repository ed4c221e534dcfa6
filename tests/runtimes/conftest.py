"""Fixtures for the tests of the report page."""

import pytest
from browser import CHROMIUM, Browser

from llm_conformance.reports.publish import write_all_reports


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed: apt-get install chromium")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Publishes a run and opens its page. Afterwards, no script may have failed or used the network."""
    url = (tmp_path / "report.html").as_uri()

    def show(run, suffix="", **options):
        write_all_reports(run, tmp_path)
        browser.open(url + suffix, **options)

    browser.messages.clear()
    yield show
    assert not browser.events("Runtime.exceptionThrown") + browser.events("Log.entryAdded")
    requests = [event["request"]["url"] for event in browser.events("Network.requestWillBeSent")]
    assert all(request.startswith(url) for request in requests)
