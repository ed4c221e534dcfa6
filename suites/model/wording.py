"""Phrases that the summaries of several cache and generation properties share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from llm_conformance.harness.api import Failure


def pluralize(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def join_with_and(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def describe_logit_error(size: float | str | None) -> str:
    """The harness appends the definition of the measure to a summary that says "logit error 0.23"."""
    if size is None or isinstance(size, str):
        return "some logits are NaN or missing"
    return f"logit error {size:g}"


def format_options(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def all_options(case: Mapping[str, Any]) -> dict[str, Any]:
    return case["options"] | case.get("sampling", {})


def describe_call(failure: Failure) -> str:
    """The runtime's call with the options of the failing case, such as "generate with num_beams=3"."""
    pipeline = failure.claim.pipeline
    call = replace(pipeline, steps=pipeline.steps[:1]).call  # the later steps are ours
    options = all_options(failure.input)
    return f"{call} with {format_options(options)}" if options else call
