"""The valid prompts for a conversation with tools. The claims on libraries and on servers share this."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, Unpack

from llm_conformance.harness.api import Check, ClaimOptions, NotJudged, Pipeline
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    todays_date_template_variable,
)
from llm_conformance.suites.tools.conversations import conversations_where
from llm_conformance.suites.tools.messages import PLAIN_DESCRIPTION, Json, calls_in, tools_of
from llm_conformance.suites.tools.tool_template import (
    CONVERSATION_WITH_ONE_CALL,
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
)

NO_TOOL_SCHEMA = NotJudged(
    "no-tool-schema", "the conversation calls one tool with two sets of parameters that fit no single schema"
)


def valid_prompts(
    template: ToolTemplate,
    conversation: Json,
    via_openai: bool,
    edit_request: Any = None,
    protocol: str = "chat",
) -> Any:
    """With `via_openai`, this allows each way of converting wire messages to the template's format."""
    native = template.message_format
    if not tools_of(conversation):
        return NO_TOOL_SCHEMA
    formats = [native]
    if via_openai and '"developer"' in json.dumps(conversation):
        # A server may rename the role. It must, if the template would otherwise lose the message.
        renamed = replace(native, developer_is_system=True)
        formats = [renamed] if template.drops_a_message(conversation, native) else [native, renamed]
    requests = [template.request(conversation, format) for format in formats]
    if via_openai:
        if template.drops_a_message(conversation, formats[0]):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER  # a server may preserve the message in some other way
        key_choices = [native.reasoning_keys]
        # A server may drop reasoning that the template reads under an unusual key, or that it did not sign.
        if native.reasoning_keys != ("reasoning_content",) or protocol != "chat":
            key_choices.append(())
        parts_choices = [False, True] if conversation.get("parts") else [False]
        if protocol == "messages" and native.arguments_as_string:  # the server gets them as an object
            formats += [replace(format, json_separators=(",", ":")) for format in formats]
        choices = product(formats, parts_choices, ("", None), key_choices, (True, False))
        for format, parts, empty, keys, with_name in choices:
            format = replace(format, empty_content=empty, reasoning_keys=keys, results_include_name=with_name)
            requests.append(template.request(conversation | {"parts": parts}, format))
        if today := todays_date_template_variable(template.source):
            requests += [{**request, "switches": request["switches"] | today} for request in requests]
    rendered = [template.render(edit_request(request) if edit_request else request) for request in requests]
    return (
        SKIP_CHAT_THAT_DOES_NOT_RENDER if rendered[0] is None else list(dict.fromkeys(filter(None, rendered)))
    )


def check_simplest_first(
    check: Check,
    label: str,
    template: ToolTemplate,
    pipeline: Pipeline,
    expected: Callable[[Json], Any],
    can_continue: Callable[[Json], bool] = lambda _: False,
    step: int = 1,
    **options: Unpack[ClaimOptions],
) -> Callable[[Json], bool]:
    """Checks a request with only tools, then one with a call, and then longer conversations.

    A fault that affects every description, tool or call would be found again in each conversation. So the
    search goes on without the feature that fails. Returns which conversations it covered.
    `can_continue` says whether a feature is worth keeping although its simplest conversation failed.
    """

    def works(feature: str, simplest: Json) -> bool:
        if isinstance(expected(simplest), NotJudged):
            return True
        return check.control(
            f"{label} with {feature}", pipeline, expected, simplest, **options
        ) or can_continue(simplest)

    plain = {"description": PLAIN_DESCRIPTION}
    any_description_works = works("tools", CONVERSATION_WITHOUT_CALLS)
    if not (any_description_works or works("tools", CONVERSATION_WITHOUT_CALLS | plain)):
        check.skip("longer conversations were not tested, because the simplest one with tools fails")
        return lambda _: False
    calls_work = works("a call", CONVERSATION_WITH_ONE_CALL | plain)
    if not calls_work:
        check.skip("conversations with calls were not tested, because the simplest one fails")

    def is_covered(conversation: Json) -> bool:
        has_working_description = (
            any_description_works or conversation.get("description") == PLAIN_DESCRIPTION
        )
        if not has_working_description or (calls_in(conversation) and not calls_work):
            return False
        return not isinstance(expected(conversation), NotJudged)

    check.that(label, pipeline, expected, *conversations_where(template, is_covered, step), **options)
    return is_covered


def simplest_first_claims(label: str) -> dict[str, str]:
    """The labels that `check_simplest_first` uses, each with its kind of input."""
    return dict.fromkeys((label, f"{label} with tools", f"{label} with a call"), "conversation")
