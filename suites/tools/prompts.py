"""The valid prompts for a conversation with tools. The claims on libraries and on servers share this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Unpack

from llm_conformance.harness.api import Check, ClaimOptions, NotJudged, Pipeline, Source
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    todays_date_template_variable,
)
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.tool_template import (
    CONVERSATION_WITH_ONE_CALL,
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
)

NO_TOOL_SCHEMA = NotJudged(
    "no-tool-schema", "the conversation calls one tool with two sets of parameters that fit no single schema"
)


def valid_prompts(
    template: ToolTemplate, conversation: Json, via_openai: bool, edit_request: Any = None
) -> Any:
    """With `via_openai`, this allows each way of converting OpenAI messages to the template's format."""
    native = template.message_format
    if not template.request(conversation)["tools"]:
        return NO_TOOL_SCHEMA
    requests = [template.request(conversation, native)]
    if via_openai:
        key_choices = [native.reasoning_keys]
        if native.reasoning_keys != ("reasoning_content",):
            key_choices.append(())  # a server may drop reasoning that the template reads under an unusual key
        parts_choices = [False, True] if conversation.get("parts") else [False]
        for parts, empty, keys, with_name in product(parts_choices, ("", None), key_choices, (True, False)):
            format = replace(native, empty_content=empty, reasoning_keys=keys, results_include_name=with_name)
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
    pipeline: Pipeline,
    expected: Callable[[Json], Any],
    sources: Sequence[Source],
    can_continue: Callable[[Json], bool] = lambda _: False,
    **options: Unpack[ClaimOptions],
) -> bool:
    """Checks a request with only tools, then one with a call, and then the sources. False if it stops early.

    A fault that affects every tool or every call would otherwise be found again in each conversation.
    `can_continue` says whether longer conversations are worth checking although that simple one failed.
    """
    for feature, simplest in (("tools", CONVERSATION_WITHOUT_CALLS), ("a call", CONVERSATION_WITH_ONE_CALL)):
        if isinstance(expected(simplest), NotJudged):
            continue
        held = check.control(f"{label} with {feature}", pipeline, expected, simplest, **options)
        if not (held or can_continue(simplest)):
            check.skip(f"longer conversations were not tested, because the simplest one with {feature} fails")
            return False
    check.that(label, pipeline, expected, *sources, **options)
    return True


def simplest_first_claims(label: str) -> dict[str, str]:
    """The labels that `check_simplest_first` uses, each with its kind of input."""
    return dict.fromkeys((label, f"{label} with tools", f"{label} with a call"), "conversation")
