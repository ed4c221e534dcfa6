"""How much of a prompt a server takes from its cache, by its own count."""

import json
import zlib
from functools import partial
from itertools import cycle, islice
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.formats.messages import in_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Failure, Given, Loaded, rule
from llm_conformance.suites.serve.scripts import common_words
from llm_conformance.suites.shared.relations import each_at_least
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import answers_of
from llm_conformance.suites.shared.server.routes import Route, routes_of

WORDS = 40  # in a long message, each one token
BLOCK = 16  # a paged cache reuses whole blocks, and these are vLLM's
FIELDS = [
    {"seed": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"frequency_penalty": 0.5},
    {"stream": True, "stream_options": {"include_usage": True}},
]
TURNS = ["first", "repeated", "next turn", "edited"]


@rule("cache.hit", {"cached tokens": "turns"})
def test_hit(server: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A server is judged by the `cached_tokens` that it reports."""
    words = [vocabulary.words[id].strip() for id in common_words(answers_of(model))]
    for route in routes_of(server, files, model, check):
        operation = route.server.operation(Server.in_turn).given(partial(_requests, route, words))
        operation = operation.then(readings.cached_counts)
        counts = operation({"turns": TURNS[:2], "fields": {"top_p": 1}})
        if not isinstance(counts, Raised) and counts[-1] is None:
            check.lacks("cached-token-count")
            continue
        settings = [{}, *FIELDS[: check.effort.pick(1, 4, 4) * route.thorough]]
        check.that(
            "cached tokens",
            operation.then(readings.zero_for_none),
            _reusable,
            Given([{"turns": TURNS, "fields": fields} for fields in settings]),
            relation=each_at_least,
            # What someone else's server documents, we cannot know.
            warn=lambda f: server.runtime.by_url and not f.raised,
            explain=partial(_explain, route),
        )


def _requests(route: Route, words: list[str], case: dict[str, Any]) -> list[dict[str, Any]]:
    """No two cases begin alike, so that none is served from another's cache."""
    start = zlib.crc32(json.dumps([route.chat, case]).encode())
    own = [words[start // len(words) ** power % len(words)] for power in range(3)]
    first, second = (" ".join([*own, *islice(cycle(words), at, at + WORDS - 3)]) for at in (0, 1))
    later = {"next turn": ["Fine", f"{second} now"], "edited": ["Fine", f"{second} not yet"]}
    requests = []
    for turn in case["turns"]:
        texts = [first, *later.get(turn, [])]
        chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        prompt = (in_parts(chat) if route.parts else chat) if route.chat else " ".join(texts)
        requests.append(route.request(prompt, 1) | case["fields"])
    return requests


def _reusable(case: dict[str, Any]) -> list[int]:
    """The words of the long messages that an earlier request had too."""
    long = [1 + (turn in TURNS[2:]) for turn in case["turns"]]
    shared = [min(count, max(long[:at], default=0)) for at, count in enumerate(long)]
    return [max(count * WORDS - BLOCK, 0) for count in shared]


def _explain(route: Route, failure: Failure) -> str:
    fields = failure.input["fields"]
    where = f"/{'chat/' * route.chat}completions" + f", with {json.dumps(fields)}" * bool(fields)
    if failure.raised:
        return f"A conversation through {where} fails: {failure.raised.message}"
    rows = zip(failure.input["turns"], failure.actual, failure.expected, strict=True)
    turn, got, least = next(row for row in rows if row[1] < row[2])
    what = {"next turn": "a conversation's next turn", "edited": "an edited last turn"}.get(
        turn, "a repeated prompt"
    )
    return (
        f"Through {where}, {what} has cached_tokens {got}, though {least + BLOCK} or more were sent before."
    )
