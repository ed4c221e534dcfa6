"""How a server parses an assistant message that is rendered with the model's own template."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Unsupported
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
from llm_conformance.suites.shared.server.endpoints import require_scripted_model
from llm_conformance.suites.shared.server.opening import search_step
from llm_conformance.suites.shared.server.scripted_model import (
    describe_protocol_violations,
    request_explainer,
    scripted_model_of,
)
from llm_conformance.suites.tools import conversations, outputs
from llm_conformance.suites.tools.conversations import TOOL_NAMES, tool_call, turn_with_arguments
from llm_conformance.suites.tools.driver import CANNOT_RENDER_TURN, ToolCallDriver, open_server_with_parser
from llm_conformance.suites.tools.messages import SIMPLE_CALL, Json
from llm_conformance.suites.tools.shrinking import json_shrinker
from llm_conformance.suites.tools.tool_template import (
    CALL_TURN,
    REASONING_AND_CALL_TURN,
    REASONING_TURN,
    require_tool_template,
)
from llm_conformance.suites.tools.turn_scripts import TEXT_TURN, TurnScriptBuilder

CLAIMS = (
    "plain answer",
    "plain call",
    "plain reasoning",
    "message",
    "well formed",
    "tool_choice none",
    "cut off",
)
TWO_CALLS_TURN: Json = {"calls": [tool_call(TOOL_NAMES[1], word="a b"), SIMPLE_CALL]}
TURN_SHRINKER = json_shrinker(max_attempts=20)


@rule("tools.parse", dict.fromkeys(CLAIMS, "answer"), opens=Server)
def test_parse(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """The text that the template renders for an assistant message is parsed back into that message, streamed
    or not, and however it is tokenized. With `tool_choice` "none" no call is returned, and truncated output
    yields no call that the model did not make.
    """
    if not runtime.provides(Server):
        raise Unsupported(
            f"tool-call parsing is tested only in servers, and no {runtime.name} server is tested"
        )
    template = require_tool_template(files, model)
    server = open_server_with_parser(runtime, files, template)
    builder = TurnScriptBuilder(template, scripted_model_of(server.served), template.switch_settings)
    builder = _keep_working_switch_settings(builder, server, files, check)
    if not builder.switch_settings:
        return  # each setting already has a finding, or is blocked by another property
    driver = ToolCallDriver(server, builder)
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
    if (script := builder.build(with_reasoning)) and script.expected_message["reasoning"]:
        driver.parses_reasoning = check.control(
            "plain reasoning",
            unstreamed,
            driver.expected_message,
            with_reasoning,
            **options | {"warn": _keeps_reasoning_as_content},
        )
    _check_all_messages(driver, check)


def _keep_working_switch_settings(
    builder: TurnScriptBuilder, server: Loaded, files: Loaded, check: Check
) -> TurnScriptBuilder:
    """Keeps one setting for each distinct generation prompt, if a text message is parsed correctly with it.

    A script depends on the length of the generation prompt, which also sets the parser's initial state.
    """
    driver, working, seen_suffixes = ToolCallDriver(server, builder), list[Json](), list[list[int]]()
    unstreamed, _ = driver.unstreamed_and_streamed(outputs.parsed_message)
    for switches in builder.switch_settings:
        case, suffix = builder.simplest_case(switches), builder.suffix_ids(switches)
        if suffix in seen_suffixes or not builder.build(case):
            continue
        seen_suffixes.append(suffix)
        if not driver.parses_correctly(case):
            require_scripted_model(server, files)
        server_suffix = driver.echoed_suffix_ids(switches)
        if server_suffix is not None and server_suffix != suffix:
            adjusted = replace(builder, switch_settings=[switches], suffix_length=len(server_suffix))
            adjusted_works = not switches and ToolCallDriver(server, adjusted).parses_correctly(case)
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
    return replace(builder, switch_settings=working)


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
    if not driver.supports_stream_interval:
        check.lacks("stream-interval")
    fixed, streaming_only = _fixed_cases(driver, check.effort)
    random = conversations.random_turns(
        driver.builder.template.special_texts, driver.supports_stream_interval
    )
    for start, (pipeline, sweeps) in enumerate([(unstreamed, [fixed]), (streamed, [fixed, streaming_only])]):
        sources = [
            Sweep(list(filter(driver.can_judge, cases)).copy, shrinker=TURN_SHRINKER) for cases in sweeps
        ]
        share = Subset(
            random, driver.can_judge, start=start, step=2 * search_step(driver.chat.loaded, check.effort)
        )
        check.that("message", pipeline, driver.expected_message, *sources, share, **options)
    if not driver.parses_calls:
        return

    two_calls = driver.builder.build(TWO_CALLS_TURN)
    call_turn = TWO_CALLS_TURN if two_calls and len(two_calls.expected_message["calls"]) > 1 else CALL_TURN
    check.that(
        "well formed",
        driver.unstreamed_and_streamed(outputs.tool_call_violations),
        lambda case: [] if driver.builder.build(case) else CANNOT_RENDER_TURN,
        Given([call_turn]),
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
        Sweep(lambda: _truncated_cases(driver, call_turn, check)),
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
    def describe_output(failure: Failure) -> str:
        case = failure.input
        ids = driver.script(case).ids[: case.get("cut")]
        text = driver.builder.scripted.vocabulary.to_bytes(ids).decode(errors="replace")
        clauses = [f"The model was made to generate {text!r}"]
        if "piece" in case:
            clauses.append(f"in tokens of at most {case['piece']} characters")
        if "burst" in case:
            clauses.append(f"with {case['burst']} tokens per chunk")
        if "cut" in case:
            clauses.append("and was then stopped by max_tokens")
        return ", ".join(clauses) + "."

    return request_explainer(describe_output, describe_difference)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
