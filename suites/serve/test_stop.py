"""Where a server ends an answer, and the reason that it gives."""

from functools import partial
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, kind_of_change, rule
from llm_conformance.suites.serve import scripts
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import Answers, answers_of, explaining, nearest
from llm_conformance.suites.shared.server.routes import Route, routes_of


@rule("serve.stop", dict.fromkeys(("stop tokens", "stop strings", "max_tokens"), "script"))
def test_stop(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """Stop tokens, stop strings and `max_tokens` end the answer at the right place, with the right
    `finish_reason`.
    """
    answers = answers_of(model)
    before, after = scripts.common_words(answers)[:2]
    sources: dict[str, list[Any]] = {
        "stop tokens": [
            Given([answers.script([answers.first, before, id, after]) for id in answers.stops[:8]])
        ],
        "stop strings": [scripts.placed_stops(answers), scripts.any_stops(answers)],
        "max_tokens": [scripts.limits(answers)],
    }
    for route in routes_of(server, files, model, check):
        for label, inputs in sources.items():
            check.that(
                label,
                route.whole_and_streamed(route.saying, readings.ending_of),
                answers.endings,
                *inputs[: None if route.thorough else 1],
                relation=one_of,
                show=lambda f: (nearest(f.expected, f.actual), f.actual),
                kind=_kind,
                warn=partial(_lost_in_gguf, answers, route),
                explain=explaining(answers.asked, partial(_wrong, answers, route)),
            )


def _kind(failure: Failure) -> str:
    (right, _), (text, _) = failure.shown
    return "differs" if text == right else kind_of_change(right, text)


def _lost_in_gguf(answers: Answers, route: Route, failure: Failure) -> bool:
    """Whether the answer ran past a stop token that the server's GGUF could not tell it of."""
    ids = failure.input["ids"]
    at = next((at for at, id in enumerate(ids) if id in answers.stops), None)
    if failure.raised or at is None or not route.reads_gguf or answers.is_conveyed(ids[at]):
        return False
    before, after = (answers.vocabulary.text(part) or "" for part in (ids[:at], ids[at + 1 : -1]))
    return bool(after) and failure.actual[0].startswith(before) and after in failure.actual[0]


def _wrong(answers: Answers, route: Route, failure: Failure) -> str:
    (right, right_reason), (text, reason) = failure.shown
    summary = (
        f"The answer is {text!r} with finish_reason {reason}, and should be {right!r} with {right_reason}."
    )
    if _lost_in_gguf(answers, route, failure):
        summary += " The model's config stops on that token, and a GGUF has no place to say so."
    return summary
