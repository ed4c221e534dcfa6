"""A real model's predictions must not depend on how the server came to compute them."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, rule
from llm_conformance.suites.deployment.greedy import GREEDY_CLAIMS, check_best_token
from llm_conformance.suites.shared.prompt_ids import context_length
from llm_conformance.suites.shared.server import predictions
from llm_conformance.suites.shared.server.real_model import RealEndpoint, real_endpoints
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.stories import Story

SHORT, LONG = 45, 600  # tokens. Servers process a long prompt in several batches
STEPS = 12
# Quantized kernels round differently for each batch size, which repeating a request does not show.
MIN_ALLOWED_GAP = 0.35
MAX_NOISE = 0.5
NOISE_FACTOR = 3
NOT_CONFIRMED = NotJudged("near-tie", "the predictions differed once, but not on further prompts")
WHAT_DIFFERS = {
    "repeated": "when the same request is repeated, so it probably forces sampling",
    "cached": "with a warm prompt cache than with a cold one",
    "under load": "beside concurrent requests than alone",
    "longer limit": "if max_tokens is larger",
    "given as a prompt": "after tokens in the prompt than after generating the same tokens",
}


class _Comparison:
    """One claim. Its input is the length of a prompt, whose text is new in each run.

    The texts are not seeded, since those of an earlier run may still be in the server's cache.
    """

    def __init__(self, label: str, endpoint: RealEndpoint) -> None:
        self.label, self.endpoint = label, endpoint
        self._seeds: dict[int, float] = defaultdict(random.SystemRandom().random)
        self.reference = endpoint.operation.given(self.request).then(predictions.prediction)

    def prompt(self, size: int, question: int = 0) -> Any:
        return Story(self._seeds[size], size).prompt(self.endpoint.chat, question)

    def request(self, size: int, question: int = 0, max_tokens: int = STEPS) -> Body:
        return self.endpoint.request_with_logprobs(self.prompt(size, question), max_tokens)

    def uncached(self, request: Body) -> Body:
        return request | {"native": dict(self.endpoint.deployment.uncached_fields)}

    def send(self, requests: Callable[[int], list[Body]], keep: list[int], at_once: bool = False) -> Pipeline:
        operation = self.endpoint.server.operation(Server.at_once if at_once else Server.in_turn)
        return operation.given(requests).then(predictions.predictions, keep=keep)

    def check(
        self,
        check: Check,
        tested: Pipeline,
        sizes: list[int],
        allowed: float,
        can_compare: Callable[[int], Any] = lambda _: True,
    ) -> bool:
        has_logprobs = self.endpoint.has_logprobs

        def differs(size: int) -> bool:
            if not can_compare(size):
                return False
            expected, actual = self.reference(size), tested(size)
            failed = isinstance(expected, Raised) or isinstance(actual, Raised)
            return failed or not predictions.all_close(actual, expected, allowed)

        def excuse(failure: Failure) -> NotJudged | None:
            """Any near tie changes the text, so without log probabilities it takes more evidence."""
            retries = (differs(failure.input + 3 + number) for number in range(2 if has_logprobs else 4))
            return None if failure.raised or (any if has_logprobs else all)(retries) else NOT_CONFIRMED

        def worst(failure: Failure) -> tuple[float, str]:
            return max(
                (predictions.gap_between(each, failure.expected), each["text"]) for each in failure.actual
            )

        def describe(failure: Failure) -> str:
            (gap, text), expected = worst(failure), failure.expected["text"]
            summary = f"The server predicts differently {WHAT_DIFFERS[self.label]}."
            if has_logprobs:
                summary += (
                    f" Log probabilities differ by {gap:.2f} on average, and noise explains {allowed:.2f}."
                )
            if not text.startswith(expected):
                summary += f" It answered {text[:50]!r} instead of {expected[:50]!r}."
            return summary

        return check.that(
            self.label,
            tested,
            self.reference,
            Given(list(filter(can_compare, sizes))),
            relation=partial(predictions.all_close, allowed=allowed),
            excuse=excuse,
            show=lambda f: ({"gap": allowed}, {"gap": round(worst(f)[0], 2)}),
            explain=request_explainer(lambda f: f"The prompt had about {f.input} tokens.", describe),
        )


@rule("serve.consistency", dict.fromkeys(WHAT_DIFFERS, "token count") | GREEDY_CLAIMS, real_model=True)
def test_consistency(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A real model's log probabilities are the same cached and cold, alone and under load, and generated and
    given as a prompt. At temperature 0, the chosen token is the server's own best.
    """
    if not (endpoints := real_endpoints(server, files, check)):
        return
    # The protocols share one engine, so one of them is enough.
    endpoint = next((each for each in endpoints[:2] if each.has_logprobs), endpoints[0])
    if endpoint.has_logprobs:
        stories = [Story(f"{check.options.seed}:greedy:{number}", SHORT) for number in range(3)]
        check_best_token(check, endpoint, [*(story.prompt(endpoint.chat) for story in stories), "Say hello."])
    else:
        check.lacks("logprobs")
    if (allowed := _measure_noise(_Comparison("repeated", endpoint), check)) is None:
        return

    sizes = [SHORT, min(LONG, (context_length(model) or LONG) // 2)]
    if isinstance(_Comparison("", endpoint).reference(sizes[1]), Raised):
        check.skip("long prompts were not compared, because the server refuses them")
        sizes = [SHORT]
    # The first request leaves a cache that has to be cut back for the second. The third finds all of it.
    cached = _Comparison("cached", endpoint)
    warm = cached.send(lambda size: [cached.request(size, question) for question in (1, 0, 0)], keep=[1, 2])
    cached.check(check, warm, sizes, allowed)
    sizes = sizes[: check.effort.pick(1, 2, 2)]
    limit = _Comparison("longer limit", endpoint)
    limit.check(check, limit.send(lambda size: [limit.request(size, 0, 3 * STEPS)], [0]), [SHORT], allowed)
    _check_under_load(_Comparison("under load", endpoint), check, sizes, allowed)
    if completions := next((each for each in endpoints if not each.chat and each.has_logprobs), None):
        _check_given_as_prompt(_Comparison("given as a prompt", completions), check, sizes, allowed)
    elif endpoint.has_logprobs:
        check.skip("generated tokens were not compared with a prompt, which needs completions with logprobs")


def _measure_noise(repeated: _Comparison, check: Check) -> float | None:
    """Returns the gap that other comparisons may have, or None if repeated requests already disagree."""
    twice = repeated.endpoint.server.operation(Server.in_turn).given(
        lambda size: [repeated.request(size)] * 2
    )
    repeated.reference = twice.then(predictions.last_prediction).remembered()  # both sides have a warm cache
    again, sizes = (
        repeated.send(lambda size: [repeated.request(size)], [0]).remembered(),
        [SHORT, SHORT + 1, SHORT + 2],
    )
    gaps = [0.0]
    for size in sizes:
        expected, actual = repeated.reference(size), again(size)
        if not (isinstance(expected, Raised) or isinstance(actual, Raised)):
            gaps.append(predictions.gap_between(actual[0], expected))
    if not repeated.check(check, again, sizes, MAX_NOISE):
        check.skip("nothing else was compared, because repeated requests already disagree")
        return None
    if not repeated.endpoint.has_logprobs:
        return MAX_NOISE
    noise = statistics.median_high(gaps)
    check.measured(f"Repeatability: the log probabilities of identical requests differ by {noise:.3f}.")
    return max(MIN_ALLOWED_GAP, round(NOISE_FACTOR * noise, 2))


def _check_under_load(comparison: _Comparison, check: Check, sizes: list[int], allowed: float) -> None:
    def requests(size: int) -> list[Body]:
        """The others have other lengths, and are sent before and after the one that is compared."""
        first, *others = (comparison.request(other, 0, 2 * STEPS) for other in (20, 70, 100))
        return [first, comparison.uncached(comparison.request(size)), *others]

    comparison.check(check, comparison.send(requests, keep=[1], at_once=True), sizes, allowed)


def _check_given_as_prompt(comparison: _Comparison, check: Check, sizes: list[int], allowed: float) -> None:
    endpoint, oracle = comparison.endpoint, oracle_of(comparison.endpoint.server.model)
    generate = endpoint.operation.given(lambda size: comparison.request(size, 0, 2 * STEPS))
    comparison.reference = generate.then(predictions.prediction, skip=STEPS).remembered()

    def with_generated_tokens(size: int) -> str | None:
        """None unless the tokenizer splits the generated text as the model did."""
        prompt, output = comparison.prompt(size), comparison.reference(size)
        if isinstance(output, Raised) or not output["steps"]:
            return None
        start = len(oracle.encode(prompt) or [])
        for space in ("", " "):  # a server may drop the leading space
            ids = (oracle.encode(prompt + space + output["text"]) or [])[start : start + STEPS]
            if [predictions.token_key(oracle.vocabulary.token_text(id)) for id in ids] == output["skipped"]:
                return str(prompt + oracle.vocabulary.to_bytes(ids).decode(errors="replace"))
        return None

    def requests(size: int) -> list[Body]:
        prompt = with_generated_tokens(size) or comparison.prompt(size)
        return [comparison.uncached(endpoint.request_with_logprobs(prompt, STEPS))]

    comparison.check(check, comparison.send(requests, [0]), sizes, allowed, can_compare=with_generated_tokens)
