"""Signatures of faults in generation, whose inputs carry options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm_conformance.harness.signatures import Signature

GROUPS = ("options", "sampling")


@dataclass(frozen=True)
class WithOptions(Signature):
    """A fault that needs one of the options `any_of`, together with each of `all_of`."""

    name = "with_options"
    any_of: Sequence[str]
    all_of: Sequence[str] = ()
    warm: bool = False  # the first request is answered rightly
    raises: str = ""  # a pattern for the exception, if one counts
    wrong: bool = True  # whether a wrong result counts

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without(input) == input:
            return False
        if isinstance(actual, str):
            cold = self.warm and len(input["requests"]) == 1
            return bool(self.raises and re.search(self.raises, actual)) and not cold
        return self.wrong and not (self.warm and actual["answer"] == 0)

    def without(self, input: Any) -> Any:
        groups = [group for group in GROUPS if group in input]
        if not all(any(name in input[group] for group in groups) for name in self.all_of):
            return input
        return input | {
            group: {name: value for name, value in input[group].items() if name not in self.any_of}
            for group in groups
        }


@dataclass(frozen=True)
class WholePromptCached(Signature):
    """An exception on a prompt that is an earlier one with its completion, and nothing more."""

    name = "whole_prompt_cached"
    raises: str

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        # Other requests come to the same prompt when what they add happens to be what was generated.
        return len(input["requests"]) > 1 and isinstance(actual, str) and bool(re.search(self.raises, actual))

    def without(self, input: Any) -> Any:
        more = {"add": input["requests"][0]["add"][:1]}
        requests = [each if each["add"] or each.get("drop") else each | more for each in input["requests"]]
        return input | {"requests": requests}


@dataclass(frozen=True)
class InBatch(Signature):
    """A fault of a batch whose rows are `several`, or `padded`."""

    name = "in_batch"
    rows: str
    padded_by: Sequence[str] = ("pad_to_multiple_of",)  # options that pad even rows of one length
    raises: str = ""  # a pattern for the exception, if one counts
    wrong: bool = True  # whether a wrong result counts

    def __post_init__(self) -> None:
        re.compile(self.raises)
        if self.rows not in ("several", "padded"):
            raise ValueError('rows must be "several" or "padded"')

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        shown = self.raises and re.search(self.raises, actual) if isinstance(actual, str) else self.wrong
        return bool(shown) and self.without(input) != input

    def without(self, input: Any) -> Any:
        if self.rows == "several":
            return input | {"prompts": input["prompts"][:1]}
        shortest = min(map(len, input["prompts"]))
        options = {name: value for name, value in input["options"].items() if name not in self.padded_by}
        return input | {"prompts": [row[:shortest] for row in input["prompts"]], "options": options}
