"""Holds each tensor of a conversion, a quantization or a merge against its source."""

import math
import re
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats.lora import lora_updates, strip_model_prefix
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, NotJudged, Runtime, Sweep, rule
from llm_conformance.suites.shared.files import tensor_plans
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.tensor_names import map_base_tensor_names_to_model
from llm_conformance.suites.shared.files.tensor_plans import LAYOUTS, ROUNDING, Plan, allowed_distance
from llm_conformance.suites.source.pairs import Pair, pairs_of, require_weights
from llm_conformance.suites.source.tolerance import is_within_precision, update_is_applied

UNKNOWN_LAYOUT = NotJudged(
    "unknown-layout", "the converter rearranges this tensor in a way that is not known here"
)
UNKNOWN_UPDATE = NotJudged(
    "unknown-update", "the adapter changes this tensor in a way that is not known here"
)
MAX_NAMES_SHOWN = 3
SUM_ERROR = 0.005  # relative, of a residual that is the difference of two float32 sums
MIN_SURVIVING_UPDATE = 0.5  # if rounding leaves more of it, that is only a warning
# The keys are stored as the kinds of findings. A text continues "The tensors A, B and 5 more".
PROBLEM_BY_CAUSE = {
    "missing": "are missing, or have another shape than in the source. Convert or merge the model again.",
    "not finite": "contain NaN or infinity. The source's values may be too large for {type}: use bfloat16.",
    "zeroed": "are all zero. They were lost in saving or converting, so repeat that step.",
    "not merged": "are the base model's, without the adapter's update. Merge the adapter before you save "
    "the model.",
    "lost to rounding": "have only {applied:.0%} of the adapter's update, which is smaller than a step of "
    "{type}. Merge into a base of higher precision, and quantize afterwards.",
    "wrong scale": "have {applied:.3g} times the adapter's update. Check the alpha and rank that the merge "
    "used, and that it ran only once.",
    "not permuted": "are in the source's order, but llama.cpp needs the rows of each head permuted. "
    "Convert the model with convert_hf_to_gguf.py.",
    "permuted": "have the rows of each head permuted, which this format and architecture do not expect.",
    "transposed": "are transposed.",
    "off by one": "differ from the right values by 1. Converters add 1 to Gemma's norms, exactly once.",
    "scaled": "are {slope:.3g} times the source's.",
    "damaged rows": "are right on the whole, but have damaged rows, such as row {row:,} of the first.",
    "differs": "differ from the source's by {distance:.2%} of their norm, where {type} explains "
    "{allowed:.2%}. Check that the source is the model that this one came from.",
}


@rule("source.weights", files=True)
def test_weights(runtime: Runtime, model: Model, check: Check) -> None:
    """Each tensor of a conversion, quantization or merge is its source's, within its precision."""
    for pair in pairs_of(model):
        with check.part():
            require_weights(pair)
            _TensorComparison(runtime, model, pair, check).state_claim()


class _TensorComparison:
    def __init__(self, runtime: Runtime, model: Model, pair: Pair, check: Check) -> None:
        def open_files(side: Model, parameter: str) -> ModelFiles:
            return ModelFiles(runtime.open(model, Files, **({parameter: True} if parameter else {})), side)

        self.check, self.pair = check, pair
        self.files = open_files(pair.model, "" if pair.parameter else "gguf")
        self.source = open_files(pair.original, pair.parameter)
        self.adapter = open_files(pair.adapter, "source") if pair.adapter else None
        if self.source.is_gguf and not self.files.is_gguf:
            raise Unsupported("safetensors weights cannot be compared with a GGUF source")
        for side in (pair.model, pair.original):
            if "quant_method" in (side.config.get("quantization_config") or {}):
                raise Unsupported(
                    "GPTQ, AWQ and FP8 change weights on purpose, so only source.logits applies"
                )
        self._updates = lora_updates(pair.adapter.folder.path) if pair.adapter and pair.adapter.folder else {}
        self._stacked = tensor_plans.stacked_experts(self.files, self.source)
        self._names = map_base_tensor_names_to_model(self.files, self.source)
        self._names |= {name: stack for name, (stack, _) in self._stacked.items()}
        folders = {"source": pair.original.folder or pair.original.gguf}
        folders |= {"adapter": pair.adapter.folder} if pair.adapter else {}
        self._measure = self.files.operation(Files.distance).using(**folders).remembered()
        self._layouts: dict[str, str | None] = {}  # by the tensor's name without its numbers

    def state_claim(self) -> None:
        if unused := self._updates.keys() - set(map(strip_model_prefix, self._names)):
            self.check.skip(
                f"{len(unused)} of the adapter's tensors, such as {min(unused)}, match none of the base"
            )
        claim(
            self.check,
            self.files.claim_label_for_folder_or_gguf("tensors"),
            self._measure.given(self._plan),
            self._expected,
            Sweep(lambda: list(self._names), batch=256),
            self._describe,
            relation=is_within_precision,
            kind=lambda failure: self._cause(failure.input),
            show=lambda failure: (
                failure.expected,
                {"cause": self._cause(failure.input)} | _rounded(failure.actual),
            ),
            warn=lambda failure: (
                not failure.raised
                and self._cause(failure.input) == "lost to rounding"
                and failure.actual["applied"] > MIN_SURVIVING_UPDATE
            ),
        )

    def _plan(self, name: str, layout: str | None = None) -> Plan:
        """Its `tensor` is None if the model has none of a fitting shape."""
        if self._names.get(name) not in self.files.weights.tensors:
            return {"tensor": None}
        tensor = tensor_plans.describe_tensor(self.files, self._names[name])
        update = self._updates.get(strip_model_prefix(name), {})
        if self.adapter and "replacement" in update:
            source = tensor_plans.describe_tensor(self.adapter, update["replacement"])
        else:
            source = tensor_plans.describe_tensor(self.source, name)
        if name in self._stacked:
            tensor |= {"shape": tensor["shape"][1:], "first_row": self._stacked[name][1] * tensor["shape"][1]}
        tensor["is_vocabulary"] = name in (self.source.weights.embedding, self.source.weights.head)
        layout = layout or self._layout(name) or "same"
        plan = tensor_plans.make_plan(tensor, source, layout, self.source.model.text_config)
        if plan is None or (layout == "transposed" and "a" in update):
            return {"tensor": None}
        return plan | {"update": update, "stride": self.check.effort.pick(8, 1, 1)}

    def _layout(self, name: str) -> str | None:
        """For an unknown architecture, a layout is accepted if it fits one of the first tensors of that
        kind.
        """
        if known := tensor_plans.known_layout(self.files, self.source, name):
            return known
        if (kind := re.sub(r"\d+", "N", name)) not in self._layouts:
            alike = [other for other in self._names if re.sub(r"\d+", "N", other) == kind][:2]
            fitting = (layout for other in alike for layout in LAYOUTS if self._fits(other, layout))
            self._layouts[kind] = next(fitting, None)
        return self._layouts[kind]

    def _fits(self, name: str, layout: str) -> bool:
        if (plan := self._plan(name, layout))["tensor"] is None or isinstance(
            actual := self._measure(plan), Raised
        ):
            return False
        return bool(min(actual["distance"], actual.get("unexplained", math.inf)) <= self._allowed(plan))

    @cached_property
    def _coarsest_rounding(self) -> float:
        """A tensor that is stored exactly may have passed through the type of the others, or of the base."""
        sides = [self.files, *([self.source] if self.adapter else [])]
        types = {tensor["dtype"] for side in sides for tensor in side.weights.tensors.values()}
        if self.files.is_gguf and types - {0}:  # all but F32: its converter may have read bfloat16
            types.add("BF16" if types - {0, 1} or self.adapter else "F16")
        return max(ROUNDING.get(name, 0) for name in types)

    def _allowed(self, plan: Plan) -> float:
        return max(allowed_distance(plan["tensor"]), self._coarsest_rounding)

    def _expected(self, name: str) -> Any:
        if name not in self._names or self._layout(name) is None:
            return UNKNOWN_LAYOUT
        update = self._updates.get(strip_model_prefix(name), {})
        if "partial" in update or ("a" in update) != ("b" in update) or (update and name in self._stacked):
            return UNKNOWN_UPDATE
        return {"distance": self._allowed(plan)} if (plan := self._plan(name))["tensor"] else {"distance": 0}

    def _cause(self, name: str) -> str:
        actual, plan = self._measure(self._plan(name)), self._plan(name)
        if plan["tensor"] is None:
            return "transposed" if self._fits(name, "transposed") else "missing"
        allowed = self._allowed(plan)
        if not math.isfinite(actual["distance"]):
            return "not finite"
        if abs(actual["slope"]) < 1e-3 and abs(actual["distance"] - 1) < 1e-3:
            return "zeroed"
        if (
            not update_is_applied(actual)
            and actual["unexplained"] <= allowed + SUM_ERROR * actual["distance"]
        ):
            return self._cause_of_wrong_update(actual, plan)
        if actual["distance"] <= allowed:
            return "damaged rows"
        for layout in LAYOUTS[:4]:
            if layout != plan["layout"] and self._fits(name, layout):
                if "plus one" in (layout, plan["layout"]):
                    return "off by one"
                return "not permuted" if layout == "same" else layout
        residual = math.sqrt(max(0, actual["distance"] ** 2 - (actual["slope"] - 1) ** 2))
        if residual <= (allowed + SUM_ERROR) * abs(actual["slope"]) and abs(actual["slope"] - 1) > allowed:
            return "scaled"
        is_local = actual["row_distance"] > 3 * actual["distance"] > 0
        return "damaged rows" if is_local and actual["row_distance"] > 0.5 else "differs"

    def _cause_of_wrong_update(self, actual: dict[str, Any], plan: Plan) -> str:
        """Rounding loses an update that is small beside a step, if the base's values already lie on the
        steps.
        """
        is_small = actual["update_size"] < self._allowed(plan)
        is_float = plan["tensor"]["type"] in ROUNDING
        if abs(actual["applied"]) <= 0.01 + 3 * actual["applied_noise"] and (
            (is_float and actual["update_size"] > self._allowed(plan) / 100)
            or plan["source"]["type"] in ROUNDING
        ):
            return "not merged"
        if actual["is_base"] and not is_float:
            return "not merged"
        return "lost to rounding" if is_small and actual["applied"] < 1 else "wrong scale"

    def _describe(self, failure: Failure) -> str:
        def has_same_cause(name: str) -> bool:
            if isinstance(expected := self._expected(name), NotJudged):
                return False
            actual = self._measure(self._plan(name))
            return not (isinstance(actual, Raised) or is_within_precision(actual, expected)) and (
                self._cause(name) == failure.kind
            )

        others = [name for name in self._names if name != failure.input and has_same_cause(name)]
        names = list(dict.fromkeys(self._names[name] for name in [failure.input, *others]))
        listed = ", ".join(names[:MAX_NAMES_SHOWN])
        if len(names) > MAX_NAMES_SHOWN:
            listed += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
        tensor = self._plan(failure.input)["tensor"] or {}
        values = failure.actual | {"type": tensor.get("type"), "allowed": failure.expected["distance"]}
        where = "In the GGUF, these" if self.files.is_gguf else "These"
        problem, _, advice = PROBLEM_BY_CAUSE[failure.kind].format(**values).removesuffix(".").partition(". ")
        return f"{where} tensors {problem}: {listed}. {advice}{'.' if advice else ''}".rstrip()


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    shown = ("distance", "row_distance", "applied")
    return {key: float(f"{values[key]:.3g}") for key in shown if key in values}
