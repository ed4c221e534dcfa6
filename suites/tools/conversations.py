"""Fixed and random assistant turns and conversations with tools and reasoning. messages.py has the format."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.api import Generated, Source, Subset, Sweep, memoize_with_disk_cache_key
from llm_conformance.suites.shared import json_schemas
from llm_conformance.suites.shared.json_schemas import PROPERTY_NAMES
from llm_conformance.suites.tools.messages import (
    DEFAULT_DESCRIPTION,
    ENUM_PARAMETER,
    ENUM_VALUES,
    OPTIONAL_PARAMETER,
    PLAIN_DESCRIPTION,
    SIMPLE_CALL,
    Json,
)
from llm_conformance.suites.tools.shrinking import json_shrinker
from llm_conformance.suites.tools.tool_template import ToolTemplate

TOOL_NAMES = ["look_up", "look_up_all", "get-time", "Run2"]  # one is a prefix of another
PADDED_STRINGS = ["  a ", "\na\n", ""]
JSON_LIKE_STRINGS = ["12", "true", '{"n": 1}', "null"]
STRINGS_TO_ESCAPE = ['a "b" \\n\\', "a\n\n\tb", "é語😀", "a < b && c > d", "{a}, [b]:", "it's"]
JSON_CHARACTERS = '"\\/{}[]:,\b\f\n\r\t\x01\x7f\u2028'
SCALAR_VALUES: list[Any] = [0, -12, 123456789012, 1.5, -2.5e-07, True, False]
NESTED_ARGUMENTS = {
    "items": [{"count": 1, "word": "a"}],
    "word": {"items": ["a", "b"], "type": {}},
    OPTIONAL_PARAMETER: [],
}


def tool_call(name: str = TOOL_NAMES[0], /, **arguments: Any) -> Json:
    return {"name": name, "arguments": dict(sorted(arguments.items()))}


def turn_with_arguments(values: list[Any]) -> Json:
    """A turn with one call, which has an argument for each value."""
    return {"calls": [tool_call(**dict(zip(PROPERTY_NAMES, values, strict=False)))]}


def fixed_turns(template: ToolTemplate) -> list[Json]:
    """Each turn tests one kind of difficulty, so that a failure needs few requests to shrink."""
    partials = template.partial_markers or ["<tool"]
    argument_lists = [
        PADDED_STRINGS,
        JSON_LIKE_STRINGS,
        STRINGS_TO_ESCAPE[:3],
        STRINGS_TO_ESCAPE[3:],
        SCALAR_VALUES[:5],
        SCALAR_VALUES[5:],
        partials[:4],
    ]
    return [
        {"calls": [tool_call(TOOL_NAMES[2])]},
        {"calls": [tool_call(TOOL_NAMES[3], **{ENUM_PARAMETER: ENUM_VALUES[1], OPTIONAL_PARAMETER: "a"})]},
        *map(turn_with_arguments, argument_lists),
        {"calls": [tool_call(**NESTED_ARGUMENTS)]},
        {"calls": [SIMPLE_CALL, tool_call(word="b"), tool_call(TOOL_NAMES[1])]},
        {"content": "Here é.", "calls": [SIMPLE_CALL]},
        {"reasoning": "First\n\nthen 語", "calls": [SIMPLE_CALL]},
        {"reasoning": f"If a < b, {partials[0]} it", "content": "One\n\n  two"},
        {"content": f"x {partials[0]}"},
        {"content": f"{partials[-1]} y {partials[0]} z"},
        {"content": '{"n": [1]} or [2]'},
    ]


def _texts(special_texts: tuple[str, ...]) -> SearchStrategy[str]:
    pieces = st.one_of(
        st.sampled_from(["a", "word", " ", "One Two"]),
        st.sampled_from(JSON_CHARACTERS),
        st.sampled_from([*special_texts, "<"]),
        st.sampled_from([*PADDED_STRINGS, *JSON_LIKE_STRINGS, *STRINGS_TO_ESCAPE]),
    )
    return st.lists(pieces, min_size=1, max_size=3).map("".join)


@st.composite
def _calls(draw: st.DrawFn, texts: SearchStrategy[str], with_results: bool) -> list[Json]:
    """Each has its own tool. The optional parameter is last, since a grammar may allow no other order."""
    calls = []
    for tool in draw(st.permutations(TOOL_NAMES))[: draw(st.sampled_from([1, 1, 1, 2]))]:
        call: Json = {"name": tool, "arguments": {}, "schemas": {}}
        names = draw(st.permutations([*PROPERTY_NAMES, OPTIONAL_PARAMETER]))[
            : draw(st.sampled_from([1, 1, 2, 2, 3]))
        ]
        for name in sorted(names):
            if draw(st.integers(0, 3)) == 0:  # its schema is inferred
                call["arguments"][name] = draw(texts)
                continue
            schema = draw(json_schemas.schemas())
            value = draw(json_schemas.instances(schema, texts))
            match draw(st.integers(0, 9)):
                case 9:
                    schema = json_schemas.behind_reference(schema, name.title())
                case 8:
                    schema = schema | {"title": name.title(), "default": value}
            call["schemas"][name] = schema
            if name != OPTIONAL_PARAMETER or draw(st.booleans()):
                call["arguments"][name] = value
        optional = {"closed": st.just(True)} | ({"result": texts} if with_results else {})
        calls.append(call | draw(st.fixed_dictionaries({}, optional=optional)))
    return calls


def _turns(texts: SearchStrategy[str], with_results: bool) -> SearchStrategy[Json]:
    calls = _calls(texts, with_results)
    only_calls = st.fixed_dictionaries({"calls": calls})
    kinds: list[st.SearchStrategy[Any]] = [
        only_calls,
        only_calls,
        st.fixed_dictionaries({"calls": calls}, optional={"content": texts, "reasoning": texts}),
        st.fixed_dictionaries({"content": texts}, optional={"reasoning": texts}),
    ]
    return st.sampled_from(kinds).flatmap(lambda kind: kind)


def _rarely(**strategies: SearchStrategy[Any]) -> SearchStrategy[Json]:
    """A dict that has each of these keys one time in five."""

    @st.composite
    def some_keys(draw: st.DrawFn) -> Json:
        return {key: draw(values) for key, values in strategies.items() if draw(st.integers(0, 4)) == 4}

    return some_keys()


@memoize_with_disk_cache_key
def random_turns(special_texts: tuple[str, ...], can_burst: bool) -> Generated:
    """Assistant turns, with options for how they are tokenized and streamed."""
    streaming = {"piece": st.integers(2, 5)} | ({"burst": st.integers(2, 12)} if can_burst else {})
    turns = st.builds(dict.__or__, _turns(_texts(special_texts), with_results=False), _rarely(**streaming))
    return Generated(turns, 320, shrinker=json_shrinker(max_attempts=40))


def random_conversations(template: ToolTemplate) -> Generated:
    return _random_conversations(template.special_texts, json.dumps(template.switch_settings))


@memoize_with_disk_cache_key
def _random_conversations(special_texts: tuple[str, ...], switch_settings: str) -> Generated:
    texts = _texts(special_texts)
    message = st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "system", "developer"]), "content": st.sampled_from(["One", "Two"])}
    )
    messages, true = st.lists(message, min_size=1, max_size=2), st.just(True)
    order = _rarely(before=messages, user=st.just("Three"), unprompted=true, results_reversed=true)
    turn = st.builds(dict.__or__, _turns(texts, with_results=True), order)
    required = st.fixed_dictionaries(
        {
            "turns": st.sampled_from([1, 1, 2, 3]).flatmap(lambda n: st.lists(turn, min_size=n, max_size=n)),
            "description": st.sampled_from([*[PLAIN_DESCRIPTION] * 4, DEFAULT_DESCRIPTION]),
        },
        optional={"system": st.just("Rules"), "switches": st.sampled_from(json.loads(switch_settings))},
    )
    conversations = st.builds(dict.__or__, required, _rarely(parts=true, after=messages))
    return Generated(
        conversations.map(_with_one_schema_per_tool), 120, shrinker=json_shrinker(max_attempts=80)
    )


def _with_one_schema_per_tool(conversation: Json) -> Json:
    """A later call to a tool repeats the arguments of the first."""
    first_calls: dict[str, Json] = {}
    turns = [
        turn | {"calls": [first_calls.setdefault(call["name"], call) for call in turn["calls"]]}
        if "calls" in turn
        else turn
        for turn in conversation["turns"]
    ]
    return conversation | {"turns": turns}


@cache
def fixed_conversations(template: ToolTemplate) -> Sweep:
    results = [PADDED_STRINGS[0], JSON_LIKE_STRINGS[2], *STRINGS_TO_ESCAPE[:3]]
    conversations: list[Json] = [
        {"turns": []},
        *({"turns": [{"calls": [SIMPLE_CALL | {"result": result}]}]} for result in results),
        {"turns": [{"calls": [SIMPLE_CALL]}], "parts": True},
        *({"turns": [turn]} for turn in fixed_turns(template) if "calls" in turn),
        *(
            {
                "system": "Rules",
                "turns": [{"reasoning": "Thought", "calls": [SIMPLE_CALL]}, {}],
                "switches": switches,
            }
            for switches in template.switch_settings
        ),
    ]
    plain = [conversation | {"description": PLAIN_DESCRIPTION} for conversation in conversations]
    return Sweep(plain.copy, shrinker=json_shrinker(max_attempts=80))


def conversations_where(
    template: ToolTemplate, applies: Callable[[Json], Any], step: int = 1
) -> list[Source]:
    """The fixed and the random conversations that one claim is about. `step` thins out the random ones."""
    fixed = fixed_conversations(template)
    members = list(filter(applies, fixed.members()))
    return [
        Sweep(members.copy, shrinker=fixed.shrinker),
        Subset(random_conversations(template), applies, step=step),
    ]
