"""Common functions of the suites, as plain expressions for a server's script.

The source of any other function is copied into the script, so a new property needs no entry here.
A script exits as soon as it meets an acceptable refusal, so these expressions leave refusals out.
"""

from typing import Any

from llm_conformance.harness.claim import equals_expected
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.server.exchange import Exchange

SAME_JSON = "json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)"
# What a function reads from one response, in terms of the fields of reading.py.
READERS = {
    "response_text": "{text}",
    "text_and_finish_reason": "[{text}, {finish_reason}]",
    "reported_stop_string": "{stop_string}",
    "was_refused": "False",
    "prompt_tokens": '({usage} or {{}}).get("prompt_tokens")',
    "prompt_tokens_unless_refused": '({usage} or {{}}).get("prompt_tokens")',
    "choices_and_tokens": '{{"choices": {choices}, "completion_tokens": ({usage} or '
    '{{}}).get("completion_tokens")}}',
    "token_bytes": '[entry.get("bytes") for entry in {logprob_entries}]',
    "parsed_message": '{{"reasoning": {reasoning}.strip(), "content": {text}.strip(),\n'
    '          "calls": {parsed_calls}, "finish_reason": {finish_reason}}}',
}
# These read each response of a list.
LIST_READERS = {
    "texts_and_finish_reasons": "[{text}, {finish_reason}]",
    "texts_finish_reasons_and_usage": "[{text}, {finish_reason}, "
    '[({usage} or {{}}).get(f"{{kind}}_tokens") for kind in ("prompt", "completion", "total")]]',
    "cached_token_counts": '(({usage} or {{}}).get("prompt_tokens_details") or {{}})'
    '.get("cached_tokens") or 0',
}


def printed(condition: str, label: str = "") -> list[str]:
    return [
        f'print("expected:{label}", ascii(expected))',
        'print("actual:  ", ascii(actual))',
        f"sys.exit(0 if {condition} else 1)",
    ]


def comparison(draft: ScriptDraft, relation: Any, expected: Any, actual: Any) -> list[str]:
    """The script's last lines. If `expected` is an Exchange, the script has already computed its value."""
    name, left, label = getattr(relation, "__name__", ""), "actual", ""
    name = "same" if relation is equals_expected or name == "is_same_or_refused" else name
    if name == "is_longer_or_refused" and isinstance(expected, Exchange):
        return printed("actual > expected", " more than")
    if isinstance(expected, Exchange):
        return printed(
            "actual == expected" if name == "same" else draft.call(relation, ["actual", "expected"], {})
        )
    if name == "is_valid_text":
        ignored = [c for c in expected["ignored"] if c in "".join([actual, *expected["texts"]])]
        left += "".join(f'.replace({literal(character)}, "")' for character in expected["ignored"])
        label = f" (ignoring {literal(literal(''.join(ignored)))[1:-1]})" if ignored else ""
        drop = str.maketrans("", "", expected["ignored"])
        name, expected = "one_of", list(dict.fromkeys(text.translate(drop) for text in expected["texts"]))
    elif name == "is_valid_length":
        name, expected = "one_of", expected["lengths"]
    if name == "one_of":
        valid = [value for index, value in enumerate(expected) if value not in expected[:index]]
        name, expected = ("same", valid[0]) if len(valid) == 1 else (name, valid)
    condition, kind = {
        "same": (f"{left} == expected", ""),
        "one_of": (f"{left} in expected", " one of"),
        "all_valid": ("all(result in valid for result, valid in zip(actual, expected))", " for each, one of"),
        "each_at_least": ("all(count >= least for count, least in zip(actual, expected))", " at least"),
        "same_json": (SAME_JSON, ""),
        "ends_with_or_is_refused": ("actual[-len(expected):] == expected", " at the end,"),
        "has_no_call": ('not actual["calls"] and actual["finish_reason"] != "tool_calls"', ""),
    }.get(name) or (draft.call(relation, ["actual", "expected"], {}), "")
    return [draft.assign("expected", expected), *printed(condition, label + kind)]
