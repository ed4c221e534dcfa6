"""Simplifies a script by removing branches that cannot run, and checks that only the harness needs."""

import ast
import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

from llm_conformance.harness.repro.code import (
    Edit,
    SourceCode,
    body_without_docstring,
    dotted_name,
    is_valid_python,
)

CONSTANT_NODES = (ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)
UNKNOWN = object()  # the value of an expression that cannot be evaluated before the script runs


def fold_constants(text: str) -> str:
    """Evaluate conditions that depend only on constants, and remove the dead branches."""
    code = SourceCode(text)
    for edit in _folding_edits(code):
        if is_valid_python(shorter := code.with_edits([edit])):
            return fold_constants(shorter)
    return text


def remove_unsupported_guards(text: str) -> str:
    """Remove an adapter's `if ...: raise NotImplementedError` checks, which the script's input passed."""
    if "except NotImplementedError" in text:
        return text
    code = SourceCode(text)
    guard_functions = [
        node
        for node in code.tree.body
        if isinstance(node, ast.FunctionDef) and all(map(_is_guard, body_without_docstring(node)))
    ]
    guard_names = {function.name for function in guard_functions}
    for node in ast.walk(code.tree):
        if not isinstance(node, ast.stmt) or any(node in function.body for function in guard_functions):
            continue
        called = dotted_name(getattr(node.value, "func", node)) if isinstance(node, ast.Expr) else ""
        if called in guard_names or _is_guard(node):
            shorter = code.with_edits([(*code.block_span([node]), "")])
            if is_valid_python(shorter):
                return remove_unsupported_guards(shorter)
    return text


def _is_guard(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.If) and not node.orelse and isinstance(first := node.body[0], ast.Raise)):
        return False
    assigns = any(isinstance(child, ast.NamedExpr) for child in ast.walk(node.test))
    return not assigns and dotted_name(getattr(first.exc, "func", node)) == "NotImplementedError"


def _evaluate(node: ast.expr) -> Any:
    """The expression's value if it uses only constants, or else UNKNOWN."""
    if not all(isinstance(child, CONSTANT_NODES) for child in ast.walk(node) if isinstance(child, ast.expr)):
        return UNKNOWN
    # `is` never reaches eval, because Python warns when it is applied to a literal.
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        left, right = _evaluate(node.left), _evaluate(node.comparators[0])
        if left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        return left is right if isinstance(node.ops[0], ast.Is) else left is not right
    if not any(isinstance(child, ast.Is | ast.IsNot) for child in ast.walk(node)):
        with contextlib.suppress(TypeError):
            return eval(ast.unparse(node), {})
    return UNKNOWN


def _folding_edits(code: SourceCode) -> Iterator[Edit]:
    for parent in ast.walk(code.tree):
        for node in [] if isinstance(parent, ast.JoinedStr) else ast.iter_child_nodes(parent):
            if isinstance(node, ast.If) and (value := _evaluate(node.test)) is not UNKNOWN:
                yield from _keep_branch(code, node, bool(value))
            elif isinstance(node, ast.IfExp) and (value := _evaluate(node.test)) is not UNKNOWN:
                yield *code.span(node), code.source_of(node.body if value else node.orelse)
            elif isinstance(node, ast.BoolOp) and (value := _evaluate(node.values[0])) is not UNKNOWN:
                short_circuits = bool(value) == isinstance(node.op, ast.Or)
                rest = ast.BoolOp(node.op, node.values[1:]) if len(node.values) > 2 else node.values[1]
                replacement = ast.unparse(node.values[0] if short_circuits else rest)
                yield *code.span(node), f"({replacement})" if isinstance(rest, ast.IfExp) else replacement
            elif isinstance(node, ast.Compare) and (value := _evaluate(node)) is not UNKNOWN:
                yield *code.span(node), repr(value)
            elif isinstance(node, ast.Return) and node in getattr(parent, "body", [])[:-1]:
                last_statement = parent.body[-1]  # type: ignore[attr-defined]
                yield code.line_span(node)[1], code.line_span(last_statement)[1], ""  # unreachable code


def _keep_branch(code: SourceCode, node: ast.If, taken: bool) -> Iterator[Edit]:
    """The edit that replaces an `if` statement with the branch that runs. An `elif` is left unchanged."""
    if code.source_of(node).startswith("elif"):
        return
    start, end = code.line_span(node)
    indent, body = " " * node.col_offset, node.body if taken else node.orelse
    if not body:
        yield *code.block_span([node]), ""
    elif code.source_of(body[0]).startswith("elif"):
        yield start, code.span(body[0])[0] + len("el"), indent
    else:
        yield start, end, textwrap.indent(textwrap.dedent(code.text_between(*code.block_span(body))), indent)
