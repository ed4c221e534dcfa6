"""Takes out of a script what cannot run, or what only the harness needs."""

import ast
import contextlib
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llm_conformance.harness.repro.code import Code, Edit, dotted, names_bound, parses

CONSTANT = (ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)
READING = (ast.Subscript, ast.Set, ast.BinOp, ast.Call)
READERS = {"len": len, "set": set, "bool": bool}
Known = Mapping[str, Any]


def folded(text: str, inputs: Collection[str] = ()) -> str:
    """With each condition settled that is on constants, or on the dicts that these variables are given."""
    code = Code(text)
    for edit in _folds(code, _known(code, inputs)):
        if parses(shorter := code.edited([edit])):
            return folded(shorter, inputs)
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


def _known(code: Code, inputs: Collection[str]) -> Known:
    """The inputs, and the variables that name a part of one. Empty if the script changes such a part."""
    bound, known = Counter(names_bound(code.tree)), dict[str, Any]()
    for node in [each for each in ast.walk(code.tree) if inputs and isinstance(each, ast.Assign)]:
        sides = node.targets[0], node.value
        apart = [each.elts for each in sides if isinstance(each, ast.Tuple)]
        for target, source in zip(*apart, strict=False) if apart[1:] else [sides]:
            if not isinstance(target, ast.Name) or bound[target.id] > 1:
                continue
            if target.id in inputs and isinstance(source, ast.Dict):
                with contextlib.suppress(ValueError):
                    known[target.id] = ast.literal_eval(source)
            elif known and (part := _value(source, known)) is not ... and part is _value(source, known):
                known[target.id] = part  # it is no new list, which the script could fill
    return {} if any(_changed(node) in known for node in ast.walk(code.tree)) else known


def _changed(node: ast.AST) -> str:
    """The variable in whose value this stores something, or on which it calls a method that may."""
    stores = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
    if not (stores or (isinstance(node, ast.Attribute) and node.attr not in ("get", "items", "values"))):
        return ""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return dotted(node)


def _is_settled(node: ast.AST, known: Known) -> bool:
    if isinstance(node, ast.Name):
        return bool(known) and (node.id in known or node.id in READERS)
    if isinstance(node, ast.Attribute):
        return bool(known) and node.attr == "get"
    return isinstance(node, CONSTANT + READING if known else CONSTANT)


def _value(node: ast.expr, known: Known) -> Any:
    """`...` unless it is made of constants and of what is known."""
    if all(_is_settled(each, known) for each in ast.walk(node) if isinstance(each, ast.expr)):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            sides = _value(node.left, known), _value(node.comparators[0], known)
            same = sides[0] is sides[1]  # which Python warns of, on literals
            return ... if ... in sides else same == isinstance(node.ops[0], ast.Is)
        if not any(isinstance(each, ast.Is | ast.IsNot) for each in ast.walk(node)):
            with contextlib.suppress(TypeError, LookupError, AttributeError, ArithmeticError):
                return eval(ast.unparse(node), {**READERS, **known})
    return ...


def _folds(code: Code, known: Known) -> Iterator[Edit]:
    for parent in ast.walk(code.tree):
        for node in [] if isinstance(parent, ast.JoinedStr) else ast.iter_child_nodes(parent):
            if isinstance(node, ast.If) and (value := _value(node.test, known)) is not ...:
                yield from _branch(code, node, bool(value))
            elif isinstance(node, ast.IfExp) and (value := _value(node.test, known)) is not ...:
                yield *code.span(node), code.of(node.body if value else node.orelse)
            elif isinstance(node, ast.BoolOp) and (value := _value(node.values[0], known)) is not ...:
                settled = bool(value) == isinstance(node.op, ast.Or)
                rest = ast.BoolOp(node.op, node.values[1:]) if node.values[2:] else node.values[1]
                written = ast.unparse(node.values[0] if settled else rest)
                yield *code.span(node), f"({written})" if isinstance(rest, ast.IfExp) else written
            elif isinstance(node, ast.Compare) and (value := _value(node, known)) is not ...:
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
