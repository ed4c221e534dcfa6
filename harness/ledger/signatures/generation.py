"""Signatures of faults in generation, whose inputs carry options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import Reference
from llm_conformance.harness.inputs import GROUPS
from llm_conformance.harness.ledger.signatures import Signature

IGNORABLE = (
    "sliding_window",
    "rope_scaling",
    "short_factor",
    "partial_rotary_factor",
    "attention_bias",
    "mlp_bias",
)
SLACK = 0.03  # in deviations of the logits: the noise of float16


@dataclass(frozen=True)
class WithOptions(Signature):
    """A fault that needs one of the options `any_of`, together with each of `all_of`.

    One of `any_of` may have a value too, as in "prefill_chunk_size=1".
    """

    name = "with_options"
    kinds = ("session", "batch", "penalty", "arrivals", "speeches")
    any_of: Sequence[str]
    all_of: Sequence[str] = ()
    warm: bool = False  # the first request is answered rightly
    raises: str = ""  # a pattern for the exception, if one counts
    wrong: bool = True  # whether a wrong result counts
    from_step: int | None = None  # the generated token at which an answer first goes wrong
    spares_longest: bool = False  # of a batch, only rows that hold padding are wrong

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without(input) == input:
            return False
        if isinstance(actual, str):
            cold = self.warm and len(input.get("requests", ())) == 1
            return bool(self.raises and re.search(self.raises, actual)) and not cold
        if not (self.wrong and isinstance(actual, dict)):  # a penalty's output is a list of ids
            return self.wrong
        return (
            not (self.warm and not actual.get("answer"))
            and self.from_step in (None, actual.get("step"))
            and not (self.spares_longest and _longest_is_wrong(input, actual, ["pad_to_multiple_of"]))
        )

    def without(self, input: Any) -> Any:
        groups = [group for group in GROUPS if group in input]
        if not all(any(name in input[group] for group in groups) for name in self.all_of):
            return input
        return input | {
            group: {k: v for k, v in input[group].items() if not {k, f"{k}={v}"} & set(self.any_of)}
            for group in groups
        }


@dataclass(frozen=True)
class WholePromptCached(Signature):
    """An exception on a prompt that a server holds a cache for, with nothing more to run.

    It keeps one for each prompt with its completion. Of a cache that cannot be trimmed, it also
    keeps the state before the prompt's last token.
    """

    name = "whole_prompt_cached"
    kinds = ("session",)
    raw = True
    raises: str

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(actual, str) and re.search(self.raises, actual) and isinstance(expected, list)):
            return False
        # By the cold run's answers, since what a request adds can happen to be what was generated.
        return any(
            answer["prompt"] in (earlier["prompt"] + earlier["tokens"], earlier["prompt"][:-1])
            for earlier, answer in combinations(expected, 2)
        )

    def without(self, input: Any) -> Any:
        more = {"add": input["requests"][0]["add"][:1]}
        held = (0, input["generate"] + 1)
        requests = [
            each | more if not each["add"] and each.get("drop", 0) in held else each
            for each in input["requests"]
        ]
        return input | {"requests": requests}


@dataclass(frozen=True)
class InBatch(Signature):
    """A fault of a batch whose rows are `several`, or `padded`."""

    name = "in_batch"
    kinds = ("batch",)
    rows: str
    padded_by: Sequence[str] = ("pad_to_multiple_of",)  # options that pad even rows of one length
    raises: str = ""  # a pattern for the exception, if one counts
    wrong: bool = True  # whether a wrong result counts
    spares_longest: bool = False  # only rows that hold padding are wrong
    on_left: bool = False  # the padding is: in generation, or in a forward pass with `padding_side`

    def __post_init__(self) -> None:
        re.compile(self.raises)
        if self.rows not in ("several", "padded"):
            raise ValueError('rows must be "several" or "padded"')

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if isinstance(actual, str):
            shown = bool(self.raises and re.search(self.raises, actual))
        elif self.on_left and "tokens" not in actual and "padding_side" not in input["options"]:
            shown = False
        else:
            shown = self.wrong and not (
                self.spares_longest and _longest_is_wrong(input, actual, self.padded_by)
            )
        return shown and self.without(input) != input

    def without(self, input: Any) -> Any:
        if self.rows == "several":
            options = {k: v for k, v in input["options"].items() if k != "num_return_sequences"}
            return input | {"prompts": input["prompts"][:1], "options": options}
        if self.on_left and "padding_side" in input["options"]:
            return input | {"options": {k: v for k, v in input["options"].items() if k != "padding_side"}}
        shortest = min(map(len, input["prompts"]))
        options = {name: value for name, value in input["options"].items() if name not in self.padded_by}
        return input | {"prompts": [row[:shortest] for row in input["prompts"]], "options": options}


@dataclass(frozen=True)
class IgnoresSettings(Signature):
    """The next token's logits are those of the reference pass without these settings of the config."""

    name = "ignores_settings"
    kinds = ("prompt",)
    raw = True
    settings: Sequence[str]
    model: Model | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not set(self.settings) <= set(IGNORABLE):
            raise ValueError(f"settings must be among {', '.join(IGNORABLE)}")

    def for_model(self, model: Model) -> Self:
        return replace(self, model=model)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(actual, dict) and isinstance(actual["e"], float)):
            return False
        predicted, right = (
            row - np.logaddexp.reduce(row) for row in (self._logits(input), np.array(expected[-1]))
        )
        size = np.abs(predicted - right).max() / right.std()
        off_the_best = np.abs(np.sort(predicted)[:-4:-1] - predicted[actual["likeliest"]]).max() / right.std()
        # An error is shown with two digits.
        return bool(off_the_best <= SLACK and abs(actual["e"] - size) <= 0.05 * size + min(size, SLACK))

    def _logits(self, prompt: list[int]) -> Any:
        assert self.model
        folder = numpy_twin(self.model).path
        stated = read_twin_config(folder)
        config = {"rope_scaling": None} | {k: v for k, v in stated.items() if k not in self.settings}
        if "short_factor" in self.settings and "long_factor" in (scaling := config["rope_scaling"] or {}):
            config["rope_scaling"] = scaling | {"short_factor": scaling["long_factor"]}
        return Reference(folder, config).logits(prompt)[-1]


def _longest_is_wrong(batch: Any, actual: dict[str, Any], padded_by: Sequence[str]) -> bool:
    lengths = [len(row) for row in batch.get("prompts", ())]
    if not lengths or any(name in batch["options"] for name in padded_by):
        return False
    return any(lengths[row] == max(lengths) for row in actual.get("wrong", [actual.get("answer", 0)]))
