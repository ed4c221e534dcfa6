"""Copying functions into a script, and shortening it, never change what they compute."""

import ast
import importlib
import textwrap
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_conformance.reports.repro import NoScript, tidy
from llm_conformance.reports.repro.inline import inline, inline_expressions
from llm_conformance.reports.repro.library import Library
from llm_conformance.reports.repro.literals import assignment
from llm_conformance.reports.repro.prune import prune

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
PASSES = [
    tidy.drop_unused,
    prune,
    tidy.hoist_imports,
    inline,
    tidy.refill,
    tidy.drop_docstrings,
    inline_expressions,
    partial(inline, with_blocks=True),
    partial(tidy.spaced, blank_lines=1),
]


def actual_of(source):
    exec(source, namespace := {})
    return namespace["actual"]


def shortened(source):
    """Every pass in turn, each held against the original."""
    source = textwrap.dedent(source)
    right = actual_of(source)
    for each in PASSES:
        source = each(source)
        assert actual_of(source) == right, source
    return source


@SEEDED
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_a_literal_is_ascii_and_reads_back(value):
    source = assignment("actual", value)
    assert source.isascii() and actual_of(source) == value


def test_definitions_of_many_modules_share_one_script(tmp_path, monkeypatch):
    modules = {
        "one": """
            from __future__ import annotations
            import math as m
            LOW, HIGH = 1, 2
            def helper(x: Missing) -> Missing:
                total: float = m.floor(x) + HIGH  # é stays
                return f"{total}:{LOW}"
            """,
        "two": """
            from llm_conformance.adapters.protocol import operation
            from . import one
            HIGH = 10
            def helper(x):
                return x * HIGH
            @operation(
                "tokenizer.encode", when=lambda loaded: Missing,
            )
            def entry(
                x: int, by: int = HIGH
            ) -> str:
                from llm_conformance.adapters.steps import keep as only
                return f"é{helper(x)}" + one.helper(x) + str(only([by, 3], [by]))
            """,
    }
    (tmp_path / "theirs").mkdir()
    for name, source in modules.items():
        (tmp_path / "theirs" / f"{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    entry, library = importlib.import_module("theirs.two").entry, Library()
    source = library.source(f"actual = {library.function(entry)}(3)\n")
    assert actual_of(source) == entry(3) == "é305:1[10]"
    assert "# é stays" in source
    assert not any(word in source for word in ("llm_conformance", "theirs", "Missing", "operation"))
    shortened(source)


def test_a_closure_is_refused():
    with pytest.raises(NoScript, match="top level"):
        Library().function(lambda: None)


MACHINE = """
    def scale(kind):
        if kind == "small":
            return 1
        if kind == "large":
            # why
            return 100
        return 10 if kind == "medium" else -1

    def machine(steps, kind):
        held, results = 0, []
        for step, value in steps:
            if step == "add":
                held += value * scale(kind)
            elif step == "zero" and held > 5:
                held = 0
            elif step in ("show", "twice"):
                results += [held] * (2 if step == "twice" else 1)
            else:
                held -= 1
        return results, held

    steps = {steps}
    actual = machine(steps, kind={kind!r})
    """


@SEEDED
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "zero", "show", "twice", "less"]), st.integers(0, 9)).map(list)
    ),
    st.sampled_from(["small", "medium", "large", "odd"]),
)
def test_pruning_keeps_the_result(steps, kind):
    shortened(MACHINE.format(steps=steps, kind=kind))


def test_branches_that_the_input_rules_out_are_removed():
    source = shortened(MACHINE.format(steps=[["add", 1], ["show", 0]], kind="medium"))
    assert not any(word in source for word in ("zero", "large", "small", "why", "-= 1", "def "))


@pytest.mark.parametrize(
    "source",
    [
        # The branch depends on what the runtime gives.
        "def f(kind):\n    if kind == 'a':\n        return 1\n    return 2\nactual = f('A'.lower())\n",
        # The parameter is given another value.
        "def f(kind):\n    kind += 'b'\n    if kind == 'ab':\n        return 1\n    return 2\n"
        "actual = f('a')\n",
        # The list grows.
        "def f(steps):\n    steps.append('b')\n    for s in steps:\n        if s == 'b':\n"
        "            return 1\n"
        "steps = ['a']\nactual = f(steps)\n",
        # The function is also called where we cannot see.
        "def f(k):\n    return 1 if k == 'a' else 2\nactual = [f('a'), *map(f, 'b')]\n",
        # A local would take the place of the script's variable, or of a builtin that is in use.
        "def f(a):\n    text = a + 1\n    return text * 2\ntext = 1\nb = f(text)\nactual = b, text\n",
        "def f(a):\n    len = a + 1\n    return len * 2\nb = f(1)\nactual = b, len('ab')\n",
        # The argument would be captured by a comprehension, or the helper's global by the caller.
        "def f(a):\n    return [a + x for x in range(2)]\nx = 5\nactual = f(x)\n",
        "N = 1\ndef g(a):\n    return a + N\ndef f(N):\n    return 2 * g(N)\nactual = [*map(f, [5])]\n",
        # A wrapped tuple of one, and a comment among wrapped items.
        "actual = (\n    1,\n)\n",
        "actual = [\n    1,  # one\n    2,\n]\n",
        # Two imports of one name.
        "def f():\n    from math import log\n    return log(1)\ndef g():\n    from cmath import log\n"
        "    return log(1)\nactual = repr((f(), g()))\n",
        # A body within a body uses the same local.
        "def g(a):\n    t = a * 2\n    return t + 1\ndef f(a):\n    t = a + 1\n    u = g(a)\n"
        "    return t + u\n"
        "actual = f(3)\n",
        "def g(a):\n    t = a * 2\n    return t + 1\ndef f(a):\n    t = a + 1\n    actual = g(a)\n"
        "    return t + actual\nactual = f(3)\n",
    ],
)
def test_shortening_leaves_alone_what_it_cannot_be_sure_of(source):
    ast.parse(shortened(source))
