"""How a server parses an assistant message that is rendered with the model's own template."""

import json
from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Effort,
    Failure,
    Given,
    Loaded,
    Runtime,
    Subset,
    Sweep,
    rule,
)
from llm_conformance.suites.shared.server.endpoints import is_crash_or_hang, require_scripted_model
from llm_conformance.suites.shared.server.opening import search_step
from llm_conformance.suites.shared.server.scripted_model import (
    request_explainer,
)
from llm_conformance.suites.shared.server.well_formed import (
    SDK_CLAIM,
    check_sdk_accepts,
    describe_protocol_violations,
)
from llm_conformance.suites.tools import conversations, outputs
from llm_conformance.suites.tools.conversations import TOOL_NAMES, tool_call, turn_with_arguments
from llm_conformance.suites.tools.driver import CANNOT_RENDER_TURN, ToolCallDriver
from llm_conformance.suites.tools.messages import SIMPLE_CALL, Json
from llm_conformance.suites.tools.shrinking import json_shrinker
from llm_conformance.suites.tools.tool_template import (
    CALL_TURN,
    REASONING_AND_CALL_TURN,
    REASONING_TURN,
)
from llm_conformance.suites.tools.turn_scripts import TEXT_TURN
from llm_conformance.suites.tools.variations import VARIATIONS
from llm_conformance.suites.tools.working_drivers import all_drivers

CLAIMS = (
    "plain answer",
    "plain call",
    "plain reasoning",
    "message",
    "well formed",
    "tool_choice none",
    "cut off",
    "variation",
    SDK_CLAIM,
)
TWO_CALLS_TURN: Json = {"calls": [tool_call(TOOL_NAMES[1], word="a b"), SIMPLE_CALL]}
TURN_SHRINKER = json_shrinker(max_attempts=20)
ENDS_LIKE_A_MARKER = {"content": "x <"}  # a stream holds the "<" back, and must send it in its last events


@rule("tools.parse", dict.fromkeys(CLAIMS, "answer"), opens=Server)
def test_parse(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """The text that the template renders for an assistant message is parsed back into that message, streamed
    or not, and however it is tokenized. With `tool_choice` "none" no call is returned, and truncated output
    yields no call that the model did not make.
    """
    for driver in all_drivers(runtime, files, model, check):
        with check.part():
            _check_protocol(driver, files, check)


def _check_protocol(driver: ToolCallDriver, files: Loaded, check: Check) -> None:
    if driver.protocol != "chat":  # it has no switches, so the server's own defaults apply
        works = (
            each
            for each in driver.for_each_setting()
            if each.parses_correctly(each.builder.simplest_case(each.builder.switch_settings[0]))
        )
        driver = next(works, driver.for_each_setting()[0])
    driver = _keep_working_switch_settings(driver, files, check)
    builder = driver.builder
    if not builder.switch_settings:
        return  # each setting already has a finding, or is blocked by another property
    unstreamed, _ = driver.unstreamed_and_streamed(outputs.parsed_message)
    options = _message_claim_options(driver)
    if not check.control(
        "plain call",
        unstreamed,
        driver.expected_message,
        CALL_TURN,
        **options | {"relation": outputs.same_calls},
    ):
        if driver.was_excused_as_constrained(CALL_TURN):
            check.lacks("template-call-format")
        else:
            check.skip("other tool calls were not tested, because the server does not parse the simplest one")
        driver.parses_calls = False
    with_reasoning = REASONING_AND_CALL_TURN if driver.parses_calls else TEXT_TURN | REASONING_TURN
    if driver.refuses_to_show_reasoning():
        driver.parses_reasoning = False
        check.skip("the server refuses a request for thinking blocks")
    elif (script := builder.build(with_reasoning)) and script.expected_message["reasoning"]:
        driver.parses_reasoning = check.control(
            "plain reasoning",
            unstreamed,
            driver.expected_message,
            with_reasoning,
            **options | {"warn": _keeps_reasoning_as_content},
        )
    _check_all_messages(driver, check)


def _keep_working_switch_settings(driver: ToolCallDriver, files: Loaded, check: Check) -> ToolCallDriver:
    """Keeps one setting for each distinct generation prompt, if a text message is parsed correctly with it.

    A script depends on the length of the generation prompt, which also sets the parser's initial state.
    """
    builder, working, seen_suffixes = driver.builder, list[Json](), list[list[int]]()
    unstreamed, _ = driver.unstreamed_and_streamed(outputs.parsed_message)
    for switches in builder.switch_settings:
        case, suffix = builder.simplest_case(switches), builder.suffix_ids(switches)
        if suffix in seen_suffixes or not builder.build(case):
            continue
        seen_suffixes.append(suffix)
        if not driver.parses_correctly(case):
            require_scripted_model(driver.operation.loaded, files)
        server_suffix = driver.echoed_suffix_ids(switches)
        if server_suffix is not None and server_suffix != suffix:
            adjusted = driver.with_builder(switch_settings=[switches], suffix_length=len(server_suffix))
            adjusted_works = not switches and adjusted.parses_correctly(case)
            if not adjusted_works or len(builder.switch_settings) > 1:
                condition = "".join(f" with {name}={value}" for name, value in switches.items())
                check.blocked_by(
                    "tools.prompt", f"the server's generation prompt{condition} differs from the template's"
                )
            if adjusted_works:
                return adjusted
            continue
        options = _message_claim_options(driver)
        options["warn"] = partial(_misplaces_reasoning, driver.script(case).text.strip())
        del options["excuse"]  # no grammar may forbid ordinary text
        if check.control("plain answer", unstreamed, driver.expected_message, case, **options):
            working.append(switches)
    return driver.with_builder(switch_settings=working)


def _misplaces_reasoning(generated: str, failure: Failure) -> bool:
    """A server may have no reasoning parser, or one that assumes that the model always reasons first."""
    if failure.raised:
        return False
    text, content, reasoning = TEXT_TURN["content"], failure.actual["content"], failure.actual["reasoning"]
    reasoning_left_in_content = content != text and generated.startswith(content) and content.endswith(text)
    content_taken_as_reasoning = reasoning == text and generated.startswith(text)
    return reasoning_left_in_content or content_taken_as_reasoning


def _keeps_reasoning_as_content(failure: Failure) -> bool:
    return (
        not failure.raised
        and not failure.actual["reasoning"]
        and REASONING_AND_CALL_TURN["reasoning"] in failure.actual["content"]
    )


def _check_all_messages(driver: ToolCallDriver, check: Check) -> None:
    options = _message_claim_options(driver)
    unstreamed, streamed = driver.unstreamed_and_streamed(outputs.parsed_message)
    if driver.protocol == "chat" and not driver.supports_stream_interval:
        check.lacks("stream-interval")
    fixed, streaming_only = _fixed_cases(driver, check.effort)
    random = conversations.random_turns(
        driver.builder.template.special_texts, driver.supports_stream_interval
    )
    # The protocols share one parser, so only the first gets the whole search.
    step = search_step(driver.operation.loaded) * (2 if driver.protocol == "chat" else 16)
    for start, (pipeline, sweeps) in enumerate([(unstreamed, [fixed]), (streamed, [fixed, streaming_only])]):
        sources = [
            Sweep(list(filter(driver.can_judge, cases)).copy, shrinker=TURN_SHRINKER) for cases in sweeps
        ]
        share = Subset(random, driver.can_judge, start=start, step=step)
        check.that("message", pipeline, driver.expected_message, *sources, share, **options)
    if not driver.parses_calls:
        return

    if driver.protocol == "chat":
        _check_variations(driver, check)
    two_calls = driver.builder.build(TWO_CALLS_TURN)
    call_turn = TWO_CALLS_TURN if two_calls and len(two_calls.expected_message["calls"]) > 1 else CALL_TURN
    whole_turn = call_turn | {"content": "Here", "reasoning": "Thought"}
    shapes = list(filter(driver.can_judge, [call_turn, whole_turn][: check.effort.pick(1, 2, 2)]))
    truncated = _truncated_cases(driver, call_turn, check)
    check_sdk_accepts(
        check,
        driver.unstreamed_and_streamed,
        driver.expected_message,
        [Given(shapes)],
        driver.describe_output,
    )
    check.that(
        "well formed",
        driver.unstreamed_and_streamed(outputs.tool_call_violations),
        lambda case: [] if driver.builder.build(case) else CANNOT_RENDER_TURN,
        Given([*shapes, *truncated[1 :: check.effort.pick(4, 4, 1)], ENDS_LIKE_A_MARKER]),
        excuse=lambda f: driver.excuse_constrained_output(f) if f.raised else None,
        explain=_explainer(driver, describe_protocol_violations),
    )
    check.that(
        "tool_choice none",
        driver.unstreamed_and_streamed(outputs.parsed_message, tool_choice="none"),
        lambda case: "no call" if driver.builder.build(case) else CANNOT_RENDER_TURN,
        Given([CALL_TURN]),
        relation=outputs.has_no_call,
        explain=_explainer(
            driver, lambda _: 'The server returned a tool call, although the request has tool_choice "none".'
        ),
    )
    check.that(
        "cut off",
        [unstreamed, streamed],
        driver.expected_message,
        Sweep(truncated.copy),
        relation=outputs.invents_no_call,
        excuse=driver.excuse_constrained_output,
        explain=_explainer(
            driver,
            lambda f: (
                "For truncated output, the server returned tool calls that the model did not make: "
                f"{_to_json(f.actual['calls'])}, with finish_reason {f.actual['finish_reason']}."
            ),
        ),
    )


def _check_variations(driver: ToolCallDriver, check: Check) -> None:
    """A parser need not accept what the template never renders, but must not change its meaning."""
    turn = {"calls": [tool_call(count=12, word="é/a")]}

    def loses_call(failure: Failure) -> bool:
        return not is_crash_or_hang(failure.actual) and bool(failure.raised or not failure.actual["calls"])

    def describe(failure: Failure) -> str:
        outcome = (
            "returned no call" if loses_call(failure) else f"returned {_to_json(failure.actual['calls'])}"
        )
        return f"For a call written with {failure.input['variation']}, as models may, the server {outcome}."

    check.that(
        "variation",
        driver.unstreamed_and_streamed(outputs.parsed_message),
        driver.expected_message,
        Given(list(filter(driver.can_judge, (turn | {"variation": name} for name in VARIATIONS)))),
        relation=outputs.has_equal_calls,
        excuse=driver.excuse_constrained_output,
        kind=lambda f: "loses the call" if loses_call(f) else "changes calls",
        warn=loses_call,
        explain=_explainer(driver, describe),
    )


def _fixed_cases(driver: ToolCallDriver, effort: Effort) -> tuple[list[Json], list[Json]]:
    """Cases for every request, and cases that differ only in how they are streamed."""
    builder, template = driver.builder, driver.builder.template
    fixed = conversations.fixed_turns(template)
    if builder.arguments_are_json:
        fixed += [turn_with_arguments([f"a {marker} b"]) for marker in template.markers[:3]]
    fixed += [CALL_TURN | {"switches": switches} for switches in builder.switch_settings[1:]]

    calls = [tool_call(count=-12, word='a "é"'), tool_call(TOOL_NAMES[1])]
    complex_turn: Json = {"reasoning": "So é", "content": "Here", "calls": calls}
    if not builder.build(complex_turn):
        complex_turn = {"calls": calls[:1]}
    streaming_only = [complex_turn | {"piece": 1}, CALL_TURN | {"piece": 3}]
    if driver.supports_stream_interval:
        streaming_only += [complex_turn | {"burst": size} for size in (2, 5, 64)]
    if effort is Effort.QUICK:
        fixed, streaming_only = [TWO_CALLS_TURN, *fixed[2::3]], streaming_only[1:3]
    return fixed, streaming_only


def _truncated_cases(driver: ToolCallDriver, turn: Json, check: Check) -> list[Json]:
    """Truncates in the name, in an argument and before the call's end. Nightly runs try every position."""
    ids, vocabulary = driver.script(turn).ids, driver.builder.scripted.vocabulary
    prefixes = [vocabulary.to_bytes(ids[:count]).decode(errors="ignore") for count in range(len(ids))]
    in_name, at_key = (
        next((count for count, text in enumerate(prefixes) if part in text), 1) for part in ("look", "word")
    )
    limits = [in_name, at_key + 2, at_key + 3, len(ids) - 3]
    return [
        turn | {"cut": limit} for limit in check.effort.pick(limits[::2], limits, list(range(1, len(ids))))
    ]


def _message_claim_options(driver: ToolCallDriver) -> ClaimOptions:
    def describe_difference(failure: Failure) -> str:
        field = _first_wrong_field(failure)
        actual, expected = _to_json(failure.actual[field]), _to_json(failure.expected[field])
        name = "tool calls" if field == "calls" else field
        return f"The server returned the {name} {actual}, expected {expected}."

    return {
        "relation": outputs.same_json,
        "allows": _differs_only_in_number_form,
        "excuse": driver.excuse_constrained_output,
        "kind": lambda f: f"changes {_first_wrong_field(f)}",
        "explain": _explainer(driver, describe_difference),
    }


def _differs_only_in_number_form(case: Json, actual: Json, expected: Json) -> bool:
    """Where the schema says "number", 1.0 is as good as 1."""

    def as_floats(message: Json) -> Any:
        return json.loads(json.dumps(message), parse_int=float)

    has_number = any('"number"' in json.dumps(call.get("schemas")) for call in case.get("calls", []))
    return has_number and outputs.same_json(as_floats(actual), as_floats(expected))


def _first_wrong_field(failure: Failure) -> str:
    fields = ("calls", "content", "reasoning", "finish_reason")
    return next(
        field for field in fields if not outputs.same_json(failure.actual[field], failure.expected[field])
    )


def _explainer(driver: ToolCallDriver, describe_difference: Any) -> Any:
    return request_explainer(driver.describe_output, describe_difference)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
