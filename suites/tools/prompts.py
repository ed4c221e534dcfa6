"""The sound prompts of a conversation with tools, for the claims on libraries and on servers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Unpack

from llm_conformance.harness.api import Check, ClaimOptions, NotJudged, Pipeline, Source
from llm_conformance.suites.shared.template import NOT_RENDERED, todays_date
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect
from llm_conformance.suites.tools.messages import Json

ASKED: Json = {"turns": []}
NO_SCHEMA = NotJudged("no-tool-schema", "two calls give one tool different parameters")


def sound_prompts(dialect: Dialect, wire: bool, conversation: Json, change: Any = None) -> Any:
    """Each sound one. A server has choices as it turns the protocol's messages into the template's."""
    own = dialect.form
    if not dialect.request(conversation)["tools"]:
        return NO_SCHEMA
    variants = [(conversation, own)]
    if wire:
        keys = [own.reasoning] + [()] * (own.reasoning != ("reasoning_content",))
        variants += [
            (
                conversation | {"parts": parts},
                replace(own, no_content=empty, reasoning=key, named_results=named),
            )
            for parts, empty, key, named in product(
                {False, bool(conversation.get("parts"))}, ("", None), keys, (True, False)
            )
        ]
    requests = [dialect.request(*each) for each in variants]
    if wire and (today := todays_date(dialect.source)):
        requests += [{**each, "switches": each["switches"] | today} for each in requests]
    first, *others = [dialect.render(change(each) if change else each) for each in requests]
    return NOT_RENDERED if first is None else list(dict.fromkeys(filter(None, [first, *others])))


def stepwise(
    check: Check,
    label: str,
    pipeline: Pipeline,
    expected: Callable[[Json], Any],
    sources: Sequence[Source],
    is_harmless: Callable[[Json], bool] = lambda _: False,
    **options: Unpack[ClaimOptions],
) -> bool:
    """What goes wrong with any tool, or with any call, would else be found in every conversation.

    `is_harmless` tells whether longer conversations are worth judging after that plain one has failed.
    """
    for name, plain in (("tools", ASKED), ("a call", ONE_CALL)):
        if isinstance(expected(plain), NotJudged):
            continue
        if not (
            check.control(f"{label} with {name}", pipeline, expected, plain, **options) or is_harmless(plain)
        ):
            check.skip(f"no longer conversation is judged, since the plainest with {name} fails")
            return False
    check.that(label, pipeline, expected, *sources, **options)
    return True


def stepwise_claims(label: str) -> dict[str, str]:
    return dict.fromkeys((label, f"{label} with tools", f"{label} with a call"), "conversation")
