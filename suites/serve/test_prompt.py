"""The ids that reach the model through a server."""

from functools import partial
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Given,
    Loaded,
    Sweep,
    kind_of_change,
    named,
    rule,
)
from llm_conformance.suites.shared.prompts import common_length
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import Answers, answers_of, explaining, nearest
from llm_conformance.suites.shared.server.routes import routes_of
from llm_conformance.suites.shared.server.spelling import PLAIN_CHAT, Spelling
from llm_conformance.suites.shared.text import texts

# Each holds many things that a server or a conversion may lose, since spelling a prompt is slow.
DENSE = [" Hi,\tit's $1234\n", "\ne\u0301\xa0語😀\r\n\\ ", 'a  7{{"b"}} <c>&\n\n\n']


def _chat(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


@named
def _chats(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    members = [
        _chat(("user", "One")),
        _chat(("system", " One\n"), ("user", "Two ")),
        _chat(("user", "One"), ("assistant", "\nTwo "), ("user", "Three")),
        _chat(("system", "One"), ("user", DENSE[0])),  # no default system prompt is in the way
        *(_chat(("user", text)) for text in DENSE[1:]),
    ]
    return Sweep(lambda: members, shrinker=_shorter), Generated(texts.chats(vocabulary).strategy, 2, 30)


def _shorter(chat: list[dict[str, str]], first_failing: Any) -> Any:
    """Only the last content is cut, one candidate at a time."""

    def with_last(text: str) -> list[dict[str, str]]:
        return [*chat[:-1], chat[-1] | {"content": text}]

    return with_last(
        _halved(chat[-1]["content"], lambda texts: first_failing([with_last(texts[0])]) and texts[0])
    )


def _halved(text: str, first_failing: Any) -> str:
    """Takes stretches off either end. `cut` would spell hundreds of prompts."""
    width = len(text) // 2
    while width:
        shorter = (text[width:], text[:-width])
        found = next((each for each in shorter if each and first_failing([each])), None)
        text, width = (found, min(width, len(found) // 2)) if found else (text, width // 2)
    return text


@named
def _texts(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    return Sweep(lambda: DENSE[:1], shrinker=_halved), Generated(texts.texts(vocabulary).strategy, 2, 30)


@rule("serve.prompt", {"chat": "messages", "content in parts": "messages", "completion": "text"})
def test_prompt(server: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """The ids that reach the model through a server are those of the model's own template and tokenizer."""
    bos = [vocabulary.ids.get(model.token("bos") or "")]

    def adds_bos(failure: Failure) -> bool:
        """To a chat whose template has none, as chat.agrees allows."""
        sound = failure.expected if isinstance(failure.input, list) else []
        return any(prompt[:1] != bos and failure.actual == bos + prompt for prompt in sound)

    def claim(label: str, spelling: Spelling, *sources: Any) -> None:
        check.that(
            label,
            spelling.reading(readings.prompt_of),
            spelling.prompts,
            *sources,
            relation=one_of,
            show=lambda f: (nearest(f.expected, f.actual), f.actual),
            kind=partial(_kind, vocabulary),
            warn=adds_bos,
            explain=explaining(
                lambda _: "The model is made to spell its prompt.", partial(_parting, answers_of(model))
            ),
        )

    for route in routes_of(server, files, model, check):
        if not route.chat:
            claim("completion", Spelling(route, files, model), *_texts(vocabulary)[: 1 + route.thorough])
        elif (spelling := Spelling(route, files, model)).is_readable(check):
            claim("chat", spelling, *_chats(vocabulary)[: 1 + route.thorough])
            claim("content in parts", Spelling(route, files, model, parts=2), Given([PLAIN_CHAT]))


def _kind(vocabulary: Vocabulary, failure: Failure) -> str:
    right, got = (vocabulary.text(each) if isinstance(each, list) else None for each in failure.shown)
    if right is None or got is None:
        return "differs"
    return "cuts text otherwise" if right == got else kind_of_change(right, got)


def _parting(answers: Answers, failure: Failure) -> str:
    right, got = failure.shown
    if isinstance(got, str):
        return f"The answer is no spelling, so the prompt or the answer was changed on its way: {got[:80]!r}"
    at = common_length(right, got)
    has, should = (answers.spelled(ids[at : at + 6]) or "nothing" for ids in (got, right))
    return f"From token {at} on it has {has}, where the model's own files give {should}."
