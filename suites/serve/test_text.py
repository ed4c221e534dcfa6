"""The text of a server's answer."""

from functools import partial
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    Failure,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    kind_of_change,
    rule,
)
from llm_conformance.suites.serve import scripts
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import Answers, answers_of, explaining, nearest
from llm_conformance.suites.shared.server.routes import Route, routes_of

CLAIMS = ("text", "stray bytes", "added tokens", "leading whitespace", "streamed as whole", "well formed")
FOR_THE_PARSER = NotJudged(
    "format-marker", "a marker of the chat's format is for the server's parser to read"
)


@rule("serve.text", dict.fromkeys(CLAIMS, "ids"))
def test_text(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A server's answer is the decoding of the ids that the model emitted, whole and streamed alike. No list
    of ids makes it fail, and its events are well formed.
    """
    answers = answers_of(model)
    for route in routes_of(server, files, model, check):
        _judge(route, answers, check)


def _judge(route: Route, answers: Answers, check: Check) -> None:
    vocabulary, effort, first = answers.vocabulary, check.effort, [answers.first]

    def asking(reading: Any, lead: list[int] = first) -> list[Pipeline]:
        return route.whole_and_streamed(lambda ids: route.saying(answers.script(lead + ids)), reading)

    def said(failure: Failure, lead: list[int] = first) -> str:
        return f"The model says {answers.spelled(lead + failure.input)}, and ends its turn."

    def texts(ids: list[int]) -> Any:
        added = [vocabulary.added[id] for id in ids if id in vocabulary.added]
        if route.chat and any(route.opening or not token.special for token in added):
            return FOR_THE_PARSER
        return answers.texts(first + ids)

    def claim(label: str, expected: Any, *sources: Any, lead: list[int] = first) -> None:
        check.that(
            label,
            asking(readings.text_of, lead),
            expected,
            *sources,
            relation=readings.one_of_texts,
            show=lambda f: (nearest(f.expected["texts"], f.actual), f.actual),
            kind=lambda f: kind_of_change(*f.shown),
            explain=explaining(
                partial(said, lead=lead),
                lambda f: f"The answer is {f.actual!r}, and should be {f.shown[0]!r}.",
            ),
        )

    def leading(ids: list[int]) -> Any:
        """A chat's parser may strip the content. A completion goes on its prompt, and needs its space."""
        if isinstance(sound := answers.texts(ids), NotJudged):
            return sound
        [text, *_] = sound["texts"]
        trimmed = (
            [text.removeprefix(" "), text.lstrip()]
            if route.chat
            else [text.removeprefix(" ")] * vocabulary.trims
        )
        return sound | {"texts": [text, *trimmed]}

    plain = [scripts.awkward_texts(answers, effort), scripts.last_characters(answers)]
    more = [scripts.runs(answers, effort), scripts.id_lists(answers, False)] * route.thorough
    claim("text", texts, *plain, *more)
    claim(
        "stray bytes",
        texts,
        scripts.stray_bytes(answers),
        *[scripts.id_lists(answers, True)] * route.thorough,
    )
    claim("added tokens", texts, scripts.added_tokens(answers, effort))
    claim("leading whitespace", leading, scripts.leading_whitespace(answers), lead=[])

    # Only an added token leaves a server a choice that shows, and it must make the same one in both.
    whole, streamed = asking(readings.text_of)
    word, *added = [scripts.common_words(answers)[:1], *scripts.added_tokens(answers, effort).members()]
    check.that(
        "streamed as whole",
        streamed,
        whole,
        Given([ids for ids in added if not isinstance(texts(ids), NotJudged)][: effort.scale(1)]),
        explain=explaining(said, lambda f: f"Streamed it is {f.actual!r}, and whole {f.expected!r}."),
    )
    check.that(
        "well formed",
        asking(readings.flaws_of),
        lambda _: [],
        Given([list(word)]),
        explain=explaining(said, lambda f: f"The answer departs from the protocol: {'; '.join(f.actual)}."),
    )
