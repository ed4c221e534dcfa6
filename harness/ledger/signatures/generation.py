"""Signatures of generation faults.

In a failure's `actual` value, `answer` is the index of the first wrong output, `wrong` lists the indices of
all wrong outputs, `e` is the logit error, and `likeliest` lists the most likely ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import ReferenceModel
from llm_conformance.harness.inputs import INPUT_KEYS_HOLDING_RUNTIME_OPTIONS
from llm_conformance.harness.ledger.signatures import Signature

CONFIG_KEYS_A_RUNTIME_MAY_IGNORE = (
    "sliding_window",
    "rope_scaling",
    "short_factor",
    "partial_rotary_factor",
    "attention_bias",
    "mlp_bias",
)
FLOAT16_LOGIT_TOLERANCE = 0.03  # in standard deviations of the logits


@dataclass(frozen=True)
class NeedsGenerationOptions(Signature):
    """The fault needs one of the options in `any_of`, together with all of those in `all_of`.

    An item of `any_of` may include a value, as in "prefill_chunk_size=1".
    """

    name = "with_options"
    accepted_input_kinds = ("session", "batch", "penalty", "arrivals", "speeches", "attention steps")
    any_of: Sequence[str]
    all_of: Sequence[str] = ()
    warm: bool = False  # the fault needs a cache hit, so the first request must be correct
    raises: str = ""  # a regex for the exception, if the fault can raise one
    wrong: bool = True  # whether a wrong result matches
    from_step: int | None = None  # the generation step at which the output must first be wrong
    spares_longest: bool = False  # only the padded rows of a batch may be wrong

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without_trigger(input) == input:
            return False
        if isinstance(actual, str):
            if self.warm and len(input.get("requests", ())) == 1:
                return False
            return bool(self.raises and re.search(self.raises, actual))
        if not self.wrong:
            return False
        if not isinstance(actual, dict):  # such as the list of ids whose logits a penalty changed
            return True
        if self.warm and not actual.get("answer"):
            return False
        if self.from_step not in (None, actual.get("step")):
            return False
        return not (self.spares_longest and _unpadded_row_is_wrong(input, actual, ["pad_to_multiple_of"]))

    def without_trigger(self, input: Any) -> Any:
        groups = [group for group in INPUT_KEYS_HOLDING_RUNTIME_OPTIONS if group in input]
        if not all(any(name in input[group] for group in groups) for name in self.all_of):
            return input
        return input | {
            group: {k: v for k, v in input[group].items() if not {k, f"{k}={v}"} & set(self.any_of)}
            for group in groups
        }


@dataclass(frozen=True)
class WholePromptCached(Signature):
    """A server raises because the whole prompt is cached, which leaves no token to run.

    The server keeps a cache for each prompt plus its completion. If the cache cannot be trimmed, it also
    keeps the state from before the prompt's last token.
    """

    name = "whole_prompt_cached"
    accepted_input_kinds = ("session",)
    needs_full_reference_output = True
    raises: str

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(actual, str) and re.search(self.raises, actual) and isinstance(expected, list)):
            return False
        # Use the prompts of the cold run, since the ids that a request adds may equal the generated ones.
        return any(
            later["prompt"] in (earlier["prompt"] + earlier["tokens"], earlier["prompt"][:-1])
            for earlier, later in combinations(expected, 2)
        )

    def without_trigger(self, input: Any) -> Any:
        one_more_token = {"add": input["requests"][0]["add"][:1]}
        fully_cached_drops = (0, input["generate"] + 1)
        requests = []
        for request in input["requests"]:
            is_fully_cached = not request["add"] and request.get("drop", 0) in fully_cached_drops
            requests.append(request | one_more_token if is_fully_cached else request)
        return input | {"requests": requests}


@dataclass(frozen=True)
class NeedsBatchedInput(Signature):
    """The fault needs a batch with "several" rows, or with "padded" rows."""

    name = "in_batch"
    accepted_input_kinds = ("batch",)
    rows: str
    padded_by: Sequence[str] = ("pad_to_multiple_of",)  # options that pad even rows of equal length
    raises: str = ""  # a regex for the exception, if the fault can raise one
    wrong: bool = True  # whether a wrong result matches
    spares_longest: bool = False  # only padded rows may be wrong
    on_left: bool = False  # needs left padding: generation, or a forward pass with `padding_side`

    def __post_init__(self) -> None:
        re.compile(self.raises)
        if self.rows not in ("several", "padded"):
            raise ValueError('rows must be "several" or "padded"')

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without_trigger(input) == input:
            return False
        if isinstance(actual, str):
            return bool(self.raises and re.search(self.raises, actual))
        if self.on_left and "tokens" not in actual and "padding_side" not in input["options"]:
            return False
        return self.wrong and not (
            self.spares_longest and _unpadded_row_is_wrong(input, actual, self.padded_by)
        )

    def without_trigger(self, input: Any) -> Any:
        if self.rows == "several":
            options = {k: v for k, v in input["options"].items() if k != "num_return_sequences"}
            return input | {"prompts": input["prompts"][:1], "options": options}
        if self.on_left and "padding_side" in input["options"]:
            return input | {"options": {k: v for k, v in input["options"].items() if k != "padding_side"}}
        shortest = min(map(len, input["prompts"]))
        options = {name: value for name, value in input["options"].items() if name not in self.padded_by}
        return input | {"prompts": [row[:shortest] for row in input["prompts"]], "options": options}


@dataclass(frozen=True)
class IgnoresConfigSettings(Signature):
    """The next-token logits are what the reference model gives if these config settings are removed."""

    name = "ignores_settings"
    accepted_input_kinds = ("prompt",)
    needs_full_reference_output = True
    settings: Sequence[str]
    model: Model | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not set(self.settings) <= set(CONFIG_KEYS_A_RUNTIME_MAY_IGNORE):
            raise ValueError(
                "in an ignores_settings ledger signature, each item of settings must be one of "
                f"{', '.join(CONFIG_KEYS_A_RUNTIME_MAY_IGNORE)}"
            )

    def for_model(self, model: Model) -> Self:
        return replace(self, model=model)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(actual, dict) and isinstance(actual["e"], float)):
            return False
        predicted, correct = (
            row - np.logaddexp.reduce(row)
            for row in (self._logits_without_settings(input), np.array(expected[-1]))
        )
        predicted_error = np.abs(predicted - correct).max() / correct.std()
        top_three = np.sort(predicted)[:-4:-1]
        ranking_error = np.abs(top_three - predicted[actual["likeliest"]]).max() / correct.std()
        # The reported error is rounded to two digits.
        allowed_difference = 0.05 * predicted_error + min(predicted_error, FLOAT16_LOGIT_TOLERANCE)
        return bool(
            ranking_error <= FLOAT16_LOGIT_TOLERANCE
            and abs(actual["e"] - predicted_error) <= allowed_difference
        )

    def _logits_without_settings(self, prompt: list[int]) -> Any:
        assert self.model
        folder = numpy_twin(self.model).path
        twin_config = read_twin_config(folder)
        config = {"rope_scaling": None} | {k: v for k, v in twin_config.items() if k not in self.settings}
        if "short_factor" in self.settings and "long_factor" in (scaling := config["rope_scaling"] or {}):
            config["rope_scaling"] = scaling | {"short_factor": scaling["long_factor"]}
        return ReferenceModel(folder, config).logits(prompt)[-1]


def _unpadded_row_is_wrong(batch: Any, actual: dict[str, Any], padded_by: Sequence[str]) -> bool:
    lengths = [len(row) for row in batch.get("prompts", ())]
    if not lengths or any(name in batch["options"] for name in padded_by):
        return False
    return any(lengths[row] == max(lengths) for row in actual.get("wrong", [actual.get("answer", 0)]))
