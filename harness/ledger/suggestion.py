"""Suggests a ledger entry for a new fault, matching as little beyond its failures as possible."""

import contextlib
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import regex
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from llm_conformance.fixtures.errors import ModelError, Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.inputs import INPUT_KEYS_HOLDING_RUNTIME_OPTIONS
from llm_conformance.harness.ledger.signatures import signature_classes_by_name
from llm_conformance.harness.ledger.signatures.text import OutputDifferenceConstraint
from llm_conformance.harness.rules import claim_input_type
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.differences import is_token_id_list, strip_common_prefix_and_suffix
from llm_conformance.reports.results import Finding

TomlTable = dict[str, Any]
MAX_TOKEN_ID_RANGES_IN_ENTRY = 12
MAX_SUGGESTED_REGEX_LENGTH = 120
# These faults can show up in any claim, so their entries name none.
TEXT_SIGNATURE_NAMES = ("rewrites", "text", "ids")
LOGIT_ERROR_MARGIN_FACTOR = 4  # the factor by which a fault's logit error can vary between inputs


class NotRepresentableInToml(Exception):
    """TOML has no null, and no lone surrogate."""


def suggested_ledger_entry(
    finding: Finding, failures: list[Failure], property: str, runtime: Runtime, model: Model
) -> str:
    """The entry as TOML, or "" if TOML cannot represent it. `failures[0]` is the finding's own failure."""
    first, name = failures[0], runtime.adapter.name
    size = max(failure.size for failure in failures)
    signature = _narrowest_matching_signature(
        failures, claim_input_type(property, first.claim.label, name), model
    )
    table = {
        "runtime": name,
        "versions": _affected_version_specifier(runtime),
        "property": property,
        "claim": finding.claim,
        **({} if signature["name"] in TEXT_SIGNATURE_NAMES else {"claims": [finding.claim]}),
        **({"model_type": [model.model_type]} if model.model_type else {}),
        "ways": f"^({'|'.join(map(_escape_for_ledger_regex, finding.ways))})$",
        **_input_keys(finding.input),
        "signature": signature,
        **({"max_error": float(f"{LOGIT_ERROR_MARGIN_FACTOR * size:.2g}")} if 0 < size < math.inf else {}),
        "reason": finding.headline,
    }
    # Suggestions that differ in any key need different ids, since they may be pasted into one ledger.
    digest = hashlib.sha256(json.dumps(table).encode()).hexdigest()[:6]
    table = {"id": re.sub(r"[^a-z0-9]+", "-", f"{name} {property} {digest}".lower()), **table}
    try:
        return "[[known]]\n" + "".join(f"{key} = {_to_toml(value)}\n" for key, value in table.items())
    except NotRepresentableInToml:
        return ""


def _input_keys(input: Any) -> TomlTable:
    try:
        _to_toml(input)
    except NotRepresentableInToml:
        return {"input_json": json.dumps(input)}
    return {"input": input}


def _affected_version_specifier(runtime: Runtime) -> str:
    with contextlib.suppress(InvalidSpecifier):
        if releases.version_is_in_range(
            runtime.adapter, runtime.versions, SpecifierSet(f">={runtime.version}")
        ):
            return f">={runtime.version}"
    return ""


def _narrowest_matching_signature(failures: list[Failure], kind: str | None, model: Model) -> TomlTable:
    """The narrowest signature among those that match the first failure and as many others as possible."""

    def score(table: TomlTable) -> tuple[bool, int]:
        signature = signature_classes_by_name()[table["name"]](
            **{k: v for k, v in table.items() if k != "name"}
        )
        if not signature.accepts_input_kind(kind):
            return False, 0
        signature = signature.for_model(model)
        matched = [signature.matches(failure.input, *failure.reported_values) for failure in failures]
        return matched[0], sum(matched)

    return max(_candidate_signatures(failures, model), key=score)


def _candidate_signatures(failures: list[Failure], model: Model) -> Iterator[TomlTable]:
    """Signatures that can remove their trigger come first, since they let the search find further faults."""
    first = failures[0]
    input, actual = first.input, first.reported_values[1]
    error = ""
    if first.raised:
        message_start = actual.partition("\n")[0].partition("/")[0][:60]
        error = "^" + re.sub(r"\d+", r"\\d+", _escape_for_ledger_regex(message_start))
    if first.claim.pipeline.loaded.kind.has_vocabulary:
        constraint = {"actual": error} if error else _output_difference_constraint(failures, model)
        yield from _candidate_text_signatures(failures, constraint)
    outcome = {"raises": error, "wrong": False} if error else {"wrong": True}
    if isinstance(input, dict):
        if options := [name for group in INPUT_KEYS_HOLDING_RUNTIME_OPTIONS for name in input.get(group, ())]:
            yield {"name": "with_options", "any_of": options[:1], "all_of": options[1:], **outcome}
        if len(input.get("prompts", ())) > 1:
            yield from ({"name": "in_batch", "rows": rows, **outcome} for rows in ("padded", "several"))
    elif isinstance(input, list) and input and all(isinstance(step, list) and step for step in input):
        if actions := [step[0] for step in input if isinstance(step[0], str) and step[0] != "extend"]:
            yield {"name": "after_step", "step": actions[-1], **outcome}
            yield {"name": "in_rows", "any_of": [actions[-1]], **outcome}
        for tokens in ("one", "several", "any"):
            yield {"name": "warm_feed", "tokens": tokens, **({"raises": error} if error else {})}
    exact = {"actual": error or _regex_for_exact_value(actual)} if not first.size else {}
    yield {"name": "shows", "input": _regex_for_exact_value(input), **exact}
    if error:
        yield {"name": "shows", "actual": error}


def _output_difference_constraint(failures: list[Failure], model: Model) -> TomlTable:
    """Signature keys that describe how all the outputs differ from the expected ones.

    Without them, the entry would also match a crash on the same trigger.
    """
    shapes: list[TomlTable] = [
        {"differs_in": ""},
        {"only": "drops"},
        {"only": "adds"},
        {"differs_in": "(?s).+"},
    ]
    with contextlib.suppress(Unsupported, ModelError):  # the model has no vocabulary
        for shape in shapes:
            if all(
                OutputDifferenceConstraint(model=model, **shape).allows_difference(*failure.reported_values)
                for failure in failures
                if not failure.raised
            ):
                return shape
    return {}


def _candidate_text_signatures(failures: list[Failure], constraint: TomlTable) -> Iterator[TomlTable]:
    input, (expected, actual) = failures[0].input, failures[0].reported_values
    if not failures[0].raised and isinstance(expected, str) and isinstance(actual, str):
        start, removed, inserted = strip_common_prefix_and_suffix(expected, actual)
        if 0 < len(removed) <= MAX_SUGGESTED_REGEX_LENGTH and "\\" not in inserted:
            before, after = (
                _escape_for_ledger_regex(expected[:start][-1:]),
                _escape_for_ledger_regex(expected[start + len(removed) :][:1]),
            )
            lookbehind = f"(?<={before})" if before else ""
            lookahead = f"(?={after})" if after else ""
            in_context = lookbehind + _escape_for_ledger_regex(removed) + lookahead
            for pattern in (in_context, _escape_for_ledger_regex(removed), _regex_allowing_gaps(removed)):
                yield {"name": "rewrites", "pattern": pattern, "to": inserted}
    for text in _short_texts_in_input(input)[:4]:
        yield from (
            {"name": "text", "pattern": pattern, **constraint}
            for pattern in (
                _escape_for_ledger_regex(text),
                *_regexes_for_unusual_characters(text),
                _regex_allowing_gaps(text),
            )
        )
    single_ids = sorted(
        {
            failure.input[0]
            for failure in failures
            if is_token_id_list(failure.input) and len(failure.input) == 1
        }
    )
    id_ranges = [
        [id for _, id in run] for _, run in groupby(enumerate(single_ids), lambda pair: pair[1] - pair[0])
    ]
    if 0 < len(id_ranges) <= MAX_TOKEN_ID_RANGES_IN_ENTRY:
        yield {"name": "ids", "ranges": [[run[0], run[-1]] for run in id_ranges], **constraint}
    for which in ("no token", "part of a character"):
        yield {"name": "ids", "which": which, **constraint}
    yield {"name": "text", "pattern": "@special", **constraint}


def _regex_allowing_gaps(text: str) -> str:
    """A regex for the text's characters in order, with up to 40 others between any two.

    Without the atomic groups, a near miss would take exponential time.
    """
    return (
        "(?s)"
        + _escape_for_ledger_regex(text[0])
        + "".join(f"(?>.{{0,40}}?{_escape_for_ledger_regex(char)})" for char in text[1:])
    )


def _regexes_for_unusual_characters(text: str) -> list[str]:
    """Regexes for the first few characters other than ASCII letters and digits, then for their categories."""
    unusual = [char for char in dict.fromkeys(text) if not (char.isascii() and char.isalnum())][:4]
    return [
        *map(_escape_for_ledger_regex, unusual),
        *(rf"\p{{{unicodedata.category(char)}}}" for char in unusual),
    ]


def _short_texts_in_input(input: Any) -> list[str]:
    """The short texts in an input, which is a text or a list of texts or messages."""
    if isinstance(input, list):
        return [
            text
            for item in input
            for text in _short_texts_in_input(item.get("content") if isinstance(item, dict) else item)
        ]
    return [input] if isinstance(input, str) and 0 < len(input) <= MAX_SUGGESTED_REGEX_LENGTH else []


def _regex_for_exact_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if len(text) > MAX_SUGGESTED_REGEX_LENGTH:
        return f"^{_escape_for_ledger_regex(text[:MAX_SUGGESTED_REGEX_LENGTH])}"
    return f"^{_escape_for_ledger_regex(text)}$"


def _escape_for_ledger_regex(text: str) -> str:
    return regex.escape(text, literal_spaces=True).replace("@", "[@]")


def _to_toml(value: Any) -> str:
    """The value on one line and in ASCII, so that no terminal or editor alters it."""
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"[a-z_]+", key) else _to_toml(key) for key in value]
        pairs = [f"{key} = {_to_toml(item)}" for key, item in zip(keys, value.values(), strict=True)]
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_to_toml, value))}]"
    if value is None or (isinstance(value, str) and re.search("[\ud800-\udfff]", value)):
        raise NotRepresentableInToml
    encoded = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}".replace("U0000", "u"), encoded)
