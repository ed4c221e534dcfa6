"""Copying functions into a script never changes what they compute."""

import importlib
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SEEDED

from llm_conformance.harness.repro import ScriptError
from llm_conformance.harness.repro.imports import hoist_imports
from llm_conformance.harness.repro.inlining import inline_calls
from llm_conformance.harness.repro.literals import assignment
from llm_conformance.harness.repro.namespace import ScriptNamespace


def actual_of(source):
    exec(source, namespace := {})
    return namespace["actual"]


@SEEDED
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_a_literal_is_ascii_and_evaluates_to_its_value(value):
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
                from llm_conformance.suites.shared.steps import keep_only_ids as only
                return f"é{helper(x)}" + one.helper(x) + str(only([by, 3], [by]))
            """,
    }
    (tmp_path / "theirs").mkdir()
    for name, source in modules.items():
        (tmp_path / "theirs" / f"{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    entry, namespace = importlib.import_module("theirs.two").entry, ScriptNamespace()
    source = namespace.source(f"actual = {namespace.add_function(entry)}(3)\n")
    assert actual_of(source) == entry(3) == "é305:1[10]"
    assert "# é stays" in source
    assert not any(word in source for word in ("llm_conformance", "theirs", "Missing", "operation"))
    assert actual_of(hoist_imports(source)) == entry(3)


def test_a_closure_is_refused():
    with pytest.raises(ScriptError, match="top level"):
        ScriptNamespace().add_function(lambda: None)


def test_two_imports_of_the_same_name_do_not_clash():
    source = "".join(
        f"def {name}():\n    from {module} import log\n    return log(1)\n"
        for name, module in [("f", "math"), ("g", "cmath")]
    )
    assert actual_of(hoist_imports(f"{source}actual = repr((f(), g()))\n")) == "(0.0, 0j)"


@pytest.mark.parametrize(
    ("definitions", "main", "is_inlined"),
    [
        ("def f(a, b=2):\n    c = a + b\n    return c * c", "actual = f(1)", True),
        ("def f(a):\n    x = a + 1\n    return x", "x = 5\nactual = f(x) + x", False),
        ("def f(a):\n    a = a + [1]\n    return a", "b = []\nactual = f(b), b", False),
        ("def f(a):\n    return a + a", "b = [1, 2]\nactual = f(b.pop())", False),
        ("def f(a):\n    return a * 2", "actual = f(1 + 2)", True),
        ("def f(a):\n    if a:\n        return 1\n    return 2", "n = len('a')\nactual = f(n)", False),
        ("def f(a, loud=False):\n    if loud:\n        a = a.upper()\n    return a", "actual = f('a')", True),
        ("def f(a):\n    b = a.pop()\n    return b", "a = [1, 2]\nactual = len(a), f(a)", False),
        ("def f(a):\n    b = 1 / a\n    return b", "n = len('')\nactual = f(n) if n else 0", False),
        ("def f(a):\n    return [a + x for x in (1, 2)]", "x = len('abc')\nactual = f(x)", False),
        ("def f(a, **more):\n    return dict(a=a, **more)", "actual = f(1, b=2)", False),
    ],
)
def test_inlining_keeps_the_value(definitions, main, is_inlined):
    remaining, changed = inline_calls(definitions + "\n", main + "\n", lambda _: True)
    assert actual_of(f"{remaining}\n{changed}") == actual_of(f"{definitions}\n{main}")
    assert not (is_inlined and "def f" in remaining)
