"""Compares a server's predictions with a reference, and tells noise from faults by their shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, Runtime, rule
from llm_conformance.suites.deployment.greedy import GREEDY_CLAIMS, check_best_token
from llm_conformance.suites.deployment.lengths import LENGTH_CLAIMS, check_prompt_lengths
from llm_conformance.suites.deployment.recording import Case, record
from llm_conformance.suites.shared import noise
from llm_conformance.suites.shared.prompt_ids import valid_lengths
from llm_conformance.suites.shared.server import predictions
from llm_conformance.suites.shared.server.real_model import RealEndpoint, real_endpoints
from llm_conformance.suites.shared.server.scripted_model import request_explainer

# The longest prompt of each group, in characters.
OPENING, SHORT, MEDIUM = 20, 400, 4000
OTHER_PROTOCOL = NotJudged("other-protocol", "this prompt was recorded for the other endpoint")
GROWS = "grows with the position"
# The keys are stored as the kinds of findings.
ADVICE_BY_CAUSE = {
    GROWS: "The difference grows with the prompt's length, so the server's RoPE settings "
    "(base or scaling) are probably wrong. A sliding window, hidden truncation or attention weights that "
    "were converted in the wrong order would look the same.",
    "only in chats": "Text completions are right, so the server probably uses another chat template.",
    "another model": "The predictions are unrelated, so the server probably runs another model, or broken "
    "weights.",
    "too noisy": "That is more than its precision explains. The weights may be damaged, further quantized "
    "or from another fine-tune, or the KV cache may have fewer than 8 bits.",
}


@dataclass(frozen=True)
class _Measurement:
    case: Case
    output: dict[str, Any]

    @property
    def gap(self) -> float:
        return predictions.gap(self.output, self.case)

    @property
    def characters(self) -> int:
        prompt = self.case["prompt"]
        return len(prompt if isinstance(prompt, str) else prompt[0]["content"])


@dataclass(frozen=True)
class _Diagnosis:
    cause: str = ""  # empty if there is only noise
    allowed_gap: float = 0
    evidence: tuple[_Measurement, ...] = ()  # the group whose mean gap is too large


@rule("serve.reference", {"predictions": "recorded case"} | LENGTH_CLAIMS | GREEDY_CLAIMS, real_model=True)
def test_reference(
    server: Loaded,
    files: Loaded,
    model: Model,
    check: Check,
    reference: list[Case] | None,
    open_runtime: Callable[[str], Runtime],
) -> None:
    """A real model's log probabilities match the reference, within what its precision explains."""
    if reference is None and check.options.real_weights:
        reference = record(open_runtime("transformers"), files, model)
    cases = reference or []
    _raise_if_for_another_model(cases, files, model)
    endpoints = real_endpoints(server, files, check, ["chat", "completions"])
    pipelines = {endpoint: _pipeline(endpoint) for endpoint in endpoints}
    measured = {endpoint: _measure(endpoint, pipelines[endpoint], cases, check) for endpoint in endpoints}
    diagnosis = _diagnose(measured, model, check)
    for endpoint, own in measured.items():
        _check_predictions(check, endpoint, pipelines[endpoint], own, diagnosis)
    if reference is None:
        raise Unsupported("there is no reference to compare with: pass --real-weights or --reference")


def _raise_if_for_another_model(cases: list[Case], files: Loaded, model: Model) -> None:
    for case in cases:
        if isinstance(case["prompt"], str) and case["prompt_tokens"] is not None:
            lengths = valid_lengths(files, model, case["prompt"])
            if lengths and abs(case["prompt_tokens"] - lengths[0]) > 1:
                raise CannotJudge(
                    f"The reference was recorded with another tokenizer than that of {model.name}."
                )


def _pipeline(endpoint: RealEndpoint) -> Pipeline:
    """It remembers its outputs by request, since a case is sent before its allowed gap is known."""
    request = endpoint.operation.given(
        lambda case: endpoint.request_with_logprobs(case["prompt"], len(case["steps"]))
    )
    return request.then(predictions.prediction).remembered()


def _measure(
    endpoint: RealEndpoint, pipeline: Pipeline, cases: list[Case], check: Check
) -> list[_Measurement]:
    """Only the cases whose prompt arrived as it was recorded.

    A wrong count or a forced sampler is reported.
    """
    files, model = endpoint.files, endpoint.server.model
    measurements, miscounted = [], []
    for case in cases:
        if isinstance(case["prompt"], list) != endpoint.chat:
            continue
        if isinstance(output := pipeline(case), Raised):
            check.skip(f"a prompt was not compared, because the request failed ({output.message[:120]})")
        elif output["prompt_tokens"] is None or case["prompt_tokens"] in (None, output["prompt_tokens"]):
            measurements.append(_Measurement(case, output))
        elif output["prompt_tokens"] in valid_lengths(files, model, case["prompt"]):
            check.skip("chats were not compared, because the server sets the template's options differently")
        else:
            miscounted.append(case["prompt"])
    check_prompt_lengths(check, endpoint, miscounted[:1])
    if endpoint.has_logprobs:
        forced = [each.case["prompt"] for each in measurements if predictions.passed_over(each.output)]
        check_best_token(check, endpoint, forced[:1])
    elif measurements:
        check.skip(
            f"through {endpoint.protocol}, only tokens were compared, because the server gives no logprobs. "
            "That misses a forced sampler and small errors"
        )
    return measurements


def _mean_gap(measurements: list[_Measurement]) -> float:
    return mean([each.gap for each in measurements] or [0])


def _diagnose(measured: dict[RealEndpoint, list[_Measurement]], model: Model, check: Check) -> _Diagnosis:
    """A single prompt's gap varies too much, so only the means of groups are judged."""
    everything = [each for own in measured.values() for each in own]
    openings, short, medium, long = (
        [each for each in everything if least < each.characters <= most]
        for least, most in pairwise([0, OPENING, SHORT, MEDIUM, math.inf])
    )
    if not short:
        return _Diagnosis()
    bits = next(iter(measured)).deployment.bits_per_weight
    has_logprobs = all(each.output["steps"] for each in everything)
    # A date in the prompt is no longer the recorded one. A token that lost a near tie counts for much more.
    is_exact = has_logprobs and "strftime" not in str(model.chat_template)
    allowed = noise.precision_of(bits if is_exact or (bits or 4) < 4 else None).allowed_gap
    short_gap, long_gap = _mean_gap(short), max(_mean_gap(medium), _mean_gap(long))
    stated = f", and the server's have {bits:g} bits" if bits else ""
    level = f"{noise.describe_noise(short_gap)}{stated}" if is_exact else "a rough figure"
    check.measured(
        f"Distance from the reference: log probabilities differ by {short_gap:.2f} after short prompts "
        f"({level})" + (f", and by {long_gap:.2f} after long ones." if medium or long else ".")
    )
    chats = [each for each in short if isinstance(each.case["prompt"], list)]
    texts = [each for each in short if each not in chats]
    are_texts_right = texts and _mean_gap(texts) <= allowed
    if are_texts_right and _mean_gap(chats) > (limit := max(allowed / 2, 3 * _mean_gap(texts) + 0.1)):
        return _Diagnosis("only in chats", round(limit, 2), tuple(chats))
    if has_logprobs and short_gap > allowed and openings and _mean_gap(openings) < short_gap / 4:
        return _Diagnosis(GROWS, allowed, tuple(short))
    if short_gap > noise.UNRELATED_GAP:
        return _Diagnosis("another model", allowed, tuple(short))
    limit = max(noise.allowed_gap_far_from_start(short_gap), 0 if has_logprobs else allowed)
    for group in (medium, long):
        if _mean_gap(group) > limit:
            return _Diagnosis(GROWS, limit, tuple(group))
    if short_gap > allowed:
        return _Diagnosis("too noisy", allowed, tuple(short))
    return _Diagnosis()


def _check_predictions(
    check: Check, endpoint: RealEndpoint, pipeline: Pipeline, own: list[_Measurement], diagnosis: _Diagnosis
) -> None:
    """Each input has all that `replay` needs. The shortest prompt that fails comes first, and is reported."""

    def as_input(measurement: _Measurement) -> Case:
        is_evidence = measurement in diagnosis.evidence
        finding = {"allowed_gap": diagnosis.allowed_gap, "cause": diagnosis.cause} if is_evidence else {}
        return {"prompt": measurement.case["prompt"], **finding, "steps": measurement.case["steps"]}

    def describe(failure: Failure) -> str:
        case, gap = failure.input, predictions.gap(failure.actual, failure.input)
        count = failure.actual["prompt_tokens"]
        prompt = f"a prompt of {count} tokens" if count else "this prompt"
        return (
            f"After {prompt}, the server's log probabilities differ from the reference's by {gap:.2f} on "
            f"average, where noise explains {case['allowed_gap']:.2f}. {ADVICE_BY_CAUSE[case['cause']]}"
        )

    check.that(
        "predictions",
        pipeline,
        lambda case: case if isinstance(case["prompt"], list) == endpoint.chat else OTHER_PROTOCOL,
        Given([as_input(each) for each in sorted(own, key=lambda each: each.characters)]),
        relation=predictions.is_close,
        show=lambda f: (
            {"tokens": [step["token"] for step in f.input["steps"]]},
            {"text": f.actual["text"], "gap": round(predictions.gap(f.actual, f.input), 2)},
        ),
        kind=lambda f: f.input["cause"],
        explain=request_explainer(lambda _: "", describe),
    )
