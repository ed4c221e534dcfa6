"""The prompt that a library renders for a conversation with tools."""

from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Conversation
from llm_conformance.fixtures.facts import declared_special_token_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Loaded,
    NotJudged,
    classify_text_change,
    default_failure_summary,
    rule,
)
from llm_conformance.suites.shared.prompts import describe_prompt_difference, with_longest_common_prefix
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.template import SKIP_CHAT_THAT_DOES_NOT_RENDER, with_and_without_bos
from llm_conformance.suites.tools.conversations import conversations_where
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.prompts import check_simplest_first, simplest_first_claims, valid_prompts
from llm_conformance.suites.tools.tool_template import CONVERSATION_WITHOUT_CALLS, require_tool_template


@rule("tools.prompt", simplest_first_claims("prompt"))
def test_prompt(tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A conversation with tools, calls, results and reasoning renders exactly as in the model's template."""
    template = require_tool_template(files, model)
    bos_texts = list(map(vocabulary.token_text, declared_special_token_ids(model, "bos")))

    def expected_prompts(conversation: Json, via_openai: bool, may_omit_bos: bool) -> Any:
        valid = valid_prompts(template, conversation, via_openai)
        return (
            with_and_without_bos(bos_texts, valid)
            if may_omit_bos and not isinstance(valid, NotJudged)
            else valid
        )

    for operation in tokenizer.operations(Tokenizer.conversation, own_format=False):
        via_openai = operation.traits["wire_form"]
        check_simplest_first(
            check,
            "prompt",
            template,
            operation.given(partial(template.request, format=template.openai_format if via_openai else None)),
            partial(expected_prompts, via_openai=via_openai, may_omit_bos=operation.traits["omits_bos"]),
            relation=one_of,
            show=lambda f: (with_longest_common_prefix(f.expected, f.actual), f.actual),
            valid_outputs=lambda f: f.expected,
            kind=lambda f: classify_text_change(*f.reported_values),
            explain=lambda f: (
                f"The runtime fails on a conversation with tools that the chat template accepts: {f.raised}"
                if f.raised
                else describe_prompt_difference(f.expected, f.actual)
            ),
        )


@rule("tools.prompt", {"prompt by its own code": "conversation"})
def test_own_format(tokenizer: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A runtime's built-in formatter for that chat format matches it too, but need not list the tools."""
    template = require_tool_template(files, model)

    def simplified_request(conversation: Json) -> Conversation:
        """Such a formatter takes messages with either one call or one text."""
        turns = [{"calls": turn["calls"][:1]} if turn.get("calls") else {} for turn in conversation["turns"]]
        return {**template.request({"system": "Rules", "turns": turns}), "tools": []}

    for operation in tokenizer.operations(Tokenizer.conversation, own_format=True):
        simplest = simplified_request(CONVERSATION_WITHOUT_CALLS)
        prompt = operation(simplest)
        # A fine-tune may use a different format than its base. An error or a lost message is still a fault.
        keeps_messages = isinstance(prompt, str) and "Rules" in prompt and "Question" in prompt
        if keeps_messages and prompt != template.render(simplest):
            check.skip(
                "the runtime's built-in chat formatter is for a different format than the model's template"
            )
            continue
        check.that(
            "prompt by its own code",
            operation.given(simplified_request),
            lambda conversation: (
                template.render(simplified_request(conversation)) or SKIP_CHAT_THAT_DOES_NOT_RENDER
            ),
            *conversations_where(
                template, lambda conversation: template.render(simplified_request(conversation))
            ),
            explain=lambda f: (
                default_failure_summary(f) if f.raised else describe_prompt_difference([f.expected], f.actual)
            ),
        )
