"""A run as JUnit XML: a suite for each model and runtime, and a test for each property."""

from collections import defaultdict
from xml.etree import ElementTree

from llm_conformance.reports.coverage import incomplete_run_alerts
from llm_conformance.reports.evidence import input_and_output_lines
from llm_conformance.reports.results import Result, Run, Status, by_severity, runtime_label
from llm_conformance.reports.text import escape_unprintable

JUNIT_ROOT_SUITE_NAME = "llm-conformance"
XML_TAG_BY_STATUS = {
    Status.FAIL: "failure",
    Status.ERROR: "error",
    Status.KNOWN: "skipped",  # as pytest writes an expected failure
    Status.MISSING: "skipped",
    Status.UNSUPPORTED: "skipped",
}


def render_junit_xml(run: Run) -> bytes:
    groups = defaultdict(list)
    for result in run.results:
        groups[f"{result.model} on {runtime_label(result)}"].append(result)
    if reason := next(
        incomplete_run_alerts(run), None
    ):  # the JUnit file alone must not look like a passing run
        groups[JUNIT_ROOT_SUITE_NAME].append(Result("", "", None, "whole run", Status.ERROR, reason=reason))
    root = ElementTree.Element("testsuites", name=JUNIT_ROOT_SUITE_NAME)
    _set_test_count_attributes(root, [result for results in groups.values() for result in results])
    for name, results in groups.items():
        suite = ElementTree.SubElement(root, "testsuite", name=escape_unprintable(name))
        _set_test_count_attributes(suite, results)
        suite.extend(_testcase_element(name, result) for result in results)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _set_test_count_attributes(element: ElementTree.Element, results: list[Result]) -> None:
    tags = [XML_TAG_BY_STATUS.get(result.status) for result in results]
    element.set("tests", str(len(results)))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        element.set(attribute, str(tags.count(tag)))
    element.set("time", f"{sum(result.seconds for result in results):.3f}")


def _testcase_element(suite: str, result: Result) -> ElementTree.Element:
    # `printable` also keeps out the characters that XML cannot hold at all, such as NUL.
    case = ElementTree.Element(
        "testcase",
        classname=escape_unprintable(suite),
        name=escape_unprintable(result.property),
        time=f"{result.seconds:.3f}",
    )
    lines = [f"The ledger entry {entry} no longer fails." for entry in result.stale]
    for finding in by_severity(result.findings):
        lines.append(f"{finding.status} ({finding.severity}): {finding.summary}")
        lines += [f"  {name}: {value}" for name, value in input_and_output_lines(finding).items()]
        if finding.repro:
            lines.append(f"  repro: {finding.repro}")
    if tag := XML_TAG_BY_STATUS.get(result.status):
        message = escape_unprintable(result.main_finding.summary if result.main_finding else result.reason)
        outcome = ElementTree.SubElement(case, tag, type=result.status.value, message=message)
        outcome.text = escape_unprintable("\n".join(lines))
    elif lines:
        ElementTree.SubElement(case, "system-out").text = escape_unprintable("\n".join(lines))
    return case
