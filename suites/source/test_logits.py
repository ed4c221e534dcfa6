"""Runs a converted, quantized or merged model in its own runtime, and its source in transformers."""

import math
from collections.abc import Callable
from functools import cache
from statistics import mean
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Missing, Raised, Unsupported
from llm_conformance.adapters.roles import Checkpoint
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.weights import read_weights
from llm_conformance.harness.api import Check, Failure, Given, Loaded, Runtime, rule
from llm_conformance.suites.shared import noise
from llm_conformance.suites.shared.files.tensor_plans import bits_per_weight
from llm_conformance.suites.shared.prompt_ids import Prompt, context_length, valid_prompt_ids
from llm_conformance.suites.shared.stories import Story
from llm_conformance.suites.source.divergence import divergence, format_divergence, is_close
from llm_conformance.suites.source.pairs import Pair, pairs_of, require_weights

STEPS, TOP = 12, 50
LONG_TOKENS = 500
TIMEOUT_FACTOR = 10  # a large model on a CPU is slow, not hung
MAX_PARAMETERS_UNASKED = 2_000_000_000  # the source takes 8 GB in float32
# The keys are stored as the kinds of findings.
ADVICE_BY_CAUSE = {
    "ruined": "The model is ruined. If source.weights passes, it needs more bits.",
    "too noisy": "source.weights shows which tensors differ. If none do, compare the configs with --base.",
    "grows with the position": "The difference grows with the prompt's length, so its RoPE settings or its "
    "window are probably wrong. Compare the configs with --base.",
}


@rule(
    "source.logits",
    {"predictions": "compared prompt", "predictions of the GGUF": "compared prompt"},
    opens=Checkpoint,
)
def test_logits(
    runtime: Runtime, model: Model, files: Loaded, check: Check, open_runtime: Callable[[str], Runtime]
) -> None:
    """A conversion, quantization or merge predicts like its source, within what its precision explains."""
    for pair in pairs_of(model):
        with check.part():
            require_weights(pair)
            size = sum(math.prod(each["shape"]) for each in read_weights(pair.original).tensors.values())
            if size > MAX_PARAMETERS_UNASKED and not (pair.parameter or check.options.real_weights):
                raise Unsupported("the model is large, so it is run only with --real-weights")
            tested = runtime.open(model, Checkpoint, **({} if pair.parameter else {"gguf": True}))
            try:
                source = open_runtime("transformers").open(
                    model, Checkpoint, source=pair.parameter or "folder"
                )
            except Missing as missing:
                raise Missing(f"The source model is run in transformers, and {missing}") from None
            _compare(pair, tested, source, files, check)


def _prompts(pair: Pair, check: Check) -> tuple[list[Prompt], list[Prompt]]:
    chat, seed = bool(pair.original.chat_template), check.options.seed
    long = Story(f"{seed}:source", min(LONG_TOKENS, (context_length(pair.original) or LONG_TOKENS) * 3 // 4))
    short = [Story(f"{seed}:source:{number}", 30) for number in range(check.effort.pick(4, 8, 32))]
    return (
        [story.prompt(chat and number % 2 == 0) for number, story in enumerate(short)],
        [long.prompt(chat and number == 1, number) for number in range(check.effort.pick(2, 3, 3))],
    )


def _compare(pair: Pair, tested: Loaded, source: Loaded, files: Loaded, check: Check) -> None:
    seconds = TIMEOUT_FACTOR * check.options.timeout
    generate = source.operation(Checkpoint.greedy).using(steps=STEPS, top=TOP).within(seconds).remembered()

    def ids_and_answer(prompt: Prompt) -> tuple[list[int], Any]:
        if not (valid := valid_prompt_ids(files, pair.original, prompt)):
            raise Unsupported("the source's files do not determine the ids of a prompt")
        if isinstance(steps := generate(valid[0]), Raised):
            raise CannotJudge(f"The source model fails in transformers: {steps}")
        return valid[0], steps

    def request(case: dict[str, Any]) -> dict[str, Any]:
        ids, steps = ids_and_answer(case["prompt"])
        return {"prompt": ids, "answer": [step[0][0] for step in steps]}

    score = tested.operation(Checkpoint.scores).using(top=TOP).given(request).within(seconds).remembered()

    @cache
    def measure(index: int) -> dict[str, float]:
        output = score({"prompt": prompts[index]})
        return divergence([] if isinstance(output, Raised) else output, ids_and_answer(prompts[index])[1])

    short, long = _prompts(pair, check)
    prompts, bits = short + long, bits_per_weight(pair.model)
    groups = range(len(short)), range(len(short), len(prompts))
    short_gap, long_gap = (mean(measure(index)["gap"] for index in group) for group in groups)
    kl, agreement = (
        mean(measure(index)[name] for index in range(len(prompts))) for name in ("kl", "agreement")
    )
    normal = noise.precision_of(bits)
    summary = (
        f"KL divergence from the source {kl:.3g}, with the same top token at {agreement:.0%} of steps. "
        f"It has {bits:g} bits; with {normal.bits}, up to {normal.typical_kl:g} and at least "
        f"{normal.typical_agreement:.0%} are normal."
    )
    check.measured(f"{'The GGUF' if pair.model.is_gguf_only else pair.model.name}: {summary}")

    verdict: dict[str, Any] = {}
    if long_gap > (limit := noise.allowed_gap_far_from_start(short_gap)):
        verdict, evidence = {"cause": "grows with the position", "allowed_gap": limit}, groups[1]
    elif short_gap > normal.allowed_gap:
        cause = "ruined" if short_gap > noise.RUINED_GAP else "too noisy"
        verdict, evidence = {"cause": cause, "allowed_gap": normal.allowed_gap}, groups[0]
    worst_first = sorted(range(len(prompts)), key=lambda index: -measure(index)["gap"])

    def describe(failure: Failure) -> str:
        if failure.raised:
            return f"{failure.claim.pipeline.call} fails on the model: {failure.raised}"
        return (
            f"The model does not predict what its source does. {summary} On the worst prompt, log "
            f"probabilities differ by {failure.reported_values[1]['gap']}, where {bits:g} bits explain "
            f"{failure.input['allowed_gap']:g}. {ADVICE_BY_CAUSE[failure.input['cause']]}"
        )

    check.that(
        "predictions" if pair.parameter else "predictions of the GGUF",
        score,
        lambda case: {"steps": ids_and_answer(case["prompt"])[1]} | case,
        Given([{"prompt": prompts[i]} | (verdict if verdict and i in evidence else {}) for i in worst_first]),
        relation=is_close,
        show=lambda f: (
            {"gap": f.input["allowed_gap"]},
            {name: round(value, 2) for name, value in divergence(f.actual, f.expected["steps"]).items()},
        ),
        printed=format_divergence,
        kind=lambda f: f.input["cause"],
        explain=describe,
    )
