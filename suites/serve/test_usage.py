"""The counts of tokens that a server reports."""

from functools import partial
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, rule
from llm_conformance.suites.serve import scripts
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import answers_of, explaining
from llm_conformance.suites.shared.server.routes import Route, routes_of
from llm_conformance.suites.shared.server.spelling import UNREADABLE_ECHO, Spelling

COUNTED = {"stream_options": {"include_usage": True}}
OTHER_ENDING = NotJudged("other-ending", "the answer ends in the wrong place (see serve.stop)")


def _counting(route: Route, prepare: Any, reading: Any = readings.counts_of) -> list[Pipeline]:
    """Only a stream may ask for its counts."""
    whole, streamed = route.whole_and_streamed(prepare, reading)
    return [whole, streamed.given(lambda input: prepare(input) | COUNTED)]


def _has_other_ending(failure: Failure) -> NotJudged | None:
    """Then the right count is not known. The counts must still add up."""
    if failure.raised:
        return None
    text, counts = failure.actual
    return OTHER_ENDING if text not in failure.expected["texts"] and readings.adds_up(counts) else None


@rule("serve.usage", {"completion tokens": "script"})
def test_completion(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A server's counts of tokens are true, whole and streamed, and add up."""
    answers = answers_of(model)
    ids = [answers.first, *scripts.common_words(answers)[:3]]
    # Tokens that make no event of their own are the ones that a count of events would miss.
    split = [*ids[:2], *answers.in_bytes(scripts.WIDTHS[2].encode()), ids[2]]
    inputs = [
        answers.script(split),
        answers.script(ids, max_tokens=3),
        answers.script(ids, stop=[answers.vocabulary.show(ids[2])]),
    ]

    def counts(script: dict[str, Any], route: Route) -> Any:
        """The stop token, or those of a stop string, may be counted or not."""
        if isinstance(endings := answers.endings(script), NotJudged):
            return endings
        lengths = range(1, script["max_tokens"] + 1)
        made = next(n for n in lengths if answers.endings(script | {"max_tokens": n})[0] == endings[0])
        shown = next(
            n
            for n in range(made + 1)
            if len(answers.vocabulary.spell(script["ids"][:n])) >= len(endings[0][0].encode())
        )
        sound = range(made if endings[0][1] == "length" else shown, made + 1)
        return {"texts": [text for text, _ in endings], "counts": [len(route.opening) + n for n in sound]}

    for route in routes_of(server, files, model, check):
        check.that(
            "completion tokens",
            _counting(route, route.saying, readings.text_and_counts_of),
            partial(counts, route=route),
            Given(inputs),
            relation=readings.counts_completion,
            excuse=_has_other_ending,
            show=lambda f: (f.expected["counts"], f.actual[1]),
            explain=explaining(
                answers.asked,
                lambda f: (
                    f"completion_tokens should be {' or '.join(map(str, f.shown[0]))}, and total_tokens "
                    f"the sum. The usage is {f.shown[1]}."
                ),
            ),
        )


@rule("serve.usage", {"prompt tokens of a chat": "messages", "prompt tokens of a completion": "text"})
def test_prompt_count(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """The prompt's count is that of the ids that reached the model, also where they come from a cache."""
    for route in routes_of(server, files, model, check):
        spelling, text = Spelling(route, files, model, spare=12), "Count 12 語"
        if not spelling.is_readable(check):
            continue
        check.that(
            f"prompt tokens of a {'chat' if route.chat else 'completion'}",
            _counting(route, lambda input, spelling=spelling: spelling.request(input) | {"max_tokens": 1}),
            spelling.reading(readings.prompt_length),
            Given([[{"role": "user", "content": text}] if route.chat else text]),
            relation=readings.counts_prompt,
            excuse=lambda f: UNREADABLE_ECHO if f.expected is None and not f.raised else None,
            explain=explaining(
                lambda _: "A prompt is sent again, after the model has spelled it.",
                lambda f: f"It has {f.expected} tokens, and prompt_tokens is {f.actual['prompt_tokens']}.",
            ),
        )
