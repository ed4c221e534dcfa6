"""The longest prompt that a server takes, and what it does with a longer one."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Effort, Failure, Given, Loaded, NotJudged, rule
from llm_conformance.suites.shared.prompt_ids import Prompt, context_length, valid_lengths
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.real_model import RealEndpoint, real_endpoints
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.stories import Story

FIRST_SIZE = 256
OVERSHOOT = 128  # limits are mostly powers of two, so each prompt is a little longer than one
ROOM_FOR_ANSWER = 32
BISECTIONS = 3
SLOWDOWN_PER_DOUBLING = 4  # attention's cost is quadratic
QUICK_SECONDS = 30
TOO_LONG_PATTERN = "(?i)context|too long|too large|max.{0,20}len"
REFUSED_WITH_ERROR = NotJudged("refused-with-5xx", "the server refuses a long prompt with a server error")


@dataclass
class _Search:
    """All prompts share their beginning, so a server with a prompt cache reads each token once."""

    endpoint: RealEndpoint
    model: Model
    check: Check
    accepted: int = 0
    shortfall: int = 0  # of the last accepted prompt's count, because of another template or tokenizer
    seconds: float = 0
    _prompts: dict[int, tuple[Prompt, int]] = field(default_factory=dict)

    def prompt_and_length(self, size: int) -> tuple[Prompt, int]:
        """A prompt of at most `size` tokens, and only a few less."""
        estimate = size
        while size not in self._prompts:
            text = Story(f"{self.check.options.seed}:context", estimate).text
            prompt: Prompt = [{"role": "user", "content": text}] if self.endpoint.chat else text
            if not (lengths := valid_lengths(self.endpoint.files, self.model, prompt)):
                raise Unsupported("the model's files do not determine the length of a prompt")
            if lengths[0] <= size and (estimate != size or size - lengths[0] < 16):
                self._prompts[size] = prompt, min(lengths)
            estimate = estimate * size // lengths[0] - 4
        return self._prompts[size]

    def attempt(self, size: int) -> Any:
        """The count of the prompt's tokens, the text of a refusal, or None if the claim failed."""
        pipeline = (
            self.endpoint.operation.given(
                lambda size: (
                    self.endpoint.request(self.prompt_and_length(size)[0], 1)
                    | {"may_refuse": True, "searches_context": True}
                )
            )
            .then(responses.prompt_tokens_or_refusal)
            .remembered()
        )
        started, allowance = time.monotonic(), 2 * self.shortfall + 8
        output = pipeline(size)
        self.seconds = time.monotonic() - started
        if size == FIRST_SIZE and type(output) is int:  # serve.prompt reports a constant difference
            allowance += max(0, min(self.prompt_and_length(size)[1] - output, FIRST_SIZE // 2))
        held = self.check.that(
            "whole or refused",
            pipeline,
            lambda size: self.prompt_and_length(size)[1] - allowance,
            Given([size]),
            relation=responses.is_at_least_or_refused,
            excuse=lambda f: (
                REFUSED_WITH_ERROR if f.raised and re.search(TOO_LONG_PATTERN, f.raised.message) else None
            ),
            show=lambda f: (
                {"prompt_tokens": self.prompt_and_length(f.input)[1]},
                {"prompt_tokens": f.actual},
            ),
            kind=lambda _: "truncation",
            explain=request_explainer(
                lambda f: f"The prompt had about {f.input:,} tokens." if f.raised else "", _describe
            ),
        )
        if held and type(output) is int:
            self.accepted = self.prompt_and_length(size)[1]
            self.shortfall = max(0, self.accepted - output)
        return (output.message if isinstance(output, Raised) else output) if held else None

    def narrow_down(self, refused: int, message: str) -> int:
        """Returns the smallest size that was refused. A refusal usually names the limit."""
        numbers = (int(number) for number in re.findall(r"\d{3,8}", message.replace(",", "")))
        if named := [number for number in numbers if self.accepted - ROOM_FOR_ANSWER < number < refused - 64]:
            size = min(named) - ROOM_FOR_ANSWER
            if size <= self.accepted or type(self.attempt(size)) is int:
                return min(named)
        for _ in range(BISECTIONS):
            middle = (self.accepted + refused) // 2
            if middle > FIRST_SIZE // 2 and type(self.attempt(middle)) is not int:
                refused = middle
        return refused


def _describe(failure: Failure) -> str:
    sent = failure.reported_values[0]["prompt_tokens"]
    return (
        f"The server silently truncates a prompt of {sent:,} tokens: it succeeds, but counts only "
        f"{failure.actual:,}. Give it a larger context, or make it refuse such prompts."
    )


def _sizes(longest: int) -> Iterator[int]:
    yield FIRST_SIZE
    size = 2 * FIRST_SIZE
    while size + 2 * OVERSHOOT < longest:
        yield size + OVERSHOOT
        size *= 2
    if longest > FIRST_SIZE:
        yield longest


@rule("serve.context", {"whole or refused": "token count"}, real_model=True)
def test_context(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A prompt up to the model's context length arrives whole or is refused. It is never cut silently."""
    if not (endpoints := real_endpoints(server, files, check)):
        return
    if responses.usage_counts(endpoints[0].first_response)["prompt_tokens"] is None:
        raise Unsupported("the server does not report prompt_tokens, so truncation cannot be seen")
    if not (limit := context_length(model)):
        raise Unsupported("the model's config does not give its context length")
    search = _Search(endpoints[0], model, check)
    cap = check.options.longest_prompt or limit
    ending = "" if limit <= cap else "Longer prompts were not tried at this effort. "
    patience, patience_name = check.options.timeout, "--timeout"
    if check.effort is Effort.QUICK and patience > QUICK_SECONDS:
        patience, patience_name = QUICK_SECONDS, f"the {QUICK_SECONDS} s that --effort quick allows for one"
    for size in _sizes(min(limit - ROOM_FOR_ANSWER, cap)):
        if search.seconds * SLOWDOWN_PER_DOUBLING > patience:
            ending = f"Longer prompts were not tried, because they might exceed {patience_name}. "
            break
        if type(output := search.attempt(size)) is not int:
            if output is None:
                ending = f"A prompt of about {size:,} does not arrive whole. "
            else:
                ending = f"The server's limit is at most {search.narrow_down(size, output):,}. "
            break
    check.measured(
        f"Usable context: a prompt of {search.accepted:,} tokens arrives whole. {ending}The model has "
        f"{limit:,}."
    )
