"""Validates inputs that this run did not generate: from a case.json, a ledger or an earlier nightly run."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from llm_conformance.adapters.protocol import functions_marked_with
from llm_conformance.reports.formats import describe_schema_violation

INPUT_KEYS_HOLDING_RUNTIME_OPTIONS = (
    "options",
    "sampling",
)  # the keys of an input that hold keyword arguments for the runtime

MAX_BATCH_ROWS = 64


@cache
def _input_schemas() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("inputs.schema.json").read_bytes())["$defs"]


def input_validation_error(input: Any, kind: str, adapter: ModuleType | None) -> str | None:
    """Why `input` is not a valid input of this kind, or None.

    With an adapter, its options are checked too.
    """
    if schema_error := describe_schema_violation(
        {"$defs": _input_schemas(), **_input_schemas()[kind]}, input
    ):
        return schema_error
    if kind == "session":
        for index, request in enumerate(input["requests"]):
            if request.get("after", -1) >= index or not ("after" in request or request["add"]):
                return (
                    f"in the saved generation requests, request {index} has no prompt and does not continue "
                    "an earlier request"
                )
    if kind == "history":
        steps = [step for step, _ in input]
        for step, needed in {"load": "save", "switch": "fork"}.items():
            if step in steps and needed not in steps[: steps.index(step)]:
                return f"the saved KV cache operations have a {step!r} step before any {needed!r} step"
    if kind == "batch history" and (error := _batch_cache_operations_error(input)):
        return error
    return undeclared_option_error(input, functions_marked_with(adapter, "operation")) if adapter else None


def _batch_cache_operations_error(steps: list[Any]) -> str | None:
    rows = 0
    for index, (step, value) in enumerate(steps):
        row_indices = []
        if step in ("select", "reorder"):
            row_indices = value
        elif step == "extract":
            row_indices = value[:1]
        ragged = step == "extend" and (rows not in (0, len(value)) or len(set(map(len, value))) > 1)
        if ragged or max(row_indices, default=-1) >= rows or rows > MAX_BATCH_ROWS:
            return (
                f"in the saved KV cache operations, step {index} ({step!r}) does not fit a batch of {rows} "
                "rows"
            )
        if step in ("extend", "select", "reorder"):
            rows = len(value)
        elif step == "merge":
            rows += len(value)
        elif step == "repeat":
            rows *= value
    return None


def undeclared_option_error(input: Any, functions: Iterable[Any]) -> str | None:
    """A message about the first option of `input` whose name and value no operation declares, or None."""
    operations = [function.operation for function in functions if hasattr(function, "operation")]
    for group in INPUT_KEYS_HOLDING_RUNTIME_OPTIONS if isinstance(input, dict) else ():
        declared = [
            pair
            for operation in operations
            for pair in _declared_option_name_value_pairs(operation.traits.get(group, {}))
        ]
        for pair in input.get(group, {}).items():
            if json.dumps(pair) not in map(json.dumps, declared):
                option = json.dumps(dict([pair]))[:200]
                return f"the option {option} is not one that llm-conformance passes to this runtime"
    return None


def _declared_option_name_value_pairs(trait: Any) -> list[tuple[str, Any]]:
    """The (name, value) pairs of a trait, which maps each option to its values or lists sets of options."""
    if isinstance(trait, dict):
        return [(name, value) for name, values in trait.items() for value in values]
    return [pair for options in trait for pair in options.items()]
