"""Simplifies a script by removing branches that cannot run, and checks that only the harness needs."""

import ast
import contextlib
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llm_conformance.harness.repro.code import (
    Edit,
    SourceCode,
    body_without_docstring,
    dotted_name,
    is_valid_python,
    names_bound,
)

CONSTANT_NODES = (ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)
# These are evaluated too when some variables have known values.
LOOKUP_NODES = (ast.Subscript, ast.Set, ast.BinOp, ast.Call)
PURE_BUILTINS = {"len": len, "set": set, "bool": bool}
READ_ONLY_METHODS = ("get", "items", "values")
UNKNOWN = object()  # the value of an expression that cannot be evaluated before the script runs
KnownValues = Mapping[str, Any]


def fold_constants(text: str, inputs: Collection[str] = ()) -> str:
    """Evaluate conditions that depend only on constants and on `inputs`, and remove the dead branches.

    `inputs` names variables to which the script assigns dict literals.
    """
    code = SourceCode(text)
    for edit in _folding_edits(code, _known_values(code, inputs)):
        if is_valid_python(shorter := code.with_edits([edit])):
            return fold_constants(shorter, inputs)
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


def _known_values(code: SourceCode, inputs: Collection[str]) -> KnownValues:
    """The values of the inputs, and of variables that alias a part of one. Empty if any may be mutated."""
    if not inputs:
        return {}
    binding_counts, known = Counter(names_bound(code.tree)), dict[str, Any]()
    for target, source in _assignments(code.tree):
        if not isinstance(target, ast.Name) or binding_counts[target.id] > 1:
            continue
        if target.id in inputs and isinstance(source, ast.Dict):
            with contextlib.suppress(ValueError):
                known[target.id] = ast.literal_eval(source)
        elif known:
            # If two evaluations give different objects, it is a new list or dict that the script may fill.
            value = _evaluate(source, known)
            if value is not UNKNOWN and value is _evaluate(source, known):
                known[target.id] = value
    return {} if any(_mutated_variable(node) in known for node in ast.walk(code.tree)) else known


def _assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each (target, value) pair. `a, b = x, y` gives two."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                yield from zip(target.elts, value.elts, strict=False)
            else:
                yield target, value


def _mutated_variable(node: ast.AST) -> str:
    """The variable that this node may mutate, by item assignment or a method call; or ""."""
    stores = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
    if not (stores or (isinstance(node, ast.Attribute) and node.attr not in READ_ONLY_METHODS)):
        return ""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return dotted_name(node)


def _is_evaluable(node: ast.AST, known: KnownValues) -> bool:
    if isinstance(node, ast.Name):
        return bool(known) and (node.id in known or node.id in PURE_BUILTINS)
    if isinstance(node, ast.Attribute):
        return bool(known) and node.attr == "get"
    return isinstance(node, CONSTANT_NODES + LOOKUP_NODES if known else CONSTANT_NODES)


def _evaluate(node: ast.expr, known: KnownValues) -> Any:
    """The expression's value if it uses only constants and known variables, or else UNKNOWN."""
    if not all(_is_evaluable(child, known) for child in ast.walk(node) if isinstance(child, ast.expr)):
        return UNKNOWN
    # `is` never reaches eval, because Python warns when it is applied to a literal.
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        left, right = _evaluate(node.left, known), _evaluate(node.comparators[0], known)
        if left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        return left is right if isinstance(node.ops[0], ast.Is) else left is not right
    if not any(isinstance(child, ast.Is | ast.IsNot) for child in ast.walk(node)):
        with contextlib.suppress(TypeError, LookupError, AttributeError, ArithmeticError):
            return eval(ast.unparse(node), {**PURE_BUILTINS, **known})
    return UNKNOWN


def _folding_edits(code: SourceCode, known: KnownValues) -> Iterator[Edit]:
    for parent in ast.walk(code.tree):
        for node in [] if isinstance(parent, ast.JoinedStr) else ast.iter_child_nodes(parent):
            if isinstance(node, ast.If) and (value := _evaluate(node.test, known)) is not UNKNOWN:
                yield from _keep_branch(code, node, bool(value))
            elif isinstance(node, ast.IfExp) and (value := _evaluate(node.test, known)) is not UNKNOWN:
                yield *code.span(node), code.source_of(node.body if value else node.orelse)
            elif isinstance(node, ast.BoolOp) and (value := _evaluate(node.values[0], known)) is not UNKNOWN:
                short_circuits = bool(value) == isinstance(node.op, ast.Or)
                rest = ast.BoolOp(node.op, node.values[1:]) if len(node.values) > 2 else node.values[1]
                replacement = ast.unparse(node.values[0] if short_circuits else rest)
                yield *code.span(node), f"({replacement})" if isinstance(rest, ast.IfExp) else replacement
            elif isinstance(node, ast.Compare) and (value := _evaluate(node, known)) is not UNKNOWN:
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
