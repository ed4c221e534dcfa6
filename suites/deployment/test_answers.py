"""Stop strings, limits, usage and streaming, each derived from the real model's own greedy answer.

Inputs have the same form as for the scripted model, so that a server's known faults are recognized.
"""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.api import (
    Check,
    Effort,
    Failure,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    classify_text_change,
    rule,
)
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import shortest_limit
from llm_conformance.suites.shared.server.real_model import (
    ANSWER_TOKENS,
    RealEndpoint,
    real_endpoints,
)
from llm_conformance.suites.shared.server.scripted_model import (
    describe_limits,
    most_similar,
    request_explainer,
)
from llm_conformance.suites.shared.server.well_formed import (
    SDK_CLAIM,
    check_sdk_accepts,
    describe_protocol_violations,
)

Script = dict[str, Any]
OTHER_ANSWER = NotJudged(
    "other-answer", "the model's greedy answer is not the one that this input was made from"
)
INCLUDE_USAGE = {"stream_options": {"include_usage": True}}
SHORT_LIMIT = 5
REPEATED_LINES = "é語😀\n" * 6 + "é"


@dataclass(frozen=True, eq=False)
class _GreedyAnswer:
    """What the served model says to one fixed prompt at temperature 0.

    Stop strings are taken from its text.
    """

    endpoint: RealEndpoint
    model: Model

    @cached_property
    def text(self) -> str:
        if isinstance(response := self.endpoint.answer, Raised):
            raise CannotJudge(f"A plain request through {self.endpoint.protocol} failed: {response}")
        return str(response["text"])

    @cached_property
    def ids(self) -> list[int]:
        """While the model is still reasoning, its text is empty, and one arbitrary id stands for it."""
        return oracle_of(self.model).encode(self.text, parse=False) or [0]

    @property
    def is_cut_off(self) -> bool:
        """Whether the model had more to say. The server's own finish_reason is what is being tested."""
        return responses.usage_counts(self.endpoint.answer)["completion_tokens"] == ANSWER_TOKENS or (
            len(self.ids) >= ANSWER_TOKENS or self.endpoint.answer["finish_reason"] == "length"
        )

    def script(self, **limits: Any) -> Script:
        return {"ids": self.ids, "stop": [], "max_tokens": ANSWER_TOKENS} | limits

    def request(self, script: Script) -> Body:
        stop = {"stop": script["stop"]} if script["stop"] else {}
        return self.endpoint.request(self.endpoint.steady_prompt, script["max_tokens"]) | stop

    def pipelines(self, extract: Any, make_request: Callable[[Any], Body] | None = None) -> list[Pipeline]:
        """Unstreamed and streamed."""
        request = make_request or (lambda _: self.request(self.script()))
        streamed = self.endpoint.operation.using(stream=True).given(
            lambda input: request(input) | INCLUDE_USAGE
        )
        return [self.endpoint.operation.given(request).then(extract), streamed.then(extract)]

    def valid_endings(self, script: Script) -> Any:
        """Each valid [text, finish_reason]."""
        if script["ids"] != self.ids:
            return OTHER_ANSWER
        stops = [script["stop"]] if isinstance(script["stop"], str) else script["stop"]
        if found := [self.text.index(stop) for stop in stops if stop in self.text]:
            return [[self.text[: min(found)], "stop"]]
        limit = script["max_tokens"]
        if limit >= ANSWER_TOKENS:
            return [[self.text, "length" if self.is_cut_off else "stop"]]
        # The model may have used other tokens for its text than the tokenizer does, or have reasoned first.
        counts = [limit] if len(self.ids) == ANSWER_TOKENS else range(limit + 2)
        ends = {len((oracle_of(self.model).decode(self.ids[:count]) or "").strip()) for count in counts}
        start = len(self.text) - len(self.text.lstrip())
        texts = [self.text[: start + end] for end in sorted(ends)]
        with_space = [
            text + re.sub(r"(?s)\S.*", "", self.text[len(text) :])[:size] for text in texts for size in (1, 2)
        ]
        return [[text, "length"] for text in dict.fromkeys(texts + with_space)]

    def describe(self, _: Failure | None = None) -> str:
        return f"Without limits, the model's greedy answer starts with {self.text[:60]!r}."


def _answers(server: Loaded, files: Loaded, model: Model, check: Check) -> list[_GreedyAnswer]:
    return [_GreedyAnswer(endpoint, model) for endpoint in real_endpoints(server, files, check)]


def _stop_strings(answer: _GreedyAnswer, seed: int) -> Iterator[Any]:
    """A word, a piece that spans two words, the same as a plain string, and the start of one that never
    ends.
    """
    words = list(re.finditer(r"(?<=\w) [A-Za-z]{3,}(?= \w\w)", answer.text))[:6]
    if words:
        word = random.Random(seed).choice(words)
        yield ["#", word[0]]
        yield [answer.text[word.start() + 2 : word.end() + 2]]
        yield word[0]


@rule(
    "serve.stop",
    dict.fromkeys(("stop strings", "max_tokens", "stop sequence named"), "script") | {"end of turn": "text"},
    real_model=True,
)
def test_stop(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """With a real model, the stop strings and limits are taken from its greedy answer."""
    for answer in _answers(server, files, model, check):
        endpoint = answer.endpoint
        if answer.is_cut_off:
            limit = max(SHORT_LIMIT, shortest_limit(endpoint.protocol))
            _check_endings(check, answer, "max_tokens", [answer.script(max_tokens=limit)])
        if endpoint.protocol == "chat":
            _check_end_of_turn(check, endpoint, model)
        if not endpoint.can_express(stop=[]):
            continue
        scripts = [answer.script(stop=stop) for stop in _stop_strings(answer, check.options.seed)]
        if not scripts:
            check.skip(f"through {endpoint.protocol}, the model's answer has no words to use as stop strings")
        is_thorough = endpoint.protocol != "messages" and check.effort is not Effort.QUICK
        _check_endings(check, answer, "stop strings", scripts if is_thorough else scripts[1:2])
        if endpoint.protocol == "messages":
            _check_stop_sequence_is_named(check, answer, scripts[:1])


def _check_endings(check: Check, answer: _GreedyAnswer, label: str, scripts: list[Script]) -> None:
    def excuse(failure: Failure) -> NotJudged | None:
        """No near tie explains a stop string in the text, or the right text with the wrong reason."""
        stop, text = failure.input["stop"], "" if failure.raised else failure.actual[0]
        has_stop = any(each in text for each in ([stop] if isinstance(stop, str) else stop))
        is_certain = has_stop or text in [valid for valid, _ in failure.expected]
        return None if is_certain else answer.endpoint.excuse_near_tie(failure)

    def describe(failure: Failure) -> str:
        (expected, expected_reason), (actual, reason) = failure.reported_values
        limits = describe_limits(failure.input) or f"max_tokens {failure.input['max_tokens']}"
        if actual == expected:
            return (
                f"With {limits}, the server reported the finish reason {reason}, expected {expected_reason}."
            )
        return f"With {limits}, the server returned {actual!r}, expected {expected!r}."

    check.that(
        label,
        answer.pipelines(responses.text_and_finish_reason, answer.request),
        answer.valid_endings,
        Given(scripts),
        relation=one_of,
        excuse=excuse,
        show=lambda f: (most_similar(f.expected, f.actual), f.actual),
        valid_outputs=lambda f: f.expected,
        kind=lambda f: (
            "differs"
            if f.actual[0] == f.reported_values[0][0]
            else classify_text_change(f.reported_values[0][0], f.actual[0])
        ),
        explain=request_explainer(answer.describe, describe),
    )


def _check_stop_sequence_is_named(check: Check, answer: _GreedyAnswer, scripts: list[Script]) -> None:
    check.that(
        "stop sequence named",
        answer.pipelines(responses.reported_stop_string, answer.request)[0],
        lambda script: script["stop"][-1] if script["ids"] == answer.ids and script["stop"] else OTHER_ANSWER,
        Given(scripts),
        excuse=answer.endpoint.excuse_near_tie,
        kind=lambda _: "differs",
        explain=request_explainer(
            answer.describe,
            lambda f: (
                f"The response does not have stop_reason stop_sequence with stop_sequence {f.expected!r}."
            ),
        ),
    )


def _check_end_of_turn(check: Check, endpoint: RealEndpoint, model: Model) -> None:
    """A model that is not stopped goes on to write the next turn, whose role is left if markers are
    hidden.
    """
    markers = [model.token("eos") or "\0", "\nuser\n", "\nassistant\n"]
    check.that(
        "end of turn",
        endpoint.operation.given(lambda text: endpoint.request(text, 2 * ANSWER_TOKENS)).then(
            responses.response_text
        ),
        lambda _: markers,
        Given(["Say hello."]),
        relation=responses.contains_none_of,
        show=lambda f: ("one turn", f.actual),
        kind=lambda _: "runs on",
        explain=request_explainer(
            lambda _: "Check which stop tokens the server knows.",
            lambda f: f"The response goes on past the end of the assistant's turn: {f.actual[:120]!r}.",
        ),
    )


@rule(
    "serve.text",
    dict.fromkeys(("streamed as whole", "well formed", SDK_CLAIM, "same as chat"), "ids")
    | {"non-ASCII": "text"},
    real_model=True,
)
def test_text(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A real model's answer is the same whether streamed or not, and through each chat protocol."""
    answers = _answers(server, files, model, check)
    chat = next((answer for answer in answers if answer.endpoint.protocol == "chat"), None)
    for answer in answers:
        _check_text(check, answer)
        if not answer.endpoint.chat:
            _check_non_ascii(check, answer.endpoint)
        # Protocols differ in whether the model thinks by default, and serve.prompt reports another prompt.
        elif chat and chat is not answer and _prompt_tokens(chat) == _prompt_tokens(answer):
            _check_same_text(
                check, "same as chat", answer.pipelines(responses.response_text)[0], chat, "through chat"
            )


def _prompt_tokens(answer: _GreedyAnswer) -> Any:
    return responses.usage_counts(answer.endpoint.answer)["prompt_tokens"]


def _check_text(check: Check, answer: _GreedyAnswer) -> None:
    streamed = answer.pipelines(responses.response_text)[1]
    _check_same_text(check, "streamed as whole", streamed, answer, "without streaming")
    check.that(
        "well formed",
        answer.pipelines(responses.protocol_violations),
        lambda _: [],
        Given([answer.ids]),
        explain=request_explainer(answer.describe, describe_protocol_violations),
    )
    check_sdk_accepts(check, answer.pipelines, lambda _: True, [Given([answer.ids])], answer.describe)


def _check_same_text(check: Check, label: str, pipeline: Pipeline, answer: _GreedyAnswer, how: str) -> None:
    check.that(
        label,
        pipeline,
        lambda ids: [answer.text, answer.text.strip()] if ids == answer.ids else OTHER_ANSWER,
        Given([answer.ids]),
        relation=one_of,
        excuse=answer.endpoint.excuse_near_tie,
        show=lambda f: (f.expected[0], f.actual),
        kind=lambda f: classify_text_change(*f.reported_values),
        explain=request_explainer(
            lambda _: "", lambda f: f"The server returned {f.actual!r}, but {f.expected[0]!r} {how}."
        ),
    )


def _check_non_ascii(check: Check, endpoint: RealEndpoint) -> None:
    """The model repeats a line whose characters are split over tokens. The line break ends it."""
    check.that(
        "non-ASCII",
        _GreedyAnswer(endpoint, endpoint.server.model).pipelines(
            responses.response_text, lambda text: endpoint.request(text) | {"stop": ["\n"]}
        ),
        lambda _: [f"\ufffd{character}" for character in "\n\ufffd語😀"],
        Given([REPEATED_LINES]),
        relation=responses.contains_none_of,
        show=lambda f: ("whole characters", f.actual),
        kind=lambda _: "splits characters",
        explain=request_explainer(
            lambda _: "The server probably decodes each token by itself.",
            lambda f: f"The response has U+FFFD in place of a character: {f.actual!r}.",
        ),
    )


@rule("serve.usage", {"completion tokens": "script", "same prompt count": "ids"}, real_model=True)
def test_usage(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A real model's response that reaches the limit counts that many tokens."""
    for answer in _answers(server, files, model, check):
        if answer.is_cut_off:
            _check_completion_tokens(check, answer)
        if (count := _prompt_tokens(answer)) is not None:
            check.that(
                "same prompt count",
                answer.pipelines(responses.usage_counts)[1],
                lambda _, count=count: count,  # type: ignore[misc]
                Given([answer.ids]),
                relation=responses.prompt_tokens_match,
                explain=request_explainer(
                    lambda _: "",
                    lambda f: (
                        f"A stream reports prompt_tokens {f.actual['prompt_tokens']}, "
                        f"but the same request reports {f.expected} without streaming."
                    ),
                ),
            )


def _check_completion_tokens(check: Check, answer: _GreedyAnswer) -> None:
    limit = max(SHORT_LIMIT, shortest_limit(answer.endpoint.protocol))
    check.that(
        "completion tokens",
        answer.pipelines(responses.text_and_usage, answer.request),
        lambda script: {"counts": [script["max_tokens"]]},
        Given([answer.script(max_tokens=limit)]),
        relation=responses.completion_tokens_match,
        show=lambda f: (f.expected["counts"], f.actual[1]),
        explain=request_explainer(
            answer.describe,
            lambda f: (
                f"For a response that reached its limit of {f.input['max_tokens']} tokens, "
                f"the server reported the usage {f.actual[1]}. Expected completion_tokens "
                f"{f.input['max_tokens']}, and a total_tokens that is the sum of the other two."
            ),
        ),
    )
