"""Answers and whole conversations with tools and thinking, fixed and drawn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.api import FirstFailing, Generated, Settings, Source, Sweep
from llm_conformance.suites.tools.dialect import Dialect
from llm_conformance.suites.tools.messages import (
    CHOICES,
    ENUM,
    OPTIONAL,
    PLAIN_CALL,
    Json,
    calls_in,
    tools_for,
)
from llm_conformance.suites.tools.shrinking import shrinker

NAMES = ["look_up", "look_up_all", "get-time", "Run2"]  # one begins another
KEYS = ["count", "file_path", "items", "name", "type", "word"]  # some are keys of a schema or a call too
PADDED = ["  a ", "\na\n", ""]
LOOKALIKES = ["12", "true", '{"n": 1}', "null"]
AWKWARD = ['a "b" \\n\\', "a\n\n\tb", "é語😀", "a < b && c > d", "{a}, [b]:", "it's"]
SCALARS: list[Any] = [0, -12, 123456789012, 1.5, -2.5e-07, True, False]
NESTED = {"items": [{"count": 1, "word": "a"}], "word": {"items": ["a", "b"], "type": {}}, OPTIONAL: []}


def call(name: str = NAMES[0], /, **arguments: Any) -> Json:
    return {"name": name, "arguments": dict(sorted(arguments.items()))}


def saying(values: list[Any]) -> Json:
    """One call, with an argument for each value."""
    return {"calls": [call(**dict(zip(KEYS, values, strict=False)))]}


def marker_pieces(dialect: Dialect) -> list[str]:
    """Texts that only look like the start of a marker."""
    return list(dict.fromkeys(each[:cut] for each in dialect.markers for cut in (5, -1) if len(each) > 6))


def fixed_turns(dialect: Dialect) -> list[Json]:
    """Each is dense in one thing, so that a failure takes few requests to shrink."""
    pieces = marker_pieces(dialect) or ["<tool"]
    parallel = [PLAIN_CALL, call(word="b"), call(NAMES[1])]
    return [
        {"calls": [call(NAMES[2])]},
        {"calls": [call(NAMES[3], **{ENUM: CHOICES[1], OPTIONAL: "a"})]},
        *map(saying, [PADDED, LOOKALIKES, AWKWARD[:3], AWKWARD[3:], SCALARS[:5], SCALARS[5:], pieces[:4]]),
        {"calls": [call(**NESTED)]},
        {"calls": parallel},
        {"content": "Here é.", "calls": [PLAIN_CALL]},
        {"reasoning": "First\n\nthen 語", "calls": [PLAIN_CALL]},
        {"reasoning": f"If a < b, {pieces[0]} it", "content": "One\n\n  two"},
        {"content": f"x {pieces[0]}"},
        {"content": f"{pieces[-1]} y {pieces[0]} z"},
        {"content": '{"n": [1]} or [2]'},
    ]


def _texts(dialect: Dialect) -> SearchStrategy[str]:
    pieces = st.sampled_from([*PADDED, *LOOKALIKES, *AWKWARD, *marker_pieces(dialect), " ", "word"])
    return st.lists(pieces, min_size=1, max_size=2).map("".join)


def _arguments(texts: SearchStrategy[str]) -> SearchStrategy[Json]:
    """Keys are in order, and the optional one is last: a server's grammar may allow no other."""

    def objects(values: SearchStrategy[Any]) -> SearchStrategy[Json]:
        keyed = st.dictionaries(st.sampled_from([*KEYS, OPTIONAL]), values, max_size=3)
        return keyed.map(lambda each: dict(sorted(each.items())))

    scalars = texts | st.sampled_from(SCALARS)
    arrays = st.lists(texts, max_size=3) | st.lists(st.integers(-999, 999), max_size=3)
    flat = objects(scalars | arrays)
    return objects(st.one_of(scalars, scalars, arrays, flat, st.lists(flat, min_size=1, max_size=1)))


def turns(dialect: Dialect, **more: SearchStrategy[Any]) -> SearchStrategy[Json]:
    """`more` has the optional keys of a call."""
    texts = _texts(dialect)
    one = st.fixed_dictionaries(
        {"name": st.sampled_from(NAMES), "arguments": _arguments(texts)}, optional=more
    )
    calls = st.lists(one, min_size=1, max_size=2, unique_by=lambda each: str(each["name"]))
    return st.one_of(
        st.fixed_dictionaries({"calls": calls}, optional={"content": texts, "reasoning": texts}),
        st.fixed_dictionaries({"calls": calls}),
        st.fixed_dictionaries({"content": texts}, optional={"reasoning": texts}),
    )


@cache
def conversations(dialect: Dialect, examples: int = 100, calls: int = 200) -> tuple[Sweep, Generated]:
    results = [*PADDED[:1], *LOOKALIKES[2:3], *AWKWARD[:3]]
    members: list[Json] = [
        {"turns": []},
        *({"turns": [{"calls": [PLAIN_CALL | {"result": each}]}]} for each in results),
        {"turns": [{"calls": [PLAIN_CALL]}], "parts": True},
        *({"turns": [turn]} for turn in fixed_turns(dialect) if "calls" in turn),
        *(
            {
                "system": "Rules",
                "turns": [{"reasoning": "Thought", "calls": [PLAIN_CALL]}, {}],
                "switches": each,
            }
            for each in dialect.settings
        ),
    ]
    texts = _texts(dialect)
    drawn = st.fixed_dictionaries(
        {"turns": st.lists(turns(dialect, result=texts), min_size=1, max_size=3)},
        optional={
            "system": st.just("Rules"),
            "parts": st.just(True),
            "switches": st.sampled_from(dialect.settings),
        },
    ).filter(lambda conversation: bool(tools_for(calls_in(conversation))))
    return Sweep(members.copy, shrinker=shrinker(calls)), Generated(drawn, examples, shrinker=shrinker(calls))


def conversations_where(dialect: Dialect, applies: Callable[[Json], bool]) -> tuple[Sweep, Source]:
    """The conversations that one claim is about, such as those with parallel calls."""
    fixed, generated = conversations(dialect)
    members = [conversation for conversation in fixed.members() if applies(conversation)]
    return Sweep(members.copy, shrinker=fixed.shrinker), _Filtered(generated, applies)


@dataclass(frozen=True, eq=False)
class _Filtered(Source):
    source: Source
    applies: Callable[[Json], bool]

    def batches(self, options: Settings) -> Iterator[list[Any]]:
        for batch in self.source.batches(options):
            yield [conversation for conversation in batch if self.applies(conversation)]

    def shrink(self, value: Any, first_failing: FirstFailing, options: Settings) -> Any:
        return self.source.shrink(value, first_failing, options)
