"""What a server parses of an answer that the model's template has spelled."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Effort,
    Failure,
    Generated,
    Given,
    Loaded,
    Runtime,
    Source,
    Sweep,
    rule,
)
from llm_conformance.suites.shared.server.answers import answers_of, explaining
from llm_conformance.suites.shared.server.routes import require_driven
from llm_conformance.suites.tools import conversations, readings
from llm_conformance.suites.tools.asking import NO_SCRIPT, Asking, parsing_server
from llm_conformance.suites.tools.conversations import NAMES, call, saying
from llm_conformance.suites.tools.dialect import THOUGHT, dialect_of
from llm_conformance.suites.tools.messages import PLAIN_CALL, Json
from llm_conformance.suites.tools.shrinking import shrinker
from llm_conformance.suites.tools.speech import ONE, PLAIN, Speech

CLAIMS = (
    "plain answer",
    "plain call",
    "plain reasoning",
    "message",
    "well formed",
    "tool_choice none",
    "cut off",
)
TWO: Json = {"calls": [call(NAMES[1], word="a b"), PLAIN_CALL]}
SHRINK = shrinker(20)


@rule("tools.parse", dict.fromkeys(CLAIMS, "answer"), opens=Server)
def test_parse(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """What the template spells for an assistant's message is parsed back to that message, whole and streamed,
    however it is cut into tokens. With `tool_choice` "none" there is no call, and an answer that is cut off
    invents none.
    """
    if not runtime.provides(Server):
        raise Unsupported(f"{runtime.name} has no server side")
    dialect = dialect_of(files, model)
    speech = Speech(dialect, answers_of(model), dialect.settings)
    server = parsing_server(runtime, files, speech)
    if not (speech := _as_usable(speech, server, files, check)).settings:
        return  # each has a finding, or is blocked
    asking = Asking(server, speech)
    whole, _ = asking.whole_and_streamed(readings.message_of)
    options = _options(asking)
    if check.control("plain call", whole, asking.message, ONE, **options | {"relation": readings.same_calls}):
        if (script := speech.script(THOUGHT)) and script.message["reasoning"]:
            asking.thinks = check.control(
                "plain reasoning",
                whole,
                asking.message,
                THOUGHT,
                **options | {"warn": _keeps_reasoning_as_content},
            )
        _judge(asking, check)
    elif asking.constrained.get(json.dumps(ONE)):
        check.lacks("template-call-format")
    else:
        check.skip("no other answer is judged, since the plainest call does not come back")


def _as_usable(speech: Speech, server: Loaded, files: Loaded, check: Check) -> Speech:
    """With the settings under which a plain answer comes back: one for each way in which a prompt ends.

    A script counts on the tokens behind the message, and those also give a parser its state.
    """
    asking, usable, tails = Asking(server, speech), list[Json](), list[list[int]]()
    whole, _ = asking.whole_and_streamed(readings.message_of)
    for setting in speech.settings:
        answer, tail = speech.plain(setting), speech.tail(setting)
        if tail in tails or not speech.script(answer):
            continue
        tails.append(tail)
        if not asking.comes_back(answer):
            require_driven(server, files, speech.answers.model)
        if (theirs := asking.tail(setting)) is not None and theirs != tail:
            measured = replace(speech, settings=[setting], after=len(theirs))
            is_usable = not setting and Asking(server, measured).comes_back(answer)
            if not is_usable or len(speech.settings) > 1:
                named = "".join(f" with {name}={on}" for name, on in setting.items())
                check.blocked_by("tools.prompt", f"its generation prompt{named} differs from the template's")
            if is_usable:
                return measured
            continue
        options = _options(asking) | {
            "warn": partial(_misplaces_reasoning, asking.script(answer).text.strip())
        }
        del options["excuse"]  # no grammar may forbid a plain answer
        if check.control("plain answer", whole, asking.message, answer, **options):
            usable.append(setting)
    return replace(speech, settings=usable)


def _misplaces_reasoning(said: str, failure: Failure) -> bool:
    """A server may have no parser for reasoning, or one for models that always think first."""
    if failure.raised:
        return False
    plain, content, reasoning = PLAIN["content"], failure.actual["content"], failure.actual["reasoning"]
    unparsed = content != plain and said.startswith(content) and content.endswith(plain)
    return unparsed or (reasoning == plain and said.startswith(plain))


def _keeps_reasoning_as_content(failure: Failure) -> bool:
    return (
        not failure.raised
        and not failure.actual["reasoning"]
        and THOUGHT["reasoning"] in failure.actual["content"]
    )


def _judge(asking: Asking, check: Check) -> None:
    options, messages = _options(asking), asking.whole_and_streamed(readings.message_of)
    if not asking.bursts:
        check.lacks("stream-interval")
    sources = _answers(asking, check.effort)
    check.that("message", messages[0], asking.message, *sources[:2], **options)
    check.that("message", messages[1], asking.message, *sources, **options)

    two = TWO if len((asking.speech.script(TWO) or asking.script(ONE)).message["calls"]) > 1 else ONE
    check.that(
        "well formed",
        asking.whole_and_streamed(readings.flaws_of_calls),
        lambda answer: [] if asking.speech.script(answer) else NO_SCRIPT,
        Given([two]),
        excuse=lambda f: asking.excuse(f) if f.raised else None,
        explain=_explaining(
            asking, lambda f: f"The answer departs from the protocol: {'; '.join(f.actual)}."
        ),
    )
    check.that(
        "tool_choice none",
        asking.whole_and_streamed(readings.message_of, tool_choice="none"),
        lambda answer: "no call" if asking.speech.script(answer) else NO_SCRIPT,
        Given([ONE]),
        relation=readings.has_no_call,
        explain=_explaining(
            asking, lambda _: 'The request has tool_choice "none", and the answer has a call.'
        ),
    )
    check.that(
        "cut off",
        messages,
        asking.message,
        Sweep(lambda: _cuts(asking, two, check)),
        relation=readings.invents_no_call,
        excuse=asking.excuse,
        explain=_explaining(
            asking,
            lambda f: (
                f"With finish_reason {f.actual['finish_reason']}, the answer has calls that the model "
                f"did not make: {_json(f.actual['calls'])}."
            ),
        ),
    )


def _answers(asking: Asking, effort: Effort) -> list[Source]:
    """The last has those that differ only for a stream."""
    dialect, speech = asking.speech.dialect, asking.speech
    fixed = conversations.fixed_turns(dialect)
    fixed += [saying([f"a {each} b"]) for each in dialect.markers[:3] if speech.quotes]
    fixed += [ONE | {"switches": each} for each in speech.settings[1:]]
    rich = {"reasoning": "So é", "content": "Here", "calls": [call(count=-12, word='a "é"'), call(NAMES[1])]}
    rich = rich if speech.script(rich) else {"calls": rich["calls"][:1]}
    cut = [
        rich | {"piece": 1},
        ONE | {"piece": 3},
        *(rich | {"burst": n} for n in (2, 5, 64) if asking.bursts),
    ]
    if effort is Effort.QUICK:
        fixed, cut = [TWO, *fixed[2::3]], cut[1:3]
    more = {"piece": st.integers(2, 5)} | ({"burst": st.integers(2, 12)} if asking.bursts else {})
    drawn = st.builds(dict.__or__, conversations.turns(dialect), st.fixed_dictionaries({}, optional=more))
    return [
        Sweep(fixed.copy, shrinker=SHRINK),
        Generated(drawn, 4, shrinker=SHRINK),
        Sweep(cut.copy, shrinker=SHRINK),
    ]


def _cuts(asking: Asking, answer: Json, check: Check) -> list[Json]:
    """Within the name, within an argument, and before the call's end. At nightly effort, everywhere."""
    ids, vocabulary = asking.script(answer).ids, asking.speech.answers.vocabulary
    texts = [vocabulary.spell(ids[:count]).decode(errors="ignore") for count in range(len(ids))]
    places = [next((at for at, text in enumerate(texts) if part in text), 1) for part in ("look", "word")]
    some = [places[0], places[1] + 2, places[1] + 3, len(ids) - 3]
    return [answer | {"cut": at} for at in check.effort.pick(some[::2], some, list(range(1, len(ids))))]


def _options(asking: Asking) -> ClaimOptions:
    def wrong(failure: Failure) -> str:
        field = _differing(failure)[0]
        got, right = _json(failure.actual[field]), _json(failure.expected[field])
        return f"The server gives {field} {got}, and not {right}."

    return {
        "relation": readings.same_json,
        "excuse": asking.excuse,
        "kind": lambda f: f"changes {_differing(f)[0]}",
        "explain": _explaining(asking, wrong),
    }


def _differing(failure: Failure) -> list[str]:
    fields = ("calls", "content", "reasoning", "finish_reason")
    return [each for each in fields if not readings.same_json(failure.actual[each], failure.expected[each])]


def _explaining(asking: Asking, wrong: Any) -> Any:
    def said(failure: Failure) -> str:
        answer, script = failure.input, asking.script(failure.input)
        spelled = asking.speech.answers.vocabulary.spell(script.ids[: answer.get("cut")])
        how = [f"in tokens of at most {answer['piece']} characters"] if "piece" in answer else []
        how += [f"{answer['burst']} tokens at a time"] if "burst" in answer else []
        how += ["and is cut off by max_tokens"] if "cut" in answer else []
        return ", ".join([f"The model says {spelled.decode(errors='replace')!r}", *how]) + "."

    return explaining(said, wrong)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
