"""Fixed and random assistant turns and conversations with tools and reasoning. messages.py has the format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.api import FindFirstFailingInput, Generated, Settings, Source, Sweep
from llm_conformance.suites.tools.messages import (
    ENUM_PARAMETER,
    ENUM_VALUES,
    OPTIONAL_PARAMETER,
    SIMPLE_CALL,
    Json,
    calls_in,
    tools_for,
)
from llm_conformance.suites.tools.shrinking import json_shrinker
from llm_conformance.suites.tools.tool_template import ToolTemplate

TOOL_NAMES = ["look_up", "look_up_all", "get-time", "Run2"]  # one is a prefix of another
# Some of these are also keys in a JSON schema or in a tool call.
ARGUMENT_NAMES = ["count", "file_path", "items", "name", "type", "word"]
PADDED_STRINGS = ["  a ", "\na\n", ""]
JSON_LIKE_STRINGS = ["12", "true", '{"n": 1}', "null"]
STRINGS_TO_ESCAPE = ['a "b" \\n\\', "a\n\n\tb", "é語😀", "a < b && c > d", "{a}, [b]:", "it's"]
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
    return {"calls": [tool_call(**dict(zip(ARGUMENT_NAMES, values, strict=False)))]}


def partial_markers(template: ToolTemplate) -> list[str]:
    """Texts that start like one of the template's markers, but are not complete."""
    long_markers = [marker for marker in template.markers if len(marker) > 6]
    return list(dict.fromkeys(marker[:end] for marker in long_markers for end in (5, -1)))


def fixed_turns(template: ToolTemplate) -> list[Json]:
    """Each turn tests one kind of difficulty, so that a failure needs few requests to shrink."""
    partials = partial_markers(template) or ["<tool"]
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


def _text_strategy(template: ToolTemplate) -> SearchStrategy[str]:
    pieces = [
        *PADDED_STRINGS,
        *JSON_LIKE_STRINGS,
        *STRINGS_TO_ESCAPE,
        *partial_markers(template),
        " ",
        "word",
    ]
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=2).map("".join)


def _arguments_strategy(texts: SearchStrategy[str]) -> SearchStrategy[Json]:
    """Keys are sorted, which puts the optional one last. A server's grammar may allow no other order."""

    def objects(values: SearchStrategy[Any]) -> SearchStrategy[Json]:
        unsorted = st.dictionaries(st.sampled_from([*ARGUMENT_NAMES, OPTIONAL_PARAMETER]), values, max_size=3)
        return unsorted.map(lambda arguments: dict(sorted(arguments.items())))

    scalars = texts | st.sampled_from(SCALAR_VALUES)
    arrays = st.lists(texts, max_size=3) | st.lists(st.integers(-999, 999), max_size=3)
    flat = objects(scalars | arrays)
    return objects(st.one_of(scalars, scalars, arrays, flat, st.lists(flat, min_size=1, max_size=1)))


def turn_strategy(template: ToolTemplate, **optional_call_keys: SearchStrategy[Any]) -> SearchStrategy[Json]:
    texts = _text_strategy(template)
    one_call = st.fixed_dictionaries(
        {"name": st.sampled_from(TOOL_NAMES), "arguments": _arguments_strategy(texts)},
        optional=optional_call_keys,
    )
    calls = st.lists(one_call, min_size=1, max_size=2, unique_by=lambda call: str(call["name"]))
    return st.one_of(
        st.fixed_dictionaries({"calls": calls}, optional={"content": texts, "reasoning": texts}),
        st.fixed_dictionaries({"calls": calls}),
        st.fixed_dictionaries({"content": texts}, optional={"reasoning": texts}),
    )


@cache
def conversation_sources(
    template: ToolTemplate, examples: int = 100, shrink_attempts: int = 200
) -> tuple[Sweep, Generated]:
    results = [PADDED_STRINGS[0], JSON_LIKE_STRINGS[2], *STRINGS_TO_ESCAPE[:3]]
    fixed: list[Json] = [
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
    turns = turn_strategy(template, result=_text_strategy(template))
    random = st.fixed_dictionaries(
        {"turns": st.lists(turns, min_size=1, max_size=3)},
        optional={
            "system": st.just("Rules"),
            "parts": st.just(True),
            "switches": st.sampled_from(template.switch_settings),
        },
    ).filter(lambda conversation: bool(tools_for(calls_in(conversation))))
    shrinker = json_shrinker(shrink_attempts)
    return Sweep(fixed.copy, shrinker=shrinker), Generated(random, examples, shrinker=shrinker)


def conversations_where(template: ToolTemplate, applies: Callable[[Json], bool]) -> tuple[Sweep, Source]:
    """The conversations that one claim is about, such as those with parallel calls."""
    fixed, random = conversation_sources(template)
    members = [conversation for conversation in fixed.members() if applies(conversation)]
    return Sweep(members.copy, shrinker=fixed.shrinker), _FilteredSource(random, applies)


@dataclass(frozen=True, eq=False)
class _FilteredSource(Source):
    source: Source
    applies: Callable[[Json], bool]

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        for batch in self.source.input_batches(options):
            yield [conversation for conversation in batch if self.applies(conversation)]

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        return self.source.shrink(value, first_failing, options)
