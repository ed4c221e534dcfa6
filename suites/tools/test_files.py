"""How a model's own chat template renders tools, calls and results, and what its switches change."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llm_conformance.adapters.values import Conversation
from llm_conformance.harness.api import Check, Failure, Given, NotJudged, Sweep
from llm_conformance.suites.shared.files.model_files import ModelFiles, file_rule
from llm_conformance.suites.shared.prompts import common_prefix_length
from llm_conformance.suites.shared.relations import starts_with
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    template_called_raise_exception,
)
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.conversations import conversations_where
from llm_conformance.suites.tools.messages import Json, calls_in, in_usual_order, tools_for
from llm_conformance.suites.tools.prompts import NO_TOOL_SCHEMA
from llm_conformance.suites.tools.tagging import TAG_PATTERN, TaggedConversation
from llm_conformance.suites.tools.tool_template import (
    CALL_TURN,
    CONVERSATION_WITH_ONE_CALL,
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
    cached_tool_template,
)

# For each aspect of a TaggedConversation: the claim's label, and why a failure matters.
CLAIMS_BY_ASPECT = {
    "tools": ("tools", "The model cannot reliably call a tool whose definition it does not see."),
    "descriptions": ("tools in full", "The model sees an incomplete or altered tool schema."),
    "calls": ("calls", "The model sees a different call than it made, in later turns and in training."),
    "later calls": (
        "parallel calls",
        "The model gets a result for a call that it does not see as it made it.",
    ),
    "results": ("results", "The model does not see the tool's result as it was returned."),
    "results unchanged": (
        "results unchanged",
        "Unless the model was trained that way, render the result unchanged, without trim or tojson.",
    ),
    "content": ("text beside a call", "The model does not see its own earlier message as it wrote it."),
    "reasoning": ("reasoning before a call", "The model loses its reasoning between a call and its result."),
}
# Message formats that a template need not accept, but that servers pass to it anyway.
CLAIMS_BY_VARIANT = {
    "results as parts": (
        "results in parts",
        "The OpenAI protocol allows a tool result as a list of content parts, and some servers pass it on.",
    ),
    "arguments as object": (
        "arguments as an object",
        "The template accepts arguments only as a JSON string, but most servers pass an object.",
    ),
}
WARNING_ONLY_ASPECTS = ("descriptions", "results unchanged", "content", "reasoning")  # often intended
NOTHING_TO_FIND = NotJudged("nothing-to-find", "the conversation does not contain what this check looks for")


@file_rule("tools.prompt", tokenizer=False)
def test_nothing_lost(files: ModelFiles, check: Check) -> None:
    """The template renders every tool, call, argument and result exactly once, and unchanged."""
    template = cached_tool_template(files)
    template.require_tool_support()
    check_aspect = partial(_check_aspect, template, check)
    # A template that never reads the tools, or the calls, leaves them to the caller. That is only a warning.
    if check_aspect("tools", CONVERSATION_WITH_ONE_CALL, warn=not template.reads_tools_variable):
        check_aspect("tools")
        check_aspect("descriptions")
    if template.renders_calls and not check_aspect("results"):
        return  # a call is located by the result that follows it
    if not check_aspect("calls", CONVERSATION_WITH_ONE_CALL, warn="tool_calls" not in template.source):
        return
    check_aspect("calls")
    check_aspect("later calls", warn=_call_ends_turn(template))
    check_aspect("results unchanged")
    check_aspect("results", CONVERSATION_WITH_ONE_CALL | {"parts": True}, variant="results as parts")
    if template.message_format.arguments_as_string:
        check_aspect("calls", CONVERSATION_WITH_ONE_CALL, variant="arguments as object")
    check_aspect("content")
    if template.message_format.reasoning_keys:
        check_aspect("reasoning")


def _check_aspect(
    template: ToolTemplate,
    check: Check,
    aspect: str,
    only: Json | None = None,
    warn: bool = False,
    variant: str = "",
) -> bool:
    """States the claim on the conversation `only`, or else on every conversation that has this aspect."""
    label, why_it_matters = CLAIMS_BY_VARIANT[variant] if variant else CLAIMS_BY_ASPECT[aspect]
    template_name = template.files.describe_setting_location(template.location)
    format, as_parts = template.message_format, variant == "results as parts"
    if variant == "arguments as object":
        format = replace(format, arguments_as_string=False)

    tagged: dict[str, TaggedConversation] = {}

    def with_tags(conversation: Json) -> TaggedConversation:
        if (key := repr(conversation)) not in tagged:
            tagged[key] = add_tags(conversation)
        return tagged[key]

    def add_tags(conversation: Json) -> TaggedConversation:
        turns = conversation["turns"]
        if format.empty_content is None and aspect != "content":  # it renders calls only if content is None
            turns = [turn | {"content": ""} if turn.get("calls") else turn for turn in turns]
        return TaggedConversation(template, conversation | {"turns": turns, "parts": as_parts}, format)

    def tagged_request(conversation: Json) -> Conversation:
        request = with_tags(conversation).request
        if aspect in ("tools", "descriptions"):  # so that names are found only in the tool definitions
            return {**request, "messages": template.request(CONVERSATION_WITHOUT_CALLS)["messages"]}
        return request

    def has_aspect(conversation: Json) -> bool:
        """Leaves out what the format cannot express, such as parallel calls."""
        if not with_tags(conversation).patterns.get(aspect):
            return False
        request = tagged_request(conversation)
        return bool(template.render(request)) or not template_called_raise_exception(
            template.render_pipeline()(request)
        )

    def expected_patterns(conversation: Json) -> Any:
        if not (patterns := with_tags(conversation).patterns.get(aspect)):
            return NOTHING_TO_FIND
        if as_parts:  # the text must not be quoted, as it would be in a printed Python list
            return {item: f"(?<!'){pattern}|(?<='){pattern}(?!')" for item, pattern in patterns.items()}
        return patterns if tools_for(calls_in(conversation)) else NO_TOOL_SCHEMA

    def excuse(failure: Failure) -> NotJudged | None:
        """A template may reject what its format cannot express, but not the simplest call.

        Any other exception is reported by the claims that are not warnings.
        """
        may_reject = bool(variant) or failure.input != CONVERSATION_WITH_ONE_CALL
        if (template_called_raise_exception(failure.actual) and may_reject) or (
            failure.raised and aspect in WARNING_ONLY_ASPECTS
        ):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        return None

    def explain(failure: Failure) -> str:
        if failure.raised:
            summary = f"{template_name} raises an error on a conversation with tools ({failure.raised})."
            return f"{summary} {why_it_matters}" if variant else summary
        return f"{template_name} {_describe_wrong_item(failure)}. {why_it_matters}"

    return check.that(
        f"{label} in {template.location}",
        template.render_pipeline().given(tagged_request),
        expected_patterns,
        *([Given([only])] if only else conversations_where(template, has_aspect)),
        relation=outputs.each_occurs_once,
        show=lambda f: (
            [f"{item}, once" for item in outputs.missing_or_repeated(f.actual, f.expected)],
            f.actual,
        ),
        excuse=excuse,
        warn=lambda f: (
            warn or variant or aspect in WARNING_ONLY_ASPECTS or template_called_raise_exception(f.actual)
        ),
        explain=explain,
    )


def _describe_wrong_item(failure: Failure) -> str:
    item, count = next(iter(outputs.missing_or_repeated(failure.actual, failure.expected).items()))
    if count:
        return f"renders {item} {count} times instead of once"
    tags = re.findall(TAG_PATTERN, failure.expected[item])
    if len(set(tags)) == 1 and (context := re.search(f"(?s).{{0,30}}{tags[0]}.{{0,30}}", failure.actual)):
        return f"changes {item}: the prompt has {context[0]!r} ({tags[0]} is a tag that the test inserted)"
    return f"drops or changes {item}"


def _call_ends_turn(template: ToolTemplate) -> bool:
    """If a call has its own end-of-turn marker, the model can make only one call per turn."""
    with_call, with_text = (template.render_turn(turn, {}) or "" for turn in (CALL_TURN, {}))
    usual_end = with_text.rpartition("Answer")[2].strip()
    return bool(usual_end) and not with_call.rstrip().endswith(usual_end)


@file_rule("tools.prompt", tokenizer=False)
def test_no_message_lost(files: ModelFiles, check: Check) -> None:
    """In whatever order messages come, the template renders each once or rejects the conversation."""
    template = cached_tool_template(files)
    template.require_tool_support()

    def tagged_request(conversation: Json) -> Conversation:
        request = template.request(conversation)
        for index, message in enumerate(request["messages"]):
            if message["role"] not in ("assistant", "tool"):
                message["content"] = f"Mark{index}x"
        return request

    def expected_patterns(conversation: Json) -> Any:
        request = tagged_request(conversation)
        if template.render(request) is None:
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        return {
            f"message {index + 1} (role {message['role']})": f"Mark{index}x"
            for index, message in enumerate(request["messages"])
            if message["role"] not in ("assistant", "tool")
        }

    check.that(
        f"messages in any order in {template.location}",
        template.render_pipeline().given(tagged_request),
        expected_patterns,
        *conversations_where(
            template, lambda each: each != in_usual_order(each) and template.render(tagged_request(each))
        ),
        relation=outputs.each_occurs_once,
        show=lambda f: (
            [f"{item}, once" for item in outputs.missing_or_repeated(f.actual, f.expected)],
            f.actual,
        ),
        warn=True,  # a server can rename or merge such messages first
        explain=lambda f: (
            f"{files.describe_setting_location(template.location)} {_describe_wrong_item(f)}, and raises no "
            "error. The protocol allows such a conversation."
        ),
    )


@file_rule("tools.prompt", tokenizer=False)
def test_turn_opens(files: ModelFiles, check: Check) -> None:
    """After a tool result, the template's generation prompt opens the assistant's turn."""
    template = cached_tool_template(files)
    template.require_tool_support()

    def text_after(conversation: Json, last_text: str) -> tuple[str, str] | None:
        """What follows the last message: in the generation prompt, and up to an answer in a finished chat."""
        request = template.request(conversation)
        prompt, answered = (
            template.render(request),
            template.render_with_turn(request, {}, template.message_format),
        )
        if not (
            prompt and answered and last_text in prompt and "Answer" in answered.rpartition(last_text)[2]
        ):
            return None
        return prompt.rpartition(last_text)[2], answered.rpartition(last_text)[2].partition("Answer")[0]

    def expected_ending(conversation: Json) -> Any:
        after_user = text_after(conversation | {"turns": []}, "Question")
        after_result = text_after(conversation, "Result")
        if not (after_user and after_result):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        # The model itself generates this after a user message too, for example an empty reasoning block.
        generated_by_model = after_user[1][common_prefix_length(*after_user) :]
        return outputs.text_from_last_result("Result" + after_result[1].removesuffix(generated_by_model))

    check.that(
        f"turn after a result in {template.location}",
        template.render_pipeline().given(template.request).then(outputs.text_from_last_result),
        expected_ending,
        Sweep(
            lambda: [
                CONVERSATION_WITH_ONE_CALL | {"switches": switches} for switches in template.switch_settings
            ]
        ),
        relation=starts_with,
        explain=lambda _: (
            f"After a tool result, {files.describe_setting_location(template.location)} does not end the "
            "prompt with the assistant header. The model may continue the tool result, or generate the "
            "header itself. Render the header under {% if add_generation_prompt %}, whatever the role of the "
            "last message is."
        ),
    )


@file_rule("tools.prompt", tokenizer=False)
def test_prefix(files: ModelFiles, check: Check) -> None:
    """Whatever template variables such as `enable_thinking` are set to, one turn's prompt is a prefix of the
    next turn's.
    """
    template = cached_tool_template(files)

    def check_prefix(
        later_prompt: str, turn: Json, settings: list[Any], make_request: Callable[[Json], Conversation]
    ) -> None:
        def first_prompt(conversation: Json) -> Any:
            prompt = template.render(make_request(conversation | {"turns": []}))
            return (
                prompt
                if prompt and template.render(make_request(conversation)) is not None
                else SKIP_CHAT_THAT_DOES_NOT_RENDER
            )

        def explain(failure: Failure) -> str:
            switches = "".join(f" and {name}={value}" for name, value in failure.input["switches"].items())
            return (
                f"With {files.describe_setting_location(template.location)}{switches}, a conversation's "
                f"first prompt is not a prefix of the {later_prompt}. Servers cannot reuse their cache past "
                "the first difference, and the model sees different tokens in training on whole chats than "
                "in serving."
            )

        check.that(
            f"prefix of the {later_prompt} in {template.location}",
            template.render_pipeline().given(make_request),
            first_prompt,
            Sweep(lambda: [{"turns": [turn], "switches": switches} for switches in settings]),
            relation=starts_with,
            warn=True,
            explain=explain,
        )

    def request_without_tools(conversation: Json) -> Conversation:
        return {**template.request(conversation), "tools": []}

    # chat.prefix covers the default switches without tools.
    check_prefix("next prompt", {}, template.switch_settings[1:], request_without_tools)
    if template.renders_calls:
        check_prefix("prompt after a call", CALL_TURN, template.switch_settings, template.request)
