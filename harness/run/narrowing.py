"""Narrows down the cause of a new fault, with a few cheap experiments on its smallest input."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import CaseOutcome, Claim, Failure
from llm_conformance.harness.inputs import INPUT_KEYS_HOLDING_RUNTIME_OPTIONS
from llm_conformance.harness.outcomes import CASE_PASSED
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.triage import Fault
from llm_conformance.reports.differences import is_token_id_list, strip_common_prefix_and_suffix

MAX_OTHER_API_CALLS_TRIED = 12
MAX_PASSING_API_CALLS_LISTED = 4
MIN_TEMPLATE_MATCH_LENGTH = 6  # shorter text could be on a line of the template by chance


def notes_on_likely_cause(fault: Fault, check: CellCheck, model: Model) -> list[str]:
    """One sentence for each experiment that says something about the cause."""
    failure, notes = fault.example, []
    passing = [
        claim.pipeline.call
        for claim, outcome in _try_input_on_other_api_calls(fault, check)
        if outcome == CASE_PASSED
    ]
    if passing := [call for call in dict.fromkeys(passing) if call != failure.claim.pipeline.call]:
        notes.append(
            f"The same input gives the right result with {'; '.join(passing[:MAX_PASSING_API_CALLS_LISTED])}."
        )
    with contextlib.suppress(Unsupported, CannotJudge, ModelError):
        if not _rerun_needs_worker_restart(failure):
            notes += _try_without_each_option(failure, check)
        if not failure.raised:
            notes += _try_without_each_tokenizer_step(failure, model)
            notes += _find_template_line_of_missing_text(failure, model)
    return notes


def count_other_failing_api_calls(fault: Fault, check: CellCheck) -> None:
    """Adds the calls that fail the same way on the fault's smallest input. The search may miss them."""
    for _, outcome in _try_input_on_other_api_calls(fault, check):
        if isinstance(outcome, Failure) and outcome.kind == fault.example.kind:
            fault.count(outcome)


def _try_input_on_other_api_calls(fault: Fault, check: CellCheck) -> Iterator[tuple[Claim, CaseOutcome]]:
    """Runs the input through calls that are not known to have the fault, such as another cache class."""
    failure = fault.example
    if _rerun_needs_worker_restart(failure):
        return
    others = [
        claim
        for claim in check.claims_with_same_label(failure)
        if claim.pipeline.name not in fault.failure_count_by_pipeline
    ]
    for claim in others[:MAX_OTHER_API_CALLS_TRIED]:
        with contextlib.suppress(Unsupported, CannotJudge, ModelError):
            yield claim, check.trials.judge(claim, [failure.input])[0]


def _try_without_each_option(failure: Failure, check: CellCheck) -> Iterator[str]:
    input = failure.input if isinstance(failure.input, dict) else {}
    for group in INPUT_KEYS_HOLDING_RUNTIME_OPTIONS:
        for name, value in (input.get(group) or {}).items():
            without = input | {group: {key: kept for key, kept in input[group].items() if key != name}}
            if check.trials.judge(failure.claim, [without]) == [CASE_PASSED]:
                yield f"The fault goes away without {name}={value}."


def _rerun_needs_worker_restart(failure: Failure) -> bool:
    """Whether each experiment would restart the runtime or load the model again."""
    return failure.kind in ("crash", "hang") or not failure.claim.pipeline.steps


def _try_without_each_tokenizer_step(failure: Failure, model: Model) -> Iterator[str]:
    """Leaves out each step of the model's tokenizer in turn, to see whether that gives the runtime's ids."""
    text, (expected, actual) = failure.input, failure.reported_values
    if not (
        model.file("tokenizer.json")
        and isinstance(text, str)
        and is_token_id_list(expected)
        and is_token_id_list(actual)
    ):
        return
    from tokenizers import Tokenizer

    content = model.json("tokenizer.json")
    empty_tokenizer = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = Tokenizer.from_str(json.dumps(content | {"truncation": None, "padding": None}))

    def encode() -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    if encode() != expected:
        return
    for stage, key in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        definition: dict[str, Any] = content.get(stage) or {}
        if not definition:
            continue
        steps = definition.get(key, [definition])
        for left_out in [*steps, None]:  # the last round puts all of them back
            rest = {"type": "Sequence", key: [step for step in steps if step is not left_out]}
            rebuilt = Tokenizer.from_str(json.dumps(empty_tokenizer | {stage: rest}))
            setattr(tokenizer, stage, getattr(rebuilt, stage))
            if left_out and encode() == actual:
                yield (
                    f"tokenizer.json gives the same wrong ids without its {stage} step {left_out['type']}, "
                    "so the runtime probably skips that step."
                )
    if getattr(tokenizer.model, "ignore_merges", False):
        tokenizer.model.ignore_merges = False
        if encode() == actual:
            yield (
                "tokenizer.json gives the same wrong ids without its ignore_merges setting, so the runtime "
                "probably ignores that setting."
            )


def _find_template_line_of_missing_text(failure: Failure, model: Model) -> Iterator[str]:
    """If a prompt lacks text that exactly one line of the chat template renders, names that line."""
    expected, actual = failure.reported_values
    if isinstance(failure.input, list | dict) and isinstance(expected, str) and isinstance(actual, str):
        missing = strip_common_prefix_and_suffix(expected, actual)[1].strip().partition("\n")[0][:30]
        lines = [n for n, line in enumerate((model.chat_template or "").split("\n"), 1) if missing in line]
        if len(missing) >= MIN_TEMPLATE_MATCH_LENGTH and len(lines) == 1:
            yield f"The missing text comes from line {lines[0]} of the chat template."
