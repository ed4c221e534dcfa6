"""Compares a runtime's port of an architecture with transformers, and looks for the cause of a difference."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Missing, Raised, Unsupported
from llm_conformance.adapters.roles import PORT_CLAIM_LABELS, Port
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Given, Loaded, Runtime
from llm_conformance.suites.model.histories import varied_token_ids
from llm_conformance.suites.model.measure import logit_error, round_error_or_nan
from llm_conformance.suites.model.port_logits import (
    PORT_TOLERANCE,
    format_port_result,
    port_error,
    port_matches,
)
from llm_conformance.suites.model.variations import Config, neutralizations, variations
from llm_conformance.suites.model.wording import describe_logit_error

PUBLISHED, SAVED = "published", "saved"
PORT_CLAIMS = dict.fromkeys(PORT_CLAIM_LABELS, "text")
LOADS_TINY_CHECKPOINT = "loads-tiny-checkpoint"
RUNTIMES_WITH_PORTS = ("mlx-lm", "llama.cpp")
TOKENS = list(islice(varied_token_ids(), 3 * WINDOW))
MIN_EFFECT = 10 * PORT_TOLERANCE  # of a changed setting, on the logits of transformers
IGNORED, DIFFERS, MISREAD = "ignores the setting", "differs", "misreads the saved files"


def compare_with_transformers(port: Loaded, check: Check, open_runtime: Callable[[str], Runtime]) -> None:
    comparison = _Comparison(port, check, open_runtime)
    if isinstance(comparison.ported(PUBLISHED), Raised):
        if check.may_lack(LOADS_TINY_CHECKPOINT):
            # The runtime may refuse only the twin's sizes, so this is no proof that it refuses a real model.
            comparison.claim("saved form", [SAVED], warn=True)
            check.lacks(LOADS_TINY_CHECKPOINT)
        else:
            comparison.claim("published form", [PUBLISHED])
        return
    # The other claims go on without a faulty feature, so that it hides nothing.
    is_right = comparison.claim("published form", [PUBLISHED]) or comparison.switch_off_faulty_feature()
    if not port.operation(Port.logits).traits["reads_config"]:
        return  # the other claims change only config.json, which the adapter translates for it
    if is_right or isinstance(comparison.ported(SAVED), Raised):
        comparison.claim("saved form", [SAVED])
    if not is_right:
        check.skip("settings were not varied, because the logits are already wrong")
    elif names := comparison.variations_to_judge():
        comparison.claim("changed setting", names)


class _Comparison:
    """An input is PUBLISHED, SAVED or the name of a variation."""

    def __init__(self, port: Loaded, check: Check, open_runtime: Callable[[str], Runtime]) -> None:
        self.port, self.check, self._open_runtime = port, check, open_runtime
        self.config: Config = port.load.arguments["config"]
        self.switched_off: Config = {}
        self._logits = port.operation(Port.logits).remembered()
        self._original = port.operation(Port.original_logits).remembered()
        self.ported, self.original = self._logits.given(self.case), self._original.given(self.case)

    def case(self, name: str) -> dict[str, Any]:
        base = {} if name == PUBLISHED else self.switched_off
        change = base | variations(self.config | base).get(name, {})
        return {"change": change, "declared": None if name == SAVED else change, "tokens": TOKENS}

    def agree_on(self, case: dict[str, Any]) -> bool:
        return _are_equal(self._logits(case), self._original(case))

    def faulty_feature(self) -> str | None:
        """The setting without which the difference goes away."""
        for name, change in neutralizations(self.config).items():
            if self.agree_on({"change": change, "declared": change, "tokens": TOKENS}):
                return name
        return None

    def switch_off_faulty_feature(self) -> bool:
        if name := self.faulty_feature():
            self.switched_off = neutralizations(self.config)[name]
        return bool(name)

    def variations_to_judge(self) -> list[str]:
        """Those that matter in transformers. The runtime may refuse one only if it declares that."""
        if self.check.effort.pick(True, False, False):
            return []
        unchanged, names = self.original(SAVED), list[str]()
        for name in variations(self.config | self.switched_off):
            if not _has_effect(self.original(name), unchanged):
                continue
            output, capability = self.ported(name), f"loads-with-{name.replace('=', '-')}"
            is_refused = isinstance(output, Raised) and output.type not in Raised.CRASH_AND_HANG_TYPES
            if is_refused and self.check.may_lack(capability):
                self.check.lacks(capability)
            else:
                names.append(name)
        return names

    def claim(self, label: str, names: list[str], warn: bool = False) -> bool:
        return self.check.that(
            label,
            self.ported,
            self.original,
            Given(names),
            relation=port_matches,
            warn=warn,
            kind=lambda f: (
                f"{self.cause(f.input)} {f.input}" if label == "changed setting" else self.cause(f.input)
            ),
            show=lambda f: (
                {"error": PORT_TOLERANCE},
                {"cause": self.cause(f.input), "error": round_error_or_nan(port_error(f.actual, f.expected))},
            ),
            printed=format_port_result,
            explain=self.explain,
        )

    def cause(self, name: str) -> str:
        if name == SAVED:
            return MISREAD
        if name == PUBLISHED:
            return f"needs {feature}" if (feature := self.faulty_feature()) else DIFFERS
        undeclared = self._logits(self.case(name) | {"declared": self.switched_off})
        return IGNORED if _are_equal(undeclared, self.ported(name)) else DIFFERS

    def first_wrong_layer(self, name: str) -> str:
        for operation in self.port.operations(Port.layers):
            actual, expected = (
                operation(case := self.case(name)),
                self.port.operation(Port.original_layers)(case),
            )
            if not (isinstance(actual, Raised) or isinstance(expected, Raised)):
                errors = list(map(logit_error, actual, expected))
                wrong = (f"in layer {layer}" for layer, error in enumerate(errors) if error > PORT_TOLERANCE)
                return f" The difference starts {next(wrong, 'in the last layer or the head')}."
        return ""

    def third_opinion(self, name: str) -> str:
        case, model = self.case(name), self.port.model
        for other in set(RUNTIMES_WITH_PORTS) - {self.port.runtime.name}:
            with suppress(Missing, Unsupported, CannotJudge):
                logits = self._open_runtime(other).open(model, Port).operation(Port.logits)(case)
                if _are_equal(logits, self.original(name)):
                    return f" {other} agrees with transformers."
                if _are_equal(logits, self.ported(name)):
                    if self.cause(name) != DIFFERS:
                        return f" {other} has the same fault."
                    return f" {other} has the same logits, so transformers is outvoted, and may be at fault."
        return ""

    def explain(self, failure: Failure) -> str:
        name, checkpoint = failure.input, f"a {self.port.model.model_type} checkpoint"
        if failure.raised:
            form = {SAVED: "that transformers saved", PUBLISHED: "in its published form"}.get(
                name, f"with {name}"
            )
            return f"{failure.claim.pipeline.call} fails on {checkpoint} {form}: {failure.raised}"
        size, cause = describe_logit_error(failure.reported_values[1]["error"]), self.cause(name)
        if cause == MISREAD:
            return (
                f"The logits of {checkpoint} that transformers saved are wrong ({size}). They are right once "
                "config.json also has the keys of a published one, such as rope_theta."
            )
        if cause == IGNORED:
            return f"The setting {name} of {checkpoint} is ignored, so the logits are wrong ({size})."
        setting = "" if name == PUBLISHED else f" with {name}"
        summary = f"The logits of {checkpoint}{setting} differ from those of transformers ({size})."
        if name == PUBLISHED and (feature := self.faulty_feature()):
            summary += f" They agree once {feature} has no effect."
        return summary + self.first_wrong_layer(name) + self.third_opinion(name)


def _has_effect(changed: Any, unchanged: Any) -> bool:
    if isinstance(changed, Raised):
        return False
    return changed.shape != unchanged.shape or MIN_EFFECT < port_error(changed, unchanged) < float("inf")


def _are_equal(actual: Any, expected: Any) -> bool:
    return not (isinstance(actual, Raised) or isinstance(expected, Raised)) and port_matches(actual, expected)
