"""What a model's own template makes of tools, calls, results and its switches."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llm_conformance.adapters.values import Conversation
from llm_conformance.harness.api import Check, Failure, Given, NotJudged, Sweep
from llm_conformance.suites.shared.files.model_files import ModelFiles, file_rule
from llm_conformance.suites.shared.prompts import common_length
from llm_conformance.suites.shared.relations import starts_with
from llm_conformance.suites.shared.template import NOT_RENDERED, is_refusal
from llm_conformance.suites.tools import readings
from llm_conformance.suites.tools.conversations import conversations_where
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect, answered, dialect_in
from llm_conformance.suites.tools.messages import PLAIN_CALL, Json, calls_in, tools_for
from llm_conformance.suites.tools.prompts import NO_SCHEMA
from llm_conformance.suites.tools.tracing import Traced

# For each aspect of a Traced: its claim, and why a loss matters.
ASPECTS = {
    "tools": ("tools", "The model cannot call a tool well that it is not shown."),
    "descriptions": ("tools in full", "The model is told less, or otherwise, than the schema says."),
    "calls": ("calls", "The model sees another call than it made, and learns from that."),
    "later calls": ("parallel calls", "The model gets a result for a call that it does not see."),
    "results": ("results", "The model does not get what the tool gave."),
    "results unchanged": (
        "results unchanged",
        "Unless the model was trained so, write a text as it is, with no trim and no tojson.",
    ),
    "content": ("text beside a call", "The model does not see all of its own turn."),
    "reasoning": ("reasoning before a call", "The model loses its reasoning between a call and its result."),
}
# Forms of a message that a template need not take, and that servers give it all the same.
OTHER_FORMS = {
    "parts": ("results in parts", "The protocol allows a result in parts, and some servers pass those on."),
    "object": (
        "arguments as an object",
        "It takes arguments only as JSON text, and most servers give an object.",
    ),
}
BY_DESIGN = ("descriptions", "results unchanged", "content", "reasoning")
NOTHING_TO_FIND = NotJudged("nothing-to-find", "the conversation has nothing of what the claim looks for")


@file_rule("tools.prompt", tokenizer=False)
def test_nothing_lost(files: ModelFiles, check: Check) -> None:
    """The template writes every tool, call, argument and result into the prompt, once and unchanged."""
    dialect = dialect_in(files)
    dialect.require_tools()
    claim = partial(_claim, dialect, check)
    # A template that never looks at tools, or at calls, leaves those to the caller.
    if claim("tools", ONE_CALL, warn=not dialect.lists_tools):
        claim("tools")
        claim("descriptions")
    if dialect.spells_calls and not claim("results"):
        return  # calls are looked for before their results
    if not claim("calls", ONE_CALL, warn="tool_calls" not in dialect.source):
        return
    claim("calls")
    claim("later calls", warn=_call_ends_turn(dialect))
    claim("results unchanged")
    claim("results", ONE_CALL | {"parts": True}, other="parts")
    if dialect.form.text_arguments:
        claim("calls", ONE_CALL, other="object")
    for aspect in ["content", "reasoning"][: 1 + bool(dialect.form.reasoning)]:
        claim(aspect)


def _claim(
    dialect: Dialect, check: Check, aspect: str, only: Json | None = None, warn: bool = False, other: str = ""
) -> bool:
    """States the claim on the conversation `only`, or else on every conversation that has this aspect."""
    label, why = OTHER_FORMS.get(other) or ASPECTS[aspect]
    template = dialect.files.where(dialect.place)
    form = replace(dialect.form, text_arguments=False) if other == "object" else dialect.form

    def traced(conversation: Json) -> Traced:
        turns = conversation["turns"]
        if form.no_content is None and aspect != "content":  # it knows a call by the lack of any text
            turns = [turn | {"content": ""} if turn.get("calls") else turn for turn in turns]
        return Traced(dialect, conversation | {"turns": turns, "parts": other == "parts"}, form)

    def request(conversation: Json) -> Conversation:
        whole = traced(conversation).request
        asks = aspect in ("tools", "descriptions")
        return {**whole, "messages": dialect.request({"turns": []})["messages"]} if asks else whole

    def wanted(conversation: Json) -> Any:
        if not (found := traced(conversation).wanted.get(aspect)):
            return NOTHING_TO_FIND
        if other == "parts":  # and not within Python's spelling of the list
            return {what: f"(?<!'){pattern}|(?<='){pattern}(?!')" for what, pattern in found.items()}
        return found if tools_for(calls_in(conversation)) else NO_SCHEMA

    def excuse(failure: Failure) -> NotJudged | None:
        """It may refuse what its format has no place for, though a refusal of the plainest call is reported.

        Any other exception is for the first claims.
        """
        refused = is_refusal(failure.actual) and (bool(other) or failure.input != ONE_CALL)
        return NOT_RENDERED if refused or (failure.raised and aspect in BY_DESIGN) else None

    def explain(failure: Failure) -> str:
        if failure.raised:
            more = f" {why}" * bool(other)
            return f"{template} fails on this conversation ({failure.raised}), as on any like it.{more}"
        what, count = next(iter(readings.amiss(failure.actual, failure.expected).items()))
        marks = re.findall(r"Mark\d+x", failure.expected[what])
        there = len(set(marks)) == 1 and re.search(f"(?s).{{0,30}}{marks[0]}.{{0,30}}", failure.actual)
        how = f"writes {what} {count} times" if count else f"loses or changes {what}"
        if there and not count:
            how = f"changes {what}: with {marks[0]} put in to find it, the prompt has {there[0]!r}"
        return f"{template} {how}. {why}"

    def applies(conversation: Json) -> bool:
        return bool(traced(conversation).wanted.get(aspect))

    sources = [Given([only])] if only else conversations_where(dialect, applies)
    return check.that(
        f"{label} in {dialect.place}",
        dialect.rendering().given(request),
        wanted,
        *sources,
        relation=readings.has_each_once,
        show=lambda f: ([f"{what}, once" for what in readings.amiss(f.actual, f.expected)], f.actual),
        excuse=excuse,
        warn=lambda f: warn or other or aspect in BY_DESIGN or is_refusal(f.actual),
        explain=explain,
    )


def _call_ends_turn(dialect: Dialect) -> bool:
    """Where a call has an end marker of its own, the model can make only one in a turn."""
    call, answer = (dialect.spell(turn, {}) or "" for turn in ({"calls": [PLAIN_CALL]}, {}))
    end = answer.rpartition("Answer")[2].strip()
    return bool(end) and not call.rstrip().endswith(end)


@file_rule("tools.prompt", tokenizer=False)
def test_turn_opens(files: ModelFiles, check: Check) -> None:
    """After a result, its prompt opens the assistant's turn."""
    dialect = dialect_in(files)
    dialect.require_tools()

    def around(conversation: Json, last: str) -> tuple[str, str] | None:
        """What follows the last message in the prompt, and what stands between that and an answer."""
        request = dialect.request(conversation)
        prompt, whole = dialect.render(request), dialect.render(answered(request, {}, dialect.form), False)
        if not (prompt and whole and last in prompt and "Answer" in whole.rpartition(last)[2]):
            return None
        return prompt.rpartition(last)[2], whole.rpartition(last)[2].partition("Answer")[0]

    def opening(conversation: Json) -> Any:
        """Less what the model says itself after a user's message too, such as an empty block of thoughts."""
        asked, called = around(conversation | {"turns": []}, "Question"), around(conversation, "Result")
        if not (asked and called):
            return NOT_RENDERED
        own = asked[1][common_length(*asked) :]
        return readings.from_result("Result" + called[1].removesuffix(own))

    check.that(
        f"turn after a result in {dialect.place}",
        dialect.rendering().given(dialect.request).then(readings.from_result),
        opening,
        Sweep(lambda: [ONE_CALL | {"switches": each} for each in dialect.settings]),
        relation=starts_with,
        explain=lambda _: (
            f"After a tool's result, {files.where(dialect.place)} does not end the prompt with what it puts "
            "before an answer. The model may go on with the result, or write the header itself. Write the "
            "assistant's header under {% if add_generation_prompt %}, whatever the last message is."
        ),
    )


@file_rule("tools.prompt", tokenizer=False)
def test_prefix(files: ModelFiles, check: Check) -> None:
    """Under each of its switches, such as `enable_thinking`, a turn's prompt begins the next turn's."""
    dialect = dialect_in(files)

    def claim(later: str, turn: Json, settings: list[Any], request: Callable[[Json], Conversation]) -> None:
        def earlier(conversation: Json) -> Any:
            prompt = dialect.render(request(conversation | {"turns": []}))
            return prompt if prompt and dialect.render(request(conversation)) is not None else NOT_RENDERED

        check.that(
            f"prefix of the {later} in {dialect.place}",
            dialect.rendering().given(request),
            earlier,
            Sweep(lambda: [{"turns": [turn], "switches": each} for each in settings]),
            relation=starts_with,
            warn=True,
            explain=lambda f: (
                f"With {files.where(dialect.place)}"
                + "".join(f" and {name}={on}" for name, on in f.input["switches"].items())
                + f", a prompt is not the beginning of the {later}. Servers cannot reuse their cache from "
                "where the two part, and training on whole chats shows the model other tokens than serving."
            ),
        )

    # The usual setting without tools is for chat.prefix.
    claim("next prompt", {}, dialect.settings[1:], lambda each: {**dialect.request(each), "tools": []})
    if dialect.spells_calls:
        claim("prompt after a call", {"calls": [PLAIN_CALL]}, dialect.settings, dialect.request)
