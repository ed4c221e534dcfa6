"""The endpoints of a server that runs the real model, and the greedy answers from which checks are
derived.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.protocol import Deployment
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.formats.messages import with_content_parts
from llm_conformance.harness.api import Check, Failure, Loaded, NotJudged, Pipeline
from llm_conformance.suites.shared.prompt_ids import Prompt
from llm_conformance.suites.shared.server.endpoints import (
    ENDPOINT_MISSING_PATTERN,
    chosen_protocols,
    protocol_operation,
    shortest_limit,
)
from llm_conformance.suites.shared.server.predictions import prediction
from llm_conformance.suites.shared.stories import Story
from llm_conformance.suites.shared.template import model_needs_content_parts

ANSWER_TOKENS = 24
TOP_LOGPROBS = 5  # the most that every server allows
CANDIDATE_PROMPTS = 4
CLEAR_LEAD = 0.1  # in log probability, of the best token over the second
CONFIRMATIONS = 2
NEAR_TIE = NotJudged("near-tie", "the server's greedy answer varies between identical requests")


@dataclass(frozen=True, eq=False)
class RealEndpoint:
    server: Loaded
    files: Loaded
    protocol: str

    @property
    def chat(self) -> bool:
        return self.protocol != "completions"

    @property
    def deployment(self) -> Deployment:
        assert self.server.load.deployment
        return self.server.load.deployment

    @property
    def operation(self) -> Pipeline:
        return protocol_operation(self.server, self.protocol)

    def request(self, prompt: Prompt, max_tokens: int = ANSWER_TOKENS) -> Body:
        """For a chat protocol, a text becomes the user's message."""
        if self.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and model_needs_content_parts(self.files, self.server.model):
            prompt = with_content_parts(prompt)
        return {
            "messages" if self.chat else "prompt": prompt,
            "max_tokens": max(max_tokens, shortest_limit(self.protocol)),
            "temperature": 0,
        }

    def can_express(self, **fields: Any) -> bool:
        return bool(PROTOCOLS[self.protocol].can_express(self.request("a") | fields))

    @cached_property
    def first_response(self) -> Any:
        return self.operation.run([self.request("Red, green and", 1)])[0]

    @property
    def is_offered(self) -> bool:
        """Hosted providers refuse text completions for a chat model with a 400."""
        response, pattern = self.first_response, ENDPOINT_MISSING_PATTERN
        return not (
            isinstance(response, Raised)
            and re.search(pattern if self.chat else f"{pattern}|HTTP 400 ", str(response))
        )

    @cached_property
    def has_logprobs(self) -> bool:
        fields = {"logprobs": True, "top_logprobs": TOP_LOGPROBS, "may_refuse": True}
        if not self.can_express(**fields):
            return False
        output = self.operation.then(prediction)(self.request("Red, green and", 2) | fields)
        return isinstance(output, dict) and bool(output["steps"])

    def request_with_logprobs(self, prompt: Prompt, max_tokens: int = ANSWER_TOKENS) -> Body:
        """They are asked for only if the server gives them."""
        fields = {"logprobs": True, "top_logprobs": TOP_LOGPROBS} if self.has_logprobs else {}
        return self.request(prompt, max_tokens) | fields | {"protocol": self.protocol}

    @cached_property
    def steady_prompt(self) -> Prompt:
        """A prompt whose greedy answer is long and has no near tie, or else the closest to that."""
        if (
            self.protocol in ("responses", "messages")
            and (chat := endpoint_of(self.server, self.files, "chat")).works
        ):
            return chat.steady_prompt
        leads = []
        for number in range(CANDIDATE_PROMPTS):
            story = Story(f"{self.server.runtime.options.seed}:steady:{number}", 45).text
            prompt = (
                f"Repeat this text: {story}"
                if self.chat
                else f"{story} {story} {story[: story.index(' key')]}"
            )
            leads.append((self._smallest_lead(prompt), number, prompt))
            if leads[-1][0] >= CLEAR_LEAD:
                break
        return max(leads)[2]

    def _smallest_lead(self, prompt: Prompt) -> float:
        ask = self.operation.then(prediction)
        output = ask(request := self.request_with_logprobs(prompt))
        if isinstance(output, Raised) or len(output["text"]) < 2 * ANSWER_TOKENS:
            return -1
        if not output["steps"]:
            return CLEAR_LEAD if ask(request) == output else 0
        ranked = [sorted(step["top"].values(), reverse=True) for step in output["steps"]]
        return float(min(values[0] - values[1] for values in ranked if len(values) > 1))

    def ask_steady_prompt(self) -> Any:
        return self.operation(self.request(self.steady_prompt))

    @cached_property
    def answer(self) -> Any:
        """The response to the steady prompt. Like all later ones, it comes from a warm prompt cache."""
        return self.ask_steady_prompt()

    @property
    def works(self) -> bool:
        return not isinstance(self.first_response, Raised)

    def excuse_near_tie(self, failure: Failure) -> NotJudged | None:
        """A difference from the answer counts only if both sides repeat themselves."""

        def answer_repeats() -> bool:
            again = self.ask_steady_prompt()
            return not isinstance(again, Raised) and again["text"] == self.answer["text"]

        return unless_repeatable(failure, answer_repeats)


endpoint_of = cache(RealEndpoint)


def unless_repeatable(failure: Failure, reference_repeats: Callable[[], bool]) -> NotJudged | None:
    for _ in range(0 if failure.raised else CONFIRMATIONS):
        if not reference_repeats() or failure.claim.pipeline(failure.input) != failure.actual:
            return NEAR_TIE
    return None


def offered_endpoints(
    server: Loaded, files: Loaded, check: Check, protocols: Collection[str] = PROTOCOLS
) -> list[RealEndpoint]:
    offered = []
    for protocol in chosen_protocols(check, protocols):
        if protocol != "completions" and not server.model.chat_template:
            check.skip("the model has no chat template")
        elif (endpoint := endpoint_of(server, files, protocol)).is_offered:
            offered.append(endpoint)
        else:
            check.lacks(f"{protocol}-route")
    return offered


def real_endpoints(
    server: Loaded, files: Loaded, check: Check, protocols: Collection[str] = PROTOCOLS
) -> list[RealEndpoint]:
    """Those that answer a plain request. serve.prompt reports the others."""
    offered = offered_endpoints(server, files, check, protocols)
    for endpoint in offered:
        if not endpoint.works:
            endpoint.operation.raise_unless_runtime_is_at_fault(endpoint.first_response)
            check.blocked_by("serve.prompt", f"a plain request through {endpoint.protocol} fails")
    return [endpoint for endpoint in offered if endpoint.works]
