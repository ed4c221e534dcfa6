"""Moves a finding from the scripted model to a public one, if the server shows the same fault there.

The scripted model's output is replaced in one of two ways: by the public model's greedy answer, with stop
strings, limits and follow-up prompts derived from it, or by one token that `logit_bias` forces.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.assets import Asset, cache_folder
from llm_conformance.fixtures.conversions.public_model import HUB_ID, public_gguf, public_model
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import control_words_of, script_encoder
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase, prompt_text
from llm_conformance.harness.repro.trial_run import stable_words
from llm_conformance.harness.workers.handles import PipelineStep
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.formats import write_atomically

# The model is confident of its answers to these, which start without a space.
PROMPTS: dict[str, Body] = {
    "completions": {"prompt": "spring summer autumn winter\n" * 3},
    **{name: {"messages": [{"role": "user", "content": "Hi"}]} for name in ("chat", "responses", "messages")},
}
ANSWER_TOKENS = 12
COMPARED_ERROR_WORDS = 11  # our client's own words, and the start of the server's message
_SERVERS: dict[Runtime, dict[str, Loaded]] = {}  # by their set-up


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
    }
    move = moves.get(" ".join(original.tested.reader_names))
    if not move or "url" in original.server or case.runtime.options.effort is Effort.QUICK:
        return None
    if isinstance(original.expected, Exchange) or (original.raised and original.raised.type == "hang"):
        return None
    with contextlib.suppress(CannotJudge, Unsupported, ModelError):
        return next(move(_Mover(case, original)), None)
    return None


def prompt_tokens(response: Any) -> Any:
    return (response["usage"] or {}).get("prompt_tokens")


@dataclass
class _Mover:
    """Each `with_` method yields the moved findings that it has confirmed."""

    case: ReproCase
    original: ServerCase

    def with_any_answer(self) -> Iterator[Moved]:
        for operation in self._operations():
            moved = self._send(operation, [self._request(operation, max_tokens=2)], self.original.expected)
            if moved.actual == self.original.actual:
                yield Moved(moved, (moved.expected, moved.actual))

    def with_reported_stop_string(self) -> Iterator[Moved]:
        for operation in self._operations():
            if len(answer := self._greedy_answer(operation)[0]) > 2:
                body = self._request(operation, max_tokens=len(answer), stop=[answer[2]])
                comment = f"Without a stop string, the model answers {literal(''.join(answer))}."
                yield from self._if_same_symptom(self._send(operation, [body], answer[2], comment))

    def with_greedy_answer(self) -> Iterator[Moved]:
        """Each stop string gets the same position among the answer's tokens as it had in the script."""
        [request] = self.original.tested.requests
        if "max_tokens" not in request or not (scripted := self._scripted_words(request)):
            return
        stop = request.get("stop", [])
        original_stops = [stop] if isinstance(stop, str) else stop
        for operation in self._operations():
            answer, finished = self._greedy_answer(operation)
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
                moved = self._send(operation, [body], _valid_endings(answer, chosen, limit), comment)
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
        prefixes, (answer, _) = ["", *accumulate(scripted)], self._greedy_answer("completions")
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
            self._send(self.original.tested.operation, moved_requests, valid, comment)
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
        forced = [id for id, piece in vocabulary_of(self._model).pieces.items() if piece == content]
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
            moved = self._send(operation, [body], expected, comment)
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
        moved = self._send(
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

    def _greedy_answer(self, operation: str) -> tuple[list[str], bool]:
        """The text of each of its tokens, and whether a stop token ended it."""
        reply = self._output(
            operation, [PROMPTS[operation] | {"temperature": 0, "max_tokens": ANSWER_TOKENS}]
        )
        if isinstance(reply, Raised):
            return [], False
        tokens = map(vocabulary_of(self._model).token_text, script_encoder(self._model)(reply["text"]))
        answer = list(tokens)
        return answer, reply["finish_reason"] == "stop" and len(answer) < ANSWER_TOKENS

    def _send(
        self,
        operation: str,
        requests: list[Body],
        expected: Any,
        comment: str = "",
        readers: tuple[PipelineStep, ...] = (),
    ) -> ServerCase:
        tested = Exchange(operation, requests, readers or self.original.tested.readers)
        return replace(
            self.original,
            # A server that takes a folder can download it itself, unless it must be copied first.
            server={**self.original.server, "model": self._files if self._needs_files else HUB_ID},
            tested=tested,
            expected=expected,
            actual=tested.read(self._output(operation, requests)),
            comments=(comment,) if comment else (),
        )

    @property
    def _served(self) -> Model:
        return self.case.failure.claim.pipeline.loaded.served

    @property
    def _needs_files(self) -> bool:
        return self._files is not self._model.folder

    @cached_property
    def _model(self) -> Model:
        if self.original.server.get("side_files") and not self._takes_gguf:
            raise Unsupported("the script would have to copy the public model's folder")
        if (model := public_model()) is None:
            raise Unsupported(f"{HUB_ID} is not available")
        return model

    @property
    def _takes_gguf(self) -> bool:
        return bool(self.original.server["model"].path.suffix == ".gguf")

    @cached_property
    def _files(self) -> Asset:
        assert self._model.folder
        return public_gguf(self._model) if self._takes_gguf else self._model.folder

    def _output(self, operation: str, requests: list[Body]) -> Any:
        """The client's output. Real weights are slow, so it is kept on disk for each build of the runtime."""
        runtime, server = self.case.runtime, self.original.server
        build = [runtime.name, runtime.version, runtime.path, str(runtime.environment.python)]
        setup = json.dumps([build, self._model.revision, server["command"], server.get("side_files")])
        digest = hashlib.sha256(json.dumps([setup, operation, requests]).encode()).hexdigest()
        file = cache_folder() / "public-model" / f"{digest[:32]}.json"
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(file.read_bytes())
            return Raised(*stored["raised"]) if "raised" in stored else stored["output"]
        output = self._ask_server(setup, operation, requests)
        if isinstance(output, Raised) and output.type == "hang":
            raise CannotJudge("the public model is too slow on this machine")
        stored = (
            {"raised": [output.type, output.message]} if isinstance(output, Raised) else {"output": output}
        )
        with contextlib.suppress(OSError):
            write_atomically(file, json.dumps(stored).encode())
        return output

    def _ask_server(self, setup: str, operation: str, requests: list[Body]) -> Any:
        """One server, started on first use, answers for all findings of the runtime."""
        scripted, servers = (
            self.case.failure.claim.pipeline.loaded,
            _SERVERS.setdefault(self.case.runtime, {}),
        )
        if setup not in servers:
            load = replace(scripted.load, arguments={**scripted.load.arguments, "model": self._files})
            servers[setup] = replace(scripted, load=load, model=self._model, stand_in=None)
        [function] = [function for function in scripted.functions if function.__name__ == operation]
        pipeline = Pipeline(servers[setup]).then(function)
        if operation not in PROMPTS:
            return pipeline(requests)
        return pipeline.using(stream=bool(requests[0].get("stream")))(requests[0])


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
