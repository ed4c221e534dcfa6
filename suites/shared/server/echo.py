"""Makes the scripted model echo the prompt that it received, and computes what that prompt should be."""

from collections.abc import Callable
from typing import Any

from llm_conformance.adapters.values import Body, Messages
from llm_conformance.fixtures.facts import declared_special_token_ids
from llm_conformance.fixtures.formats.messages import developer_as_system, with_content_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.control_words import DEFAULT_SPAN, SPANS, smallest_span
from llm_conformance.harness.api import Check, Loaded, NotJudged, Pipeline
from llm_conformance.suites.shared.prompt_ids import valid_bos_eos
from llm_conformance.suites.shared.server.endpoints import Endpoint, is_crash_or_hang, shortest_limit
from llm_conformance.suites.shared.server.responses import echoed_prompt, prompt_tokens_or_refusal
from llm_conformance.suites.shared.template import chat_template_renderer, default_template_variable_sets
from llm_conformance.suites.shared.text.expected import expected_encoding

SECOND_PART_TEXT = "More"
SIMPLE_CHAT = [{"role": "user", "content": "One"}]
NO_EXPECTED_PROMPT = NotJudged(
    "no-expected-prompt", "the model's files do not determine which token ids this prompt should have"
)
CANNOT_ECHO = NotJudged("prompt-not-echoable", "the tiny test model cannot echo this prompt")
UNREADABLE_ECHO = NotJudged("echo-unreadable", "the model's echo of its prompt could not be decoded")


class PromptEcho:
    """Echoes prompts through one endpoint. An input is a list of messages, or the text of a completion."""

    def __init__(
        self, endpoint: Endpoint, files: Loaded, two_parts: bool = False, extra_tokens: int = 3
    ) -> None:
        """With `two_parts`, the last message is sent as two content parts.

        The echo is `extra_tokens` longer than the expected prompt, to reveal tokens that the server adds.
        """
        model = endpoint.server.served
        self.endpoint, self._model, self._two_parts, self._margin = endpoint, model, two_parts, extra_tokens
        self._encode = expected_encoding(oracle_of(model), True)
        variable_sets = default_template_variable_sets(model) if endpoint.chat else []
        self._renderers = [chat_template_renderer(files, model, **variables) for variables in variable_sets]
        self._prompts_by_input: dict[str, list[list[int]]] = {}

    def can_be_decoded(self, check: Check) -> bool:
        """An echo has no content prefix, so a parser that waits for one may withhold or reject it."""
        if not self.endpoint.content_prefix_ids:
            return True
        echoed = self.pipeline(echoed_prompt)(SIMPLE_CHAT)
        if isinstance(echoed, list) or is_crash_or_hang(echoed):
            return True
        check.lacks("unformatted-answers")
        return False

    def pipeline(self, decode: Callable[..., Any]) -> Pipeline:
        """A pipeline that sends an input, and applies `decode` to the echo."""
        echo_words = list(self.endpoint.control_words.echo_words.values())
        return self.endpoint.operation.given(self.request).then(decode, echo_words=echo_words)

    def request(self, input: Any) -> Body:
        input, span = self._with_span_selector(input)
        all_in_parts = self.endpoint.needs_content_parts
        if self.endpoint.chat and (self._two_parts or all_in_parts):
            *earlier, last = with_content_parts(input)
            if self._two_parts:
                last["content"] += [{"type": "text", "text": SECOND_PART_TEXT}]
            input = [*(earlier if all_in_parts else input[:-1]), last]
        return self.endpoint.request(input, 2 * span)

    def has_expected_prompt(self, input: Any) -> bool:
        return bool(self._valid_prompts(input))

    def expected_prompts(self, input: Any) -> Any:
        """The ids of each valid prompt for the request that is sent for this input."""
        if not self._valid_prompts(input):
            return NO_EXPECTED_PROMPT
        input, span = self._with_span_selector(input)
        valid, control_words = self._valid_prompts(input), self.endpoint.control_words
        if not valid:
            return CANNOT_ECHO
        selectors = [
            control_words.span_selectors[id] for id in valid[0] if id in control_words.span_selectors
        ]
        intended = [] if span == DEFAULT_SPAN else [control_words.selector_for(span)]
        fits = max(map(len, valid)) < span <= self.endpoint.max_echo_span
        if fits and selectors == intended and all(map(control_words.can_echo, valid)):
            return valid
        return CANNOT_ECHO

    def _with_span_selector(self, input: Any) -> tuple[Any, int]:
        """Returns the input and its span.

        If the default span is too short, a selector is added to the last text, keeping its start and end.
        """
        surplus = self._surplus(input)
        if self._tokens_needed(input, surplus) <= DEFAULT_SPAN:
            return input, DEFAULT_SPAN
        needed = self._tokens_needed(self._with_selector(input, max(SPANS)), surplus)
        span = smallest_span(max(needed, DEFAULT_SPAN + 1))
        return self._with_selector(input, span), span

    def _surplus(self, input: Any) -> int:
        """How many more tokens than expected the server's prompt is known to have."""
        return 0

    def _tokens_needed(self, input: Any, surplus: int) -> int:
        expected = self._expected_length(input) + surplus + self._margin
        # A server's template that adds extra tokens after a message may add as many before it.
        extra = 2 * self.endpoint.extra_suffix_length * (len(input) if self.endpoint.chat else 1)
        return min(max(SPANS), max(expected, min(expected + extra, self.endpoint.max_echo_span)))

    def _expected_length(self, input: Any) -> int:
        return max(map(len, self._valid_prompts(input)), default=0)

    def _with_selector(self, input: Any, span: int) -> Any:
        text = input[-1]["content"] if self.endpoint.chat else input
        # The text stays whole: splitting it would create token boundaries that the input does not show.
        text = f"{text[:8]} a {self.endpoint.control_words.selector_for(span)} {text}"
        return [*input[:-1], input[-1] | {"content": text}] if self.endpoint.chat else text

    def _valid_prompts(self, input: Any) -> list[list[int]]:
        if (key := repr(input)) not in self._prompts_by_input:
            self._prompts_by_input[key] = self._render_and_encode(input)
        return self._prompts_by_input[key]

    def _render_and_encode(self, input: Any) -> list[list[int]]:
        if not self.endpoint.chat:
            ids = self._encode(input) if input else NO_EXPECTED_PROMPT
            if isinstance(ids, NotJudged):
                return []
            return [before + ids + after for before, after in valid_bos_eos(self._model)]
        if not self.endpoint.can_express(messages=input):
            return []
        # The protocol does not say how two content parts are joined.
        endings = (
            [joiner + SECOND_PART_TEXT for joiner in ("", "\n", " ", "\n\n")] if self._two_parts else [""]
        )
        chats = [[*input[:-1], input[-1] | {"content": input[-1]["content"] + ending}] for ending in endings]
        readings = [chats]
        if any(message["role"] == "developer" for message in input):
            readings.insert(0, list(map(developer_as_system, chats)))
        valid: list[Any] = []
        for reading in readings:
            rendered = [render(chat) for render in self._renderers for chat in reading]
            if all(isinstance(text, str) for text in rendered) and not self._drops_instructions(reading[0]):
                valid += rendered
            elif not valid:
                return []  # a server may preserve the message in some other way
        return self._encode_all(list(dict.fromkeys(valid)))

    def _encode_all(self, rendered: list[Any]) -> list[list[int]]:
        """The ids of each text. Empty if the oracle cannot encode one of them."""
        id_lists = list(map(self._encode, rendered))
        return [] if any(isinstance(ids, NotJudged) for ids in id_lists) else id_lists

    def _drops_instructions(self, chat: Messages) -> bool:
        """Whether the template leaves out one of these system or developer messages."""
        tags = {
            index: f"Rule{index}x" for index, m in enumerate(chat) if m["role"] in ("system", "developer")
        }
        tagged = [message | {"content": tags.get(index, "Text")} for index, message in enumerate(chat)]
        return bool(tags) and not all(map(str(self._renderers[0](tagged)).__contains__, tags.values()))


class MeasuredPromptEcho(PromptEcho):
    """For arbitrary inputs. It first asks the server how long its prompt is, and makes room for all of it.

    An echo that is too short loses the start of the prompt, which makes a known fault look like a new one.
    """

    def __init__(self, endpoint: Endpoint, files: Loaded) -> None:
        super().__init__(endpoint, files)
        self._surplus_by_input: dict[str, int] = {}

    def _surplus(self, input: Any) -> int:
        if (key := repr(input)) not in self._surplus_by_input:
            # With this selector, the prompt differs from the echoed one, so that is not served from a cache.
            measured = self._with_selector(input, max(SPANS))
            request = self.endpoint.request(
                with_content_parts(measured) if self.endpoint.needs_content_parts else measured,
                shortest_limit(self.endpoint.protocol),
            )
            count = self.endpoint.operation.then(prompt_tokens_or_refusal)(request)
            expected = self._expected_length(measured)
            self._surplus_by_input[key] = max(0, count - expected) if expected and type(count) is int else 0
        return self._surplus_by_input[key]


def with_added_bos(model: Model, id_lists: list[list[int]]) -> list[list[int]]:
    """A server may add BOS to a prompt that has none. Only serve.prompt warns about that."""
    return id_lists + [
        [bos, *ids] for ids in id_lists for bos in declared_special_token_ids(model, "bos") if bos != ids[0]
    ]
