"""A finding on an OpenAI-protocol server, reduced to its requests and to how their responses are judged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.workers.handles import PipelineStep
from llm_conformance.harness.workers.pipeline import Pipeline

CLIENT_MODULE = "llm_conformance.adapters.shared.client"
MAX_TOKENS_LISTED = 12


@dataclass(frozen=True)
class Exchange:
    operation: str  # the client's function: a protocol's name, in_turn or at_once
    requests: list[Body]
    readers: tuple[PipelineStep, ...]  # they turn the client's output into the value that is compared

    @property
    def is_single(self) -> bool:
        return self.operation in PROTOCOLS

    @property
    def reader_names(self) -> list[str]:
        return [step.function.__name__ for step in self.readers]

    def read(self, output: Any) -> Any:
        for step in () if isinstance(output, Raised) else self.readers:
            output = step.function(output, **step.options)
        return output


@dataclass(frozen=True)
class ServerCase:
    server: Mapping[str, Any]  # how to start or reach it
    tested: Exchange
    expected: Any  # a value, or the Exchange that gives it
    relation: Callable[[Any, Any], Any]
    actual: Any
    comments: tuple[str, ...] = ()  # about the requests, one line each

    @property
    def raised(self) -> Raised | None:
        return self.actual if isinstance(self.actual, Raised) else None


def server_case(case: ReproCase) -> ServerCase | None:
    """None unless all of the finding's requests went through the shared client."""
    failure = case.failure
    server = getattr(failure.claim.pipeline.loaded.load, "server", None)
    pipelines = script.pipelines_of(case)
    exchanges = [exchange for pipeline in pipelines if (exchange := _exchange(pipeline, failure.input))]
    if not server or len(exchanges) < len(pipelines) or pipelines[-1].loaded is not pipelines[0].loaded:
        return None
    tested, *references = exchanges
    expected = references[0] if references else failure.expected
    loaded = failure.claim.pipeline.loaded
    scripted_requests = [] if loaded.load.deployment else tested.requests
    comments = dict.fromkeys(_describe_output(loaded.served, request) for request in scripted_requests)
    comments.pop("", None)
    return ServerCase(server, tested, expected, failure.claim.relation, failure.actual, tuple(comments))


def _exchange(pipeline: Pipeline, input: Any) -> Exchange | None:
    if not pipeline.steps or pipeline.steps[0].function.__module__ != CLIENT_MODULE:
        return None
    first, *readers = pipeline.steps
    sends_json = first.function.__name__ in (*PROTOCOLS, "in_turn", "at_once")
    if not sends_json or any(step.takes_loaded_object for step in readers):
        return None
    prepared = pipeline.prepare_input(input)
    requests = (
        prepared
        if isinstance(prepared, list)
        else [prepared | first.options | {"protocol": first.function.__name__}]
    )
    without_defaults = [
        {name: value for name, value in request.items() if (name, value) != ("stream", False)}
        for request in requests
    ]
    return Exchange(first.function.__name__, without_defaults, tuple(readers))


def prompt_text(request: Body) -> str:
    """The text of a completion's prompt, or of a chat's last message."""
    content = request["messages"][-1].get("content") if "messages" in request else request["prompt"]
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return content or ""


def _describe_output(model: Model, request: Body) -> str:
    if control_words_of(model).die_word in prompt_text(request).split():
        return "The prompt's rare words make the test model draw letters, whose logits fall by 0.35."
    ids, continuation = control_words_of(model).read_prompt(prompt_text(request))
    if not ids:
        return ""
    vocabulary = vocabulary_of(model)
    if len(ids) > MAX_TOKENS_LISTED:
        output = _quoted(vocabulary.to_bytes(ids))
    else:
        output = "the tokens " + " ".join(_quoted(vocabulary.to_bytes([id])) for id in ids)
    if continuation:
        return f"A prompt that ends with {literal(continuation)}, the start of that output, gets the rest."
    return f"The prompt's rare words make the test model generate {output}."


def _quoted(content: bytes) -> str:
    try:
        return literal(content.decode())
    except UnicodeDecodeError:
        return literal(content)
