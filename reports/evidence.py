"""The values that the text reports print below a finding's summary."""

import json
from typing import Any

from llm_conformance.reports.differences import (
    describe_first_difference,
    expected_and_actual_if_readable,
    is_token_id_list,
)
from llm_conformance.reports.results import Finding
from llm_conformance.reports.text import escape_unprintable, truncate_with_ellipsis


def input_and_output_lines(finding: Finding) -> dict[str, str]:
    """One printable line for the input, and for the expected and actual output where those are readable."""
    lines = {} if finding.input is None else {"input": _format_value_with_token_texts(finding.input, finding)}
    if finding.is_exception:
        if isinstance(finding.actual, str) and finding.actual.partition(": ")[2] not in finding.summary:
            lines["error"] = _format_value_with_token_texts(finding.actual, finding)
        return lines
    values = expected_and_actual_if_readable(finding.expected, finding.actual, finding.pieces)
    lines |= {name: _format_value_with_token_texts(value, finding) for name, value in values.items()}
    difference = describe_first_difference(finding.expected, finding.actual, finding.pieces)
    if values and difference not in finding.summary:
        lines["difference"] = escape_unprintable(difference)
    return lines


def _format_value_with_token_texts(value: Any, finding: Finding) -> str:
    """As JSON. Token ids are followed by their text."""
    text = json.dumps(value, ensure_ascii=False)
    if is_token_id_list(value) and value and all(str(id) in finding.pieces for id in value):
        text += "  " + " ".join(json.dumps(finding.pieces[str(id)], ensure_ascii=False) for id in value)
    return escape_unprintable(truncate_with_ellipsis(text))
