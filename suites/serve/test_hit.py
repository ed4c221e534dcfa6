"""How much of a prompt a server reports as coming from its prefix cache."""

import json
import zlib
from functools import partial
from itertools import cycle, islice
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.formats.messages import with_content_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Effort, Failure, Given, Loaded, Runtime, rule
from llm_conformance.suites.shared.relations import each_at_least
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import Endpoint, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of

LONG_MESSAGE_TOKENS = 40
CACHE_BLOCK_SIZE = 16  # a paged cache reuses only whole blocks. This is vLLM's size
# Request fields that must not disable the cache.
HARMLESS_FIELDS = [
    {"seed": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"frequency_penalty": 0.5},
    {"stream": True, "stream_options": {"include_usage": True}},
]
# The requests of one case, by the names that cases store.
TURN_DESCRIPTIONS = {
    "first": "a repeated prompt",  # it can only hit the cache if a stored case lists it twice
    "repeated": "a repeated prompt",
    "next turn": "the next turn of a conversation",
    "edited": "a conversation with an edited last message",
}


@rule("cache.hit", {"cached tokens": "turns"}, opens=Server)
def test_hit(runtime: Runtime, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """For a server, this is checked with the `cached_tokens` that it reports."""
    filler = [vocabulary.utf8_tokens[id].strip() for id in scripted_model_of(model).common_word_ids]
    for endpoint in working_endpoints(open_server(runtime, model), files, check, ["chat", "completions"]):
        operation = endpoint.server.operation(Server.in_turn).given(partial(_requests_for, endpoint, filler))
        operation = operation.then(responses.cached_token_counts)
        counts = operation({"turns": ["first", "repeated"], "fields": {"top_p": 1}})
        if not isinstance(counts, Raised) and counts[-1] is None:
            check.lacks("cached-token-count")
            continue
        field_sets: list[Any] = [{}]
        if endpoint.chat or check.effort is Effort.NIGHTLY:
            field_sets += HARMLESS_FIELDS[: check.effort.pick(1, 4, 4)]
        check.that(
            "cached tokens",
            operation.then(responses.missing_as_zero),
            _min_cached_tokens,
            Given([{"turns": list(TURN_DESCRIPTIONS), "fields": fields} for fields in field_sets]),
            relation=each_at_least,
            # We cannot know what caching a server behind --url promises.
            warn=lambda f: runtime.is_external_server and not f.raised,
            explain=partial(_explain, endpoint),
        )


def _requests_for(endpoint: Endpoint, filler: list[str], case: dict[str, Any]) -> list[dict[str, Any]]:
    """Each case starts with different words, so that it cannot hit the cache entry of another case."""
    seed = zlib.crc32(json.dumps([endpoint.chat, case]).encode())
    unique_start = [filler[seed // len(filler) ** power % len(filler)] for power in range(3)]
    question, follow_up = (
        " ".join([*unique_start, *islice(cycle(filler), offset, offset + LONG_MESSAGE_TOKENS - 3)])
        for offset in (0, 1)
    )
    later_messages = {"next turn": ["Fine", f"{follow_up} now"], "edited": ["Fine", f"{follow_up} not yet"]}
    requests = []
    for turn in case["turns"]:
        contents = [question, *later_messages.get(turn, [])]
        prompt: Any = " ".join(contents)
        if endpoint.chat:
            roles = cycle(("user", "assistant"))
            chat = [
                {"role": role, "content": content} for role, content in zip(roles, contents, strict=False)
            ]
            prompt = with_content_parts(chat) if endpoint.needs_content_parts else chat
        requests.append(endpoint.request(prompt, 1) | case["fields"])
    return requests


def _min_cached_tokens(case: dict[str, Any]) -> list[int]:
    """For each request: the tokens of the long messages that were sent before, minus one cache block."""
    long_messages = [2 if turn in ("next turn", "edited") else 1 for turn in case["turns"]]
    seen = [min(count, max(long_messages[:index], default=0)) for index, count in enumerate(long_messages)]
    return [max(count * LONG_MESSAGE_TOKENS - CACHE_BLOCK_SIZE, 0) for count in seen]


def _explain(endpoint: Endpoint, failure: Failure) -> str:
    target = endpoint.path
    if fields := failure.input["fields"]:
        target += f" with {json.dumps(fields)}"
    if failure.raised:
        return f"A series of requests to {target} failed: {failure.raised.message}"
    rows = zip(failure.input["turns"], failure.actual, failure.expected, strict=True)
    turn, cached, minimum = next(row for row in rows if row[1] < row[2])
    return (
        f"For {TURN_DESCRIPTIONS.get(turn, 'a repeated prompt')}, {target} reported cached_tokens {cached}, "
        f"although at least {minimum + CACHE_BLOCK_SIZE} tokens of the prompt had been sent before."
    )
