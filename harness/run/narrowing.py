"""Narrows a new fault's cause, by a few cheap experiments on its smallest input."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.inputs import GROUPS
from llm_conformance.harness.outcomes import HELD
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.triage import Fault
from llm_conformance.reports.parting import is_ids, middles

MOST_CALLS, MOST_NAMED = 12, 4
SHORTEST_QUOTE = 6  # of a template


def narrowed(failure: Failure, fault: Fault, check: CellCheck, model: Model) -> list[str]:
    said = []
    right = [claim.pipeline.call for claim, verdict in _other_calls(failure, fault, check) if verdict == HELD]
    if right := [each for each in dict.fromkeys(right) if each != failure.claim.pipeline.call]:
        said.append(f"The same input comes out right through {'; '.join(right[:MOST_NAMED])}.")
    with contextlib.suppress(Unsupported, CannotJudge, ModelError):
        if not _is_costly(failure):
            said += _options(failure, check)
        if not failure.raised:
            said += _tokenizer_step(failure, model)
            said += _template_line(failure, model)
    return said


def count_other_calls(fault: Fault, check: CellCheck) -> None:
    """Adds those that fail alike on its smallest input, which the search may not have given them."""
    for _, verdict in _other_calls(fault.example, fault, check):
        if isinstance(verdict, Failure) and verdict.kind == fault.example.kind:
            fault.count(verdict)


def _other_calls(failure: Failure, fault: Fault, check: CellCheck) -> Iterator[tuple[Claim, Any]]:
    """The verdicts on its input of calls not known to have the fault, such as another cache class's."""
    others = [each for each in check.siblings(failure) if each.pipeline.name not in fault.counts]
    for claim in [] if _is_costly(failure) else others[:MOST_CALLS]:
        with contextlib.suppress(Unsupported, CannotJudge, ModelError):
            yield claim, check.trials.judge(claim, [failure.input])[0]


def _options(failure: Failure, check: CellCheck) -> Iterator[str]:
    input = failure.input if isinstance(failure.input, dict) else {}
    for group in GROUPS:
        for name, value in (input.get(group) or {}).items():
            without = input | {group: {key: each for key, each in input[group].items() if key != name}}
            if check.trials.judge(failure.claim, [without]) == [HELD]:
                yield f"It goes away without {name}={value}."


def _is_costly(failure: Failure) -> bool:
    """Each experiment would take a restart."""
    return failure.kind in ("crash", "hang") or not failure.claim.pipeline.steps


def _tokenizer_step(failure: Failure, model: Model) -> Iterator[str]:
    """Leaves out each step of the model's tokenizer in turn, to see whether that gives the runtime's ids."""
    text, (expected, actual) = failure.input, failure.shown
    file = model.file("tokenizer.json")
    if not (file and isinstance(text, str) and is_ids(expected) and is_ids(actual)):
        return
    from tokenizers import Tokenizer

    layout = model.json("tokenizer.json")
    frame = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = Tokenizer.from_str(json.dumps(layout | {"truncation": None, "padding": None}))

    def encode() -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    if encode() != expected:
        return
    for part, key in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        whole: dict[str, Any] = layout.get(part) or {}
        steps = whole.get(key, [whole] * bool(whole))
        for left_out in [*steps, None] if steps else []:  # the last round puts all of them back
            rest = {"type": "Sequence", key: [step for step in steps if step is not left_out]}
            setattr(tokenizer, part, getattr(Tokenizer.from_str(json.dumps(frame | {part: rest})), part))
            if left_out and encode() == actual:
                yield f"tokenizer.json gives these very ids without its {part} step {left_out['type']}."
    if getattr(tokenizer.model, "ignore_merges", False):
        tokenizer.model.ignore_merges = False
        if encode() == actual:
            yield "tokenizer.json gives these very ids without its ignore_merges."


def _template_line(failure: Failure, model: Model) -> Iterator[str]:
    """Of a prompt that lacks something which only one line of the template writes."""
    expected, actual = failure.shown
    if isinstance(failure.input, list | dict) and isinstance(expected, str) and isinstance(actual, str):
        lost = middles(expected, actual)[1].strip().partition("\n")[0][:30]
        lines = [n for n, line in enumerate((model.chat_template or "").split("\n"), 1) if lost in line]
        if len(lost) >= SHORTEST_QUOTE and len(lines) == 1:
            yield f"What is lost is written by line {lines[0]} of the chat template."
