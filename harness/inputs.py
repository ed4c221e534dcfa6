"""Checks an input that we did not generate: that of a stored case, a ledger entry or an earlier night."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from llm_conformance.adapters.protocol import marked
from llm_conformance.reports.formats import breach_of

GROUPS = ("options", "sampling")  # the keys of an input whose content is passed on to a runtime


@cache
def _kinds() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("inputs.schema.json").read_bytes())["$defs"]


def flaw_in(input: Any, kind: str, adapter: ModuleType | None) -> str | None:
    """What keeps this from being an input of that kind, for that runtime if it is installed."""
    if breach := breach_of({"$defs": _kinds(), **_kinds()[kind]}, input):
        return breach
    if kind == "session":
        for index, request in enumerate(input["requests"]):
            if request.get("after", -1) >= index or not ("after" in request or request["add"]):
                return f"request {index} neither follows an earlier one nor has a prompt of its own"
    if kind == "history":
        steps = [step for step, _ in input]
        for step, needed in {"load": "save", "switch": "fork"}.items():
            if step in steps and needed not in steps[: steps.index(step)]:
                return f"it has a {step} before any {needed}"
    if kind == "batch history" and (flaw := _flaw_in_rows(input)):
        return flaw
    return foreign_option(input, marked(adapter, "operation")) if adapter else None


def _flaw_in_rows(steps: list[Any]) -> str | None:
    rows = 0
    for index, (step, value) in enumerate(steps):
        named = {"select": value, "reorder": value, "extract": value[:1] if step == "extract" else []}.get(
            step, []
        )
        uneven = step == "extend" and (rows not in (0, len(value)) or len(set(map(len, value))) > 1)
        if uneven or max(named, default=-1) >= rows or rows > 64:
            return f"step {index} does not fit a batch of {rows} rows"
        if step in ("extend", "select", "reorder", "merge"):
            rows = len(value) + rows * (step == "merge")
        rows *= value if step == "repeat" else 1
    return None


def foreign_option(input: Any, functions: Iterable[Any]) -> str | None:
    """Names an option of the input that none of these operations declares with that very value."""
    operations = [function.operation for function in functions if hasattr(function, "operation")]
    for group in GROUPS if isinstance(input, dict) else ():
        declared = [pair for each in operations for pair in _pairs(each.traits.get(group, {}))]
        for pair in input.get(group, {}).items():
            if json.dumps(pair) not in map(json.dumps, declared):
                return (
                    f"llm-conformance gives this runtime no such option as {json.dumps(dict([pair]))[:200]}"
                )
    return None


def _pairs(trait: Any) -> list[tuple[str, Any]]:
    """A trait lists the values of each option, or whole sets of options."""
    if isinstance(trait, dict):
        return [(name, value) for name, values in trait.items() for value in values]
    return [pair for options in trait for pair in options.items()]
