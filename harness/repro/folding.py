"""Takes out of a script what cannot run, or what only the harness needs."""

import ast
import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

from llm_conformance.harness.repro.code import Code, Edit, dotted, parses

CONSTANT = (ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)


def folded(text: str) -> str:
    """With each condition on constants settled."""
    code = Code(text)
    for edit in _folds(code):
        if parses(shorter := code.edited([edit])):
            return folded(shorter)
    return text


def without_guards(text: str) -> str:
    """An adapter declines with NotImplementedError, and it did not decline the script's input."""
    if "except NotImplementedError" in text:
        return text
    code = Code(text)
    functions = [node for node in code.tree.body if isinstance(node, ast.FunctionDef)]
    guards = {each.name for each in functions if all(map(_declines, statements(each)))}
    for node in ast.walk(code.tree):
        calls = isinstance(node, ast.Expr) and dotted(getattr(node.value, "func", node)) in guards
        if isinstance(node, ast.stmt) and (calls or _declines(node)):
            owners = [each for each in functions if each.name in guards and node in each.body]
            if not owners and parses(shorter := code.edited([(*code.block([node]), "")])):
                return without_guards(shorter)
    return text


def statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _declines(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.If) and not node.orelse and isinstance(only := node.body[0], ast.Raise)):
        return False
    binds = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node.test))
    return not binds and dotted(getattr(only.exc, "func", node)) == "NotImplementedError"


def _value(node: ast.expr) -> Any:
    """`...` unless it is made of constants."""
    if all(isinstance(each, CONSTANT) for each in ast.walk(node) if isinstance(each, ast.expr)):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            same = _value(node.left) is _value(node.comparators[0])  # which Python warns of, on literals
            return same == isinstance(node.ops[0], ast.Is)
        if not any(isinstance(each, ast.Is | ast.IsNot) for each in ast.walk(node)):
            with contextlib.suppress(TypeError):
                return eval(ast.unparse(node), {})
    return ...


def _folds(code: Code) -> Iterator[Edit]:
    for parent in ast.walk(code.tree):
        for node in [] if isinstance(parent, ast.JoinedStr) else ast.iter_child_nodes(parent):
            if isinstance(node, ast.If) and (value := _value(node.test)) is not ...:
                yield from _branch(code, node, bool(value))
            elif isinstance(node, ast.IfExp) and (value := _value(node.test)) is not ...:
                yield *code.span(node), code.of(node.body if value else node.orelse)
            elif isinstance(node, ast.BoolOp) and (value := _value(node.values[0])) is not ...:
                settled = bool(value) == isinstance(node.op, ast.Or)
                rest = ast.BoolOp(node.op, node.values[1:]) if node.values[2:] else node.values[1]
                written = ast.unparse(node.values[0] if settled else rest)
                yield *code.span(node), f"({written})" if isinstance(rest, ast.IfExp) else written
            elif isinstance(node, ast.Compare) and (value := _value(node)) is not ...:
                yield *code.span(node), repr(value)
            elif isinstance(node, ast.Return) and node in getattr(parent, "body", [])[:-1]:
                yield code.lines(node)[1], code.lines(parent.body[-1])[1], ""  # type: ignore[attr-defined]


def _branch(code: Code, node: ast.If, taken: bool) -> Iterator[Edit]:
    if code.of(node).startswith("elif"):
        return
    start, end = code.lines(node)
    indent, body = " " * node.col_offset, node.body if taken else node.orelse
    if not body:
        yield *code.block([node]), ""
    elif code.of(body[0]).startswith("elif"):
        yield start, code.span(body[0])[0] + len("el"), indent
    else:
        yield start, end, textwrap.indent(textwrap.dedent(code.between(*code.block(body))), indent)
