"""A server's endpoint for each protocol, and the probe that shows that the scripted model works there."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Lacks, Raised, Unsupported
from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.formats.messages import with_content_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import (
    ControlWords,
    control_words_of,
    script_encoder,
    smallest_span,
)
from llm_conformance.fixtures.scripted.small_vocabulary import new_id_by_original
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Check, Loaded, Pipeline, Source, Subset
from llm_conformance.suites.shared.server.scripted_model import CANNOT_GENERATE
from llm_conformance.suites.shared.template import (
    TWO_TURN_CHAT,
    chat_template_renderer,
    model_needs_content_parts,
)

MAX_MESSAGE_TOKENS = 80  # what a chat's messages may add to the template's own tokens
PROBE_OUTPUT_LENGTH = 16
INPUT_SHARES = 2 * len(PROTOCOLS)
MIN_RESPONSES_LIMIT = 16  # the least max_output_tokens that the Responses API promises to accept
MAX_MEASURED_SUFFIX_LENGTH = 64
ENDPOINT_MISSING_PATTERN = "HTTP (404|405|501) from "


@dataclass(frozen=True, eq=False)
class Endpoint:
    server: Loaded
    control_words: ControlWords
    protocol: str
    needs_content_parts: bool = False  # the template accepts content only as a list of parts
    max_echo_span: int = MAX_MESSAGE_TOKENS  # a longer echo may not fit in the context that was probed
    suffix_length: int = 0  # how many tokens the server adds after the last message
    extra_suffix_length: int = 0  # how many more those are than in the model's own template
    # What the model must generate first, for the server's parser to treat the rest as content.
    content_prefix_ids: Sequence[int] = ()

    @property
    def chat(self) -> bool:
        """Whether its input is a conversation, as opposed to the text of a completion."""
        return self.protocol != "completions"

    @cached_property
    def operation(self) -> Pipeline:
        return protocol_operation(self.server, self.protocol)

    def can_express(self, **fields: Any) -> bool:
        return bool(PROTOCOLS[self.protocol].can_express(self.request("a", 1) | fields))

    def served_ids(self, ids: Sequence[int]) -> list[int] | None:
        """The model's ids as the server numbers them. None if its small vocabulary lacks one."""
        if self.server.stand_in is None:
            return list(ids)
        new_id = new_id_by_original(self.server.stand_in)
        if all(id in new_id and new_id[id] not in self.control_words.span_selectors for id in ids):
            return [new_id[id] for id in ids]
        return None

    def original_ids(self, served_ids: Sequence[int]) -> list[int]:
        """The inverse of `served_ids`."""
        if self.server.stand_in is None:
            return list(served_ids)
        original = {new: id for id, new in new_id_by_original(self.server.stand_in).items()}
        return [original.get(id, id) for id in served_ids]

    def share_of(self, generated: Source, stream: bool = False) -> Source:
        """Each endpoint, streamed and not, gets different inputs. They share most of their code."""
        return Subset(
            generated, start=2 * list(PROTOCOLS).index(self.protocol) + int(stream), step=INPUT_SHARES
        )

    @property
    def path(self) -> str:
        return PROTOCOLS[self.protocol].path

    @property
    def serves_gguf(self) -> bool:
        """For a server behind --url, this goes by the name of the served model."""
        model = self.server.load.arguments.get("model")
        return str(getattr(model, "path", model)).endswith(".gguf")

    def request(self, prompt: Any, max_tokens: int) -> Body:
        """`prompt` is a text. For the chat endpoint it may also be a list of messages."""
        if self.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
            if self.needs_content_parts:
                prompt = with_content_parts(prompt)
        return {"messages" if self.chat else "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}

    def script_request(self, script: dict[str, Any]) -> Body:
        """The script has the model's own ids, whichever vocabulary is served."""
        ids = self.served_ids(script["ids"])
        assert ids is not None
        limit = script["max_tokens"]
        if self.protocol == "responses" and limit > len(ids):  # it does not end the output
            limit = max(limit, MIN_RESPONSES_LIMIT)
        request = self.request_to_generate(ids, limit)
        if script["stop"]:
            request["stop"] = script["stop"]
        return request

    def request_to_generate(self, served_ids: list[int], max_tokens: int) -> Body:
        prompt = self.control_words.prompt_for([*self.content_prefix_ids, *served_ids], self.suffix_length)
        return self.request(prompt, len(self.content_prefix_ids) + max_tokens)

    def if_servable(self, expected: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps an oracle of scripts or id lists, so that it skips those that this server cannot generate."""

        def oracle(input: Any) -> Any:
            ids = input["ids"] if isinstance(input, dict) else input
            stop = input["stop"] if isinstance(input, dict) else []
            if self.served_ids(ids) is None or (stop and not self.can_express(stop=[])):
                return CANNOT_GENERATE
            if any(self._could_match_prefix(text) for text in ([stop] if isinstance(stop, str) else stop)):
                return CANNOT_GENERATE
            return expected(input)

        return oracle

    def _could_match_prefix(self, stop: str) -> bool:
        """A server may look for a stop string in the markers before the content too."""
        prefix = vocabulary_of(self.server.served).text(self.content_prefix_ids) or ""
        return stop in prefix

    def unstreamed_and_streamed(
        self, make_request: Callable[[Any], Body], extract: Callable[..., Any]
    ) -> list[Pipeline]:
        unstreamed = self.operation.given(make_request)
        return [unstreamed.then(extract), unstreamed.using(stream=True).then(extract)]


class _ProbeCrashed(CannotJudge):
    """The probe request returned HTTP 500, or killed the server."""

    def __init__(self, message: str, endpoint: Endpoint) -> None:
        super().__init__(message)
        self.endpoint = endpoint


# Either a working endpoint, or the reason why it cannot be used.
ProbeResult = Endpoint | Exception
_PROBE_RESULTS: dict[tuple[Loaded, str], ProbeResult] = {}


def protocol_operation(server: Loaded, protocol: str) -> Pipeline:
    return server.operation(getattr(Server, protocol)).concurrently()


def shortest_limit(protocol: str) -> int:
    return MIN_RESPONSES_LIMIT if protocol == "responses" else 1


def chosen_protocols(check: Check, among: Collection[str] = PROTOCOLS) -> list[str]:
    return [name for name in among if name in (check.options.protocols or PROTOCOLS)]


def working_endpoints(
    server: Loaded, files: Loaded, check: Check, protocols: Collection[str] = PROTOCOLS, imported: bool = True
) -> list[Endpoint]:
    """The working endpoints of the server and of its `imported` variant. Others are reported to `check`."""
    chosen = chosen_protocols(check, protocols)
    pairs = [(server, protocol) for protocol in chosen]
    if imported and "imported" in server.variants:
        with check.part():  # only the model's files differ, so not every protocol need be tested again
            pairs += [
                (server.variant(imported=True), name) for name in chosen if name in ("chat", "completions")
            ]
    endpoints: list[Endpoint] = []
    for loaded, protocol in pairs:
        with check.part():
            if isinstance(result := _probe_result(loaded, files, protocol), Exception):
                raise result
            endpoints.append(result)
    return endpoints


def offered_chat_protocols(server: Loaded, check: Check) -> list[str]:
    """The chosen protocols that take a conversation, except those whose route the server lacks."""
    offered = []
    for protocol in chosen_protocols(check, [name for name in PROTOCOLS if name != "completions"]):
        request = {"messages": TWO_TURN_CHAT[:1], "max_tokens": MIN_RESPONSES_LIMIT, "temperature": 0}
        if protocol != "chat" and re.search(
            ENDPOINT_MISSING_PATTERN, str(protocol_operation(server, protocol).run([request]))
        ):
            check.lacks(f"{protocol}-route")
        else:
            offered.append(protocol)
    return offered


def require_scripted_model(server: Loaded, files: Loaded) -> Endpoint | None:
    """Returns the chat endpoint, or None if the scripted model works only through /completions.

    Raises CannotJudge, with the likely cause, if it works through neither or there is no chat endpoint.
    """
    chat, completions = (_probe_result(server, files, protocol) for protocol in ("chat", "completions"))
    if isinstance(chat, Endpoint):
        return chat
    if isinstance(completions, Endpoint) and not isinstance(chat, Lacks):
        return None
    raise next((error for error in (chat, completions) if isinstance(error, CannotJudge)), chat)


def _probe_result(server: Loaded, files: Loaded, protocol: str) -> ProbeResult:
    """If another endpoint works, the address and the model are right.

    A crash of this one is then a finding, and a 404 means that the server does not have it.
    """
    result = _probe_once(server, files, protocol)
    is_missing = isinstance(result, CannotJudge) and re.search(ENDPOINT_MISSING_PATTERN, str(result))
    if not (is_missing or isinstance(result, _ProbeCrashed)) or not _model_runs(server, files):
        return result
    return result.endpoint if isinstance(result, _ProbeCrashed) else Lacks(f"{protocol}-route")


def _model_runs(server: Loaded, files: Loaded) -> bool:
    if any(isinstance(_probe_once(server, files, protocol), Endpoint) for protocol in PROTOCOLS):
        return True
    # The server may have a chat format although the model has no template. Any response then shows it.
    return isinstance(_probe_once(server, files, "chat"), Unsupported) and not isinstance(
        server.operation(Server.chat)({"messages": TWO_TURN_CHAT[:1], "max_tokens": 1}), Raised
    )


def _probe_once(server: Loaded, files: Loaded, protocol: str) -> ProbeResult:
    if (server, protocol) not in _PROBE_RESULTS:
        try:
            result: ProbeResult = _probe(list(_candidate_settings(server, protocol, files, server.served)))
        except (Unsupported, CannotJudge) as error:
            result = error
        _PROBE_RESULTS[server, protocol] = result
    return _PROBE_RESULTS[server, protocol]


def _candidate_settings(server: Loaded, protocol: str, files: Loaded, model: Model) -> Iterator[Endpoint]:
    """The endpoint as the model's template implies, and then with each content prefix a parser may need."""
    endpoint, encode = Endpoint(server, control_words_of(model), protocol), script_encoder(model)
    if not endpoint.chat:
        yield endpoint
        return
    word_id, word = next(iter(endpoint.control_words.script_words.items()))
    question = [{"role": "user", "content": f"Say {word}"}]
    prompt = str(chat_template_renderer(files, model)(question))
    if word_id not in (ids := encode(prompt)):
        raise Unsupported("the chat template drops the user's message; run with --runtime files for details")
    endpoint = replace(
        endpoint,
        needs_content_parts=model_needs_content_parts(files, model),
        max_echo_span=smallest_span(len(ids) + MAX_MESSAGE_TOKENS),
        suffix_length=ids[::-1].index(word_id),
    )
    yield endpoint
    answered = str(chat_template_renderer(files, model, prompt=False)([*question, TWO_TURN_CHAT[1]]))
    prefixes = []
    if answered.startswith(prompt):
        prefixes.append(answered.removeprefix(prompt).rpartition(TWO_TURN_CHAT[1]["content"])[0])
    prefixes += [f"</{tag}>" for tag in re.findall(r"<(\w+)>\s*$", prompt)]  # closes an open <think>
    for prefix in filter(vocabulary_of(model).added_tokens_in, prefixes):
        yield replace(endpoint, content_prefix_ids=encode(prefix))


def _probe(candidates: list[Endpoint]) -> Endpoint:
    """Returns the first candidate through which the model follows a simple script.

    A nearly correct response is accepted too, so that a finding can report what is wrong with it.
    """
    default = candidates[0]
    tokens = dict(list(default.control_words.script_words.items())[:PROBE_OUTPUT_LENGTH])
    # Padded so that it needs as much context as the longest later request with its response.
    ids = [*tokens, *[next(iter(tokens))] * (default.max_echo_span * 3 // 2 - PROBE_OUTPUT_LENGTH)]
    expected = " ".join(tokens.values())
    responses: dict[Endpoint, Any] = {}
    for endpoint in _then_with_measured_suffix(candidates):
        responses[endpoint] = response = endpoint.operation(
            endpoint.request_to_generate(ids, PROBE_OUTPUT_LENGTH)
        )
        if is_crash_or_hang(response):
            break
        if _text_or_empty(response).strip() == expected:
            return endpoint
    for endpoint, response in responses.items():
        if " ".join(expected.split()[2:-2]) in _text_or_empty(response):
            return endpoint

    response, request = responses[default], default.request_to_generate(ids, PROBE_OUTPUT_LENGTH)
    runtime = default.server.runtime
    name = f"The server at {runtime.path}" if runtime.is_external_server else runtime.name
    problem = f"{name} failed a first simple request to {default.path} for the tiny test model"
    if isinstance(response, Raised):
        problem += f" ({response})."
    else:
        problem += f": it returned {_text_or_empty(response)[:60]!r}, expected {expected[:60]!r}."
    if re.match("crash|.*: HTTP 500", str(response)) and not _context_is_too_short(response, len(ids)):
        raise _ProbeCrashed(f"{problem} It probably could not load the model: see its log.", default)
    cause = _likely_cause(response, len(ids), resend=lambda: default.operation(request))
    raise CannotJudge(f"{problem} {cause}")


def _then_with_measured_suffix(candidates: list[Endpoint]) -> Iterator[Endpoint]:
    """Yields the candidates, and then copies with the suffix length that the server really uses.

    A server may apply its own template. Each token that it adds after a script makes the model skip one id,
    so the first token generated shows how many it adds.
    """
    yield from candidates
    default = candidates[0]
    ruler = dict(list(default.control_words.script_words.items())[:MAX_MEASURED_SUFFIX_LENGTH])
    response = default.operation(default.request(default.control_words.prompt_for(list(ruler)), 1))
    word = "" if isinstance(response, Raised) else (response["reasoning"] + response["text"]).strip()
    if word not in ruler.values():
        return
    measured = list(ruler.values()).index(word)
    if measured != default.suffix_length:
        extra = max(0, measured - default.suffix_length)
        for candidate in candidates:
            yield replace(candidate, suffix_length=measured, extra_suffix_length=extra)


def is_crash_or_hang(output: Any) -> bool:
    return isinstance(output, Raised) and output.type in Raised.CRASH_AND_HANG_TYPES


def _text_or_empty(response: Any) -> str:
    return "" if isinstance(response, Raised) else response["text"]


def _context_is_too_short(response: Any, span: int) -> bool:
    if isinstance(response, Raised):
        return re.search("(?i)context|too long|max.{0,20}len", response.message) is not None
    prompt_tokens = isinstance(response["usage"], dict) and response["usage"].get("prompt_tokens")
    return isinstance(prompt_tokens, int) and 0 < prompt_tokens < 2 * span


def _likely_cause(response: Any, span: int, resend: Callable[[], Any]) -> str:
    if _context_is_too_short(response, span):
        return f"The server's context is probably too short: allow at least {4 * span} tokens per request."
    if isinstance(response, Raised):
        return "Check that the URL ends in /v1, and that the model from `llm-conformance scripted` is loaded."
    if _text_or_empty(resend()) != _text_or_empty(response):
        return (
            "The same request returned different text the second time, so the server probably forces "
            "sampling. It must allow temperature 0."
        )
    return "The server probably serves another model: serve the one that `llm-conformance scripted` writes."
