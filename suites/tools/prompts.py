"""The sound prompts of a conversation with tools, for the claims on libraries and on servers."""

from dataclasses import replace
from itertools import product
from typing import Any

from llm_conformance.harness.api import NO_CLAIM, Check
from llm_conformance.suites.shared.template import todays_date
from llm_conformance.suites.tools import readings
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect
from llm_conformance.suites.tools.messages import Json

ASKED: Json = {"turns": []}


def sound_prompts(dialect: Dialect, wire: bool, conversation: Json, change: Any = None) -> Any:
    """Each sound one. A server has choices as it turns the protocol's messages into the template's."""
    own = dialect.form
    if not dialect.request(conversation)["tools"]:
        return NO_CLAIM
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
    return NO_CLAIM if first is None else list(dict.fromkeys(filter(None, [first, *others])))


def most_alike(sound: list[Any], actual: Any) -> Any:
    return max(sound, key=lambda each: readings.common_length(each, actual))


def parting(sound: list[str], got: str) -> str:
    right = most_alike(sound, got)
    at = max(0, readings.common_length(right, got) - 20)
    return (
        f"The prompt has {got[at : at + 70]!r}, where the model's own template gives {right[at : at + 70]!r}."
    )


def stepwise(check: Check, label: str, pipeline: Any, expected: Any, sources: Any, **details: Any) -> bool:
    """What goes wrong with any tool, or with any call, would else be found in every conversation."""
    for name, plain in (("tools", ASKED), ("a call", ONE_CALL)):
        if expected(plain) is not NO_CLAIM and not check.control(
            f"{label} with {name}", pipeline, expected, plain, **details
        ):
            check.skip(f"no longer conversation is judged, since the plainest with {name} fails")
            return False
    check.that(label, pipeline, expected, *sources, **details)
    return True


def stepwise_claims(label: str) -> dict[str, str]:
    return dict.fromkeys((label, f"{label} with tools", f"{label} with a call"), "conversation")
