"""Sampling parameters, on a model whose distribution is known."""

import json
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Given,
    Loaded,
    NotJudged,
    Runtime,
    Source,
    Subset,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.serve.dice import Die, rolls_for
from llm_conformance.suites.shared.server import samples
from llm_conformance.suites.shared.server.endpoints import working_endpoints
from llm_conformance.suites.shared.server.opening import open_server, search_step
from llm_conformance.suites.shared.server.scripted_model import request_explainer

Fields = dict[str, Any]
# Each threshold lies midway between two letters' probabilities, or between their running sums.
VALUES_BY_FIELD: dict[str, list[Any]] = {
    "temperature": [0.25, 0.1],
    "top_p": [0.6, 0.42, 0.2, 0.75],
    "top_k": [3, 2, 1, 4],
    "min_p": [0.42, 0.6, 0.85, 0.3],
}
EXTENSIONS = ("top_k", "min_p")  # OpenAI's protocols do not have them, so ignoring one is only a warning
GREEDY_ROLLS = 16  # mlx-lm's penalties look back 20 tokens
GREEDY_EXAMPLES: dict[str, list[Fields]] = {
    "frequency_penalty": [{"frequency_penalty": 0.78}],
    "presence_penalty": [{"presence_penalty": 0.85}],
    "logit_bias": [{"bias": {"3": 1.2}}, {"bias": {"3": 0.9}}, {"bias": {"0": -0.5}}],  # by the letter's rank
}
CLAIMS = ("distribution", *VALUES_BY_FIELD, *GREEDY_EXAMPLES, "seed", "n")
NEAR_TIE = NotJudged("near-tie", "two tokens are almost equally likely, so either may be chosen")
CANNOT_EXPRESS = NotJudged("not-in-protocol", "the protocol has no such field")


@rule("serve.sampling", dict.fromkeys(CLAIMS, "fields") | {"beside others": "field sets"}, opens=Server)
def test_sampling(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Each sampling parameter has its documented effect or is refused. None is silently ignored, forced, or
    shared between requests.
    """
    for endpoint in working_endpoints(open_server(runtime, model), files, check, imported=False):
        with check.part():
            _check_endpoint(Die(endpoint), check)


def _check_endpoint(die: Die, check: Check) -> None:
    endpoint = die.endpoint
    is_thorough = endpoint.protocol == "chat"  # the protocols share one sampler
    if not _check_counts(die, check, "distribution", [{}]):
        check.skip(
            f"no other sampling was tested through {endpoint.protocol}, because plain sampling is wrong"
        )
        return
    working: list[Fields] = [{}]
    for name, values in VALUES_BY_FIELD.items():
        step = search_step(endpoint.server) * check.effort.pick(4, 1, 1) if is_thorough else len(values)
        field_sets = [{name: value} for value in values[::step]]
        if endpoint.can_express(**field_sets[0]) and _check_counts(die, check, name, field_sets):
            working.append(field_sets[0])
    for name, examples in GREEDY_EXAMPLES.items():
        if endpoint.can_express(**{name: 0}):
            generated = Subset(
                _random_greedy_fields(name), lambda each: die.greedy_letters(each, GREEDY_ROLLS)
            )
            _check_greedy(die, check, name, [Given(examples), *([generated] if is_thorough else [])])
    if endpoint.can_express(seed=0):
        _check_seed(die, check)
        _check_choices(die, check)
    if is_thorough and len(working) > 1:
        _check_beside_others(die, check, working)


def _check_counts(die: Die, check: Check, label: str, field_sets: list[Fields]) -> bool:
    return check.that(
        label,
        die.endpoint.operation.given(die.request).then(samples.letter_counts),
        lambda fields: die.count_ranges(fields) if die.endpoint.can_express(**fields) else CANNOT_EXPRESS,
        Given(field_sets),
        relation=samples.counts_in_range,
        kind=lambda f: _symptom(die, f.actual),
        warn=label in EXTENSIONS and die.endpoint.protocol != "messages",
        explain=request_explainer(
            lambda f: f"The model drew {rolls_for(f.input)} letters from a known distribution.",
            lambda f: _describe_counts(f.input, f.actual, f.expected),
        ),
    )


def _symptom(die: Die, counts: Any) -> str:
    return "has no effect" if samples.counts_in_range(counts, die.count_ranges({})) else "differs"


def _describe_counts(fields: Fields, counts: dict[str, int], ranges: dict[str, list[int]]) -> str:
    setting = f"With {_format(fields)}" if fields else "At temperature 1 and top_p 1"
    if excluded := [letter for letter in counts if letter not in ranges]:
        allowed = [group for group in ranges if len(group) == 1]
        return f"{setting}, the server sampled {excluded}, although only {allowed} may occur."
    for group, (low, high) in ranges.items():
        if not low <= (count := sum(counts.get(letter, 0) for letter in group)) <= high:
            letters = " or ".join(group)
            return f"{setting}, the server sampled {letters} {count} times, expected {low} to {high}."
    return f"{setting}, the server returned no text."


def _format(fields: Fields) -> str:
    return " and ".join(f"{name} {json.dumps(value)}" for name, value in fields.items())


@memoize_with_disk_cache_key
def _random_greedy_fields(name: str) -> Generated:
    amounts = st.integers(-100, 200).filter(bool).map(lambda hundredths: hundredths / 100)
    if name == "logit_bias":
        biases = st.dictionaries(st.sampled_from("01234567"), amounts, min_size=1, max_size=2)
        return Generated(st.fixed_dictionaries({"bias": biases}), 6, max_shrink_calls=10)
    return Generated(st.fixed_dictionaries({name: amounts}), 6, max_shrink_calls=10)


def _check_greedy(die: Die, check: Check, label: str, sources: list[Source]) -> None:
    """At temperature 0, a penalty or a bias changes the most likely letter in exactly one way."""

    def wire_fields(fields: Fields) -> Fields:
        bias = {str(die.ids[int(rank)]): amount for rank, amount in fields.get("bias", {}).items()}
        return {"logit_bias": bias} if bias else fields

    def expected(fields: Fields) -> Any:
        return die.greedy_letters(fields, GREEDY_ROLLS) or NEAR_TIE

    def describe(failure: Failure) -> str:
        return (
            f"At temperature 0 with {_format(wire_fields(failure.input))}, the server returned "
            f"{failure.actual!r}, expected {failure.expected!r}."
        )

    def request(fields: Fields) -> Body:
        return die.request(wire_fields(fields) | {"temperature": 0}, GREEDY_ROLLS)

    check.that(
        label,
        die.endpoint.operation.given(request).then(samples.letters_or_refused),
        expected,
        *sources,
        relation=samples.is_same_or_refused,
        kind=lambda f: "has no effect" if f.actual == die.greedy_letters({}, GREEDY_ROLLS) else "differs",
        explain=request_explainer(
            lambda _: "Each letter's logit is 0.35 below that of the one before.", describe
        ),
    )


def _check_seed(die: Die, check: Check) -> None:
    def requests(fields: Fields) -> list[Body]:
        seed = fields.get("seed", 1)
        return [die.request({"seed": each}, 32) for each in (seed, seed + 1, seed)]

    check.that(
        "seed",
        die.endpoint.server.operation(Server.in_turn).given(requests).then(samples.which_repeat_the_first),
        lambda _: [True, False, True],
        Given([{"seed": 1}]),
        relation=samples.is_same_or_refused,
        explain=request_explainer(
            lambda _: f"The requests went to {die.endpoint.path}.",
            lambda f: (
                "Two different seeds gave the same samples."
                if f.actual[1]
                else "One seed gave different samples twice."
            ),
        ),
    )


def _check_choices(die: Die, check: Check) -> None:
    prefix_length = len(die.endpoint.content_prefix_ids)
    check.that(
        "n",
        die.endpoint.operation.given(lambda fields: die.request(fields, 8)).then(samples.choices_and_tokens),
        lambda fields: {
            "choices": fields.get("n", 1),
            "completion_tokens": fields.get("n", 1) * (prefix_length + 8),
        },
        Given([{"n": 2}]),
        relation=samples.is_same_or_refused,
        kind=lambda f: "miscounts" if f.actual["choices"] == f.expected["choices"] else "has no effect",
        explain=request_explainer(
            lambda _: "",
            lambda f: (
                f"With n {f.expected['choices']}, the response has {f.actual['choices']} choice(s) and "
                f"completion_tokens {f.actual['completion_tokens']}, "
                f"expected {f.expected['completion_tokens']}."
            ),
        ),
    )


def _check_beside_others(die: Die, check: Check, working: list[Fields]) -> None:
    def describe(failure: Failure) -> str:
        rows = zip(failure.input, failure.actual, failure.expected, strict=True)
        return _describe_counts(*next(row for row in rows if not samples.counts_in_range(*row[1:])))

    check.that(
        "beside others",
        die.endpoint.server.operation(Server.at_once)
        .given(lambda field_sets: list(map(die.request, field_sets)))
        .then(samples.letter_counts_of_each),
        lambda field_sets: list(map(die.count_ranges, field_sets)),
        Given([working]),
        relation=samples.all_counts_in_range,
        explain=request_explainer(lambda _: "Requests with other settings ran at the same time.", describe),
    )
