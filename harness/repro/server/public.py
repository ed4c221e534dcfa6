"""Moves a finding from the scripted model to a public one, if the server shows the same fault there.

The scripted model's output is replaced by the public model's greedy answer, with stop strings, limits and
follow-up prompts derived from it, or by one token that `logit_bias` forces. An ignored field shows in any
answer.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.conversions.public_model import HUB_ID
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase, prompt_text
from llm_conformance.harness.repro.server.narrowing import is_not_json
from llm_conformance.harness.repro.server.public_server import PROMPTS, PublicServer
from llm_conformance.harness.repro.trial_run import stable_words
from llm_conformance.harness.workers.handles import PipelineStep

COMPARED_ERROR_WORDS = 11  # our client's own words, and the start of the server's message


@dataclass(frozen=True)
class Moved:
    case: ServerCase
    shown: tuple[Any, Any]  # (expected, actual), for a reader

    @property
    def summary(self) -> str:
        expected, actual = self.shown
        if self.case.raised:
            return f"A valid request to {HUB_ID} fails: {self.case.raised.message.rstrip('.')}."
        return f"With {HUB_ID}, the server returns {actual!r}, expected {expected!r}."


def on_public_model(case: ReproCase, original: ServerCase) -> Moved | None:
    """The finding as the public model shows it. Its requests were sent, and failed in the same way."""
    moves = {
        "text_and_finish_reason": _Mover.with_greedy_answer,
        "reported_stop_string": _Mover.with_reported_stop_string,
        "protocol_violations": _Mover.with_any_answer,
        "texts_and_finish_reasons": _Mover.with_continued_answer,
        "response_text": _Mover.with_forced_token,
        "echoed_prompt": _Mover.with_prompt_length,
        "was_refused": _Mover.with_same_fields,
        "text_and_logprobs": _Mover.with_missing_logprobs,
        "choices_and_tokens": _Mover.with_several_choices,
        "text_and_ending": _Mover.with_ignored_format,
    }
    move = moves.get(" ".join(original.tested.reader_names))
    if not move or "url" in original.server or case.runtime.options.effort is Effort.QUICK:
        return None
    if isinstance(original.expected, Exchange) or (original.raised and original.raised.type == "hang"):
        return None
    with contextlib.suppress(CannotJudge, Unsupported, ModelError):
        return next(move(_Mover(case, original, PublicServer(case, original))), None)
    return None


def prompt_tokens(response: Any) -> Any:
    return (response["usage"] or {}).get("prompt_tokens")


@dataclass
class _Mover:
    """Each `with_` method yields the moved findings that it has confirmed."""

    case: ReproCase
    original: ServerCase
    public: PublicServer

    def with_any_answer(self) -> Iterator[Moved]:
        for operation in self._operations():
            moved = self.public.send(
                operation, [self._request(operation, max_tokens=2)], self.original.expected
            )
            if moved.actual == self.original.actual:
                yield Moved(moved, (moved.expected, moved.actual))

    def with_same_fields(self) -> Iterator[Moved]:
        moved = self._send_same_fields(self.original.expected)
        if not moved.raised and moved.actual == self.original.actual:
            yield Moved(moved, ("a 4xx", "a normal response"))

    def with_missing_logprobs(self) -> Iterator[Moved]:
        """Wrong values do not move, because only the scripted model's true ones are known."""
        if self.original.raised or self.original.actual["tokens"]:
            return
        moved = self._send_same_fields(self.original.expected, temperature=0)
        if isinstance(moved.actual, dict) and moved.actual["text"] and not moved.actual["tokens"]:
            yield Moved(moved, ("log probabilities", "none"))

    def with_several_choices(self) -> Iterator[Moved]:
        """Each choice has one token, so that none ends early."""
        count = self.original.expected["choices"]
        expected = {"choices": count, "completion_tokens": count}
        yield from self._if_same_symptom(self._send_same_fields(expected, max_tokens=1))

    def with_ignored_format(self) -> Iterator[Moved]:
        """Only if the answer is not JSON at all. One keyword that is not enforced needs a scripted answer."""
        original = self.original
        if original.raised or getattr(original.relation, "__name__", "") != "lets_nothing_invalid_through":
            return
        moved = self._send_same_fields(original.expected)
        if moved.raised or moved.relation(moved.actual, moved.expected):
            return
        if is_not_json(moved.actual["text"]):
            yield Moved(moved, ("a JSON object, or a 4xx", moved.actual["text"]))

    def _send_same_fields(self, expected: Any, **changes: Any) -> ServerCase:
        """The original request, with a plain prompt."""
        operation, (request,) = self.original.tested.operation, self.original.tested.requests
        return self.public.send(operation, [request | PROMPTS[operation] | changes], expected)

    def with_reported_stop_string(self) -> Iterator[Moved]:
        for operation in self._operations():
            if len(answer := self.public.greedy_answer(operation)[0]) > 2:
                body = self._request(operation, max_tokens=len(answer), stop=[answer[2]])
                comment = f"Without a stop string, the model answers {literal(''.join(answer))}."
                yield from self._if_same_symptom(self.public.send(operation, [body], answer[2], comment))

    def with_greedy_answer(self) -> Iterator[Moved]:
        """Each stop string gets the same position among the answer's tokens as it had in the script."""
        [request] = self.original.tested.requests
        if "max_tokens" not in request or not (scripted := self._scripted_words(request)):
            return
        stop = request.get("stop", [])
        original_stops = [stop] if isinstance(stop, str) else stop
        for operation in self._operations():
            answer, finished = self.public.greedy_answer(operation)
            if len(answer) < len(scripted):
                continue
            # A script ends with a stop token. If the answer does not, the limit has to end it.
            answer = answer if finished else answer[: len(scripted)]
            skipped = len(answer) - len(scripted)
            limit = skipped + request["max_tokens"] if finished else min(request["max_tokens"], len(answer))
            stops = [_moved_stop(text, scripted, answer[skipped:]) for text in original_stops]
            # One stop string may be enough, and in a new text another may interfere with it.
            for chosen in [*([text] for text in stops if len(stops) > 1), stops]:
                body, comment = self._request(operation, max_tokens=limit), ""
                if chosen:
                    body["stop"] = chosen[0] if isinstance(stop, str) else chosen
                    comment = f"Without a stop string, the model answers {literal(''.join(answer[:limit]))}."
                moved = self.public.send(operation, [body], _valid_endings(answer, chosen, limit), comment)
                if self._ends_in_same_token(moved, scripted, answer):
                    yield from self._if_same_symptom(moved)

    def _ends_in_same_token(self, moved: ServerCase, scripted: list[str], answer: list[str]) -> bool:
        """Two different faults may both drop text, but rarely the same number of tokens."""
        if moved.raised or self.original.raised:
            return True
        return _tokens_missing(moved.actual[0], answer) == _tokens_missing(self.original.actual[0], scripted)

    def with_continued_answer(self) -> Iterator[Moved]:
        """Completions of one script, whose prompts may end with the start of its output."""
        requests, words = self.original.tested.requests, control_words_of(self._served)
        scripts = [words.read_prompt(prompt_text(request)) for request in requests]
        if any(set(request) != {"prompt", "max_tokens", "temperature"} for request in requests):
            return
        if any(ids != scripts[0][0] for ids, _ in scripts) or not (
            scripted := self._scripted_words(requests[0])
        ):
            return
        prefixes, (answer, _) = ["", *accumulate(scripted)], self.public.greedy_answer("completions")
        moved_requests, valid = [], []
        for request, (_, continuation) in zip(requests, scripts, strict=True):
            start, count = prefixes.index(continuation), request["max_tokens"]
            if start + count > len(answer):
                return
            text = "".join(answer[start : start + count])
            moved_requests.append(
                request | {"prompt": PROMPTS["completions"]["prompt"] + "".join(answer[:start])}
            )
            # A lost leading space is a fault of its own.
            valid.append([[each, "length"] for each in dict.fromkeys([text, text.removeprefix(" ")])])
        comment = f"The model's answer to the first prompt starts with {literal(''.join(answer))}."
        yield from self._if_same_symptom(
            self.public.send(self.original.tested.operation, moved_requests, valid, comment)
        )

    def with_forced_token(self) -> Iterator[Moved]:
        """A script of one token, possibly repeated, or of the bytes of one of the public model's."""
        [request], vocabulary = self.original.tested.requests, vocabulary_of(self._served)
        ids = control_words_of(self._served).read_prompt(prompt_text(request))[0][:-1]
        if not ids or not all(id in vocabulary.pieces for id in ids):
            return
        # A script may start with a word that only keeps the rest from being the start of the response.
        word = vocabulary.text(ids[:1]) if len(ids) > 1 and ids[0] != ids[1] else ""
        if word is None:
            return
        ids = ids[1:] if word else ids
        count = len(ids) if len(set(ids)) == 1 else 1
        content = vocabulary.to_bytes(ids[: len(ids) // count])
        forced = [id for id, piece in vocabulary_of(self.public.model).pieces.items() if piece == content]
        if not forced:
            return
        expected = self.original.expected
        expected = expected | {"texts": [text.removeprefix(word) for text in expected["texts"]]}
        if word:  # with nothing before it, a server may strip it
            expected["texts"] += [text.lstrip() for text in expected["texts"] if text != text.lstrip()]
        comment = f"logit_bias makes the model generate the token {literal(content)}."
        for operation in filter(
            ("completions", "chat").__contains__, self._operations()
        ):  # the others have no logit_bias
            body = self._request(operation, max_tokens=count, logit_bias={str(forced[0]): 100.0})
            if "prompt" in body:
                body["prompt"] = "Hello"
            moved = self.public.send(operation, [body], expected, comment)
            if self.original.raised or moved.actual == self.original.actual.removeprefix(word):
                yield from self._if_same_symptom(moved)

    def with_prompt_length(self) -> Iterator[Moved]:
        """If the finding is about the public model's own prompts, a wrong length shows in `usage`."""
        original, (request,) = self.original, self.original.tested.requests
        if getattr(self._served.folder, "hub_id", None) != HUB_ID or self._served.gguf:
            return
        if not isinstance(original.actual, list) or len(original.actual) in map(len, original.expected):
            return
        lengths = list(dict.fromkeys(map(len, original.expected)))
        comment = "The expected length is that of the model's own chat template and tokenizer.json."
        readers = (PipelineStep(prompt_tokens, {}),)
        moved = self.public.send(
            original.tested.operation, [request | {"max_tokens": 1}], lengths, comment, readers
        )
        if moved.actual == len(original.actual):
            yield Moved(moved, (lengths[0], moved.actual))

    def _if_same_symptom(self, moved: ServerCase) -> Iterator[Moved]:
        original = self.original
        if original.raised and moved.raised:
            words, original_words = (stable_words(str(case.raised)) for case in (moved, original))
            if words[:COMPARED_ERROR_WORDS] == original_words[:COMPARED_ERROR_WORDS]:
                yield Moved(moved, ("a response", str(moved.raised)))
        elif not (original.raised or moved.raised or moved.relation(moved.actual, moved.expected)):
            failure = replace(self.case.failure, expected=moved.expected, actual=moved.actual)
            if failure.kind == self.case.failure.kind:
                yield Moved(moved, failure.reported_values)

    @property
    def _served(self) -> Model:
        return self.case.failure.claim.pipeline.loaded.served

    def _scripted_words(self, request: Body) -> list[str]:
        """The text of each token before the script's stop token. Empty unless all are ordinary text."""
        texts = vocabulary_of(self._served).utf8_tokens
        ids = control_words_of(self._served).read_prompt(prompt_text(request))[0][:-1]
        return [texts[id] for id in ids] if all(id in texts for id in ids) else []

    def _operations(self) -> list[str]:
        """The endpoints that have the fault. A completion comes first, since it is shorter and faster."""
        operation, ways = self.original.tested.operation, self.case.finding.ways
        return [name for name in PROMPTS if ways[0].replace(operation, name) in ways]

    def _request(self, operation: str, **fields: Any) -> Body:
        [request] = self.original.tested.requests
        return (
            PROMPTS[operation]
            | {"temperature": 0, "protocol": operation}
            | fields
            | ({"stream": True} if request.get("stream") else {})
        )


def _tokens_missing(text: str, tokens: list[str]) -> int:
    """How many of the last tokens are missing from the text, wholly or in part."""
    kept = SequenceMatcher(None, "".join(tokens), text).get_matching_blocks()[:-1]
    end = max((block.a + block.size for block in kept), default=0)
    return sum(boundary > end for boundary in accumulate(map(len, tokens)))


def _moved_stop(stop: str, scripted: list[str], answer: list[str]) -> str:
    """Replaces the start of the stop string that occurs in the scripted output. The rest is a near miss."""
    text = "".join(scripted)
    length = max(length for length in range(len(stop) + 1) if stop[:length] in text)
    start = text.index(stop[:length])
    first, last = (_moved_offset(offset, scripted, answer) for offset in (start, start + length))
    return "".join(answer)[first:last] + stop[length:] or stop


def _moved_offset(offset: int, scripted: list[str], answer: list[str]) -> int:
    """The position in the same token, at the same distance from its nearer end."""
    moved = 0
    for old, new in zip(scripted, answer, strict=True):
        if offset < len(old):
            inside = offset if 2 * offset <= len(old) else len(new) - (len(old) - offset)
            return moved + max(0, min(inside, len(new)))
        offset, moved = offset - len(old), moved + len(new)
    return moved


def _valid_endings(tokens: list[str], stops: list[str], limit: int) -> list[list[str]]:
    """Each valid [text, finish_reason] if a stop token follows. One token may trigger both reasons."""
    for count, text in enumerate(accumulate([*tokens, ""]), start=1):
        truncated = [text[: text.index(stop)] for stop in stops if stop in text]
        reasons = {"stop": bool(truncated) or count > len(tokens), "length": count == limit}
        if any(reasons.values()):
            break
    texts = dict.fromkeys(truncated or [text])
    return [[text, reason] for text in texts for reason, applies in reasons.items() if applies]
