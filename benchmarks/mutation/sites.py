"""Finds the statements of a file that are in scope, and every one-line bug that can be planted in them."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

NOISE = re.compile(r"(logger|logging|warnings)\.|print\(|mx\.(clear_cache|eval|async_eval)\(|torch\._dynamo")
FLIPPED = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Statement:
    function: str
    node: ast.stmt

    @property
    def parts(self) -> list[ast.AST]:
        """What it evaluates itself, without the statements that it holds."""
        inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
        annotation = getattr(self.node, "annotation", None)
        return [
            n for n in ast.iter_child_nodes(self.node) if not isinstance(n, inner) and n is not annotation
        ]

    @property
    def lines(self) -> range:
        ends = [getattr(each, "end_lineno", 0) for part in self.parts for each in ast.walk(part)]
        return range(self.node.lineno, max([self.node.lineno, *ends]) + 1)


def _only_reports(node: ast.stmt) -> bool:
    """Checks of arguments, logging and the like, whose loss changes no result."""
    if isinstance(node, ast.If):
        return all(map(_only_reports, node.body + node.orelse))
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) or NOISE.match(ast.unparse(node)) is not None
    return isinstance(node, ast.Raise | ast.Assert | ast.Import | ast.ImportFrom | ast.Pass | ast.Nonlocal)


def statements(node: ast.AST, name: str = "", inside: bool = False) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from statements(
                child, f"{name}.{child.name}".lstrip("."), not isinstance(child, ast.ClassDef)
            )
        elif not (isinstance(child, ast.stmt) and _only_reports(child)):
            if inside and isinstance(child, ast.stmt) and not isinstance(child, ast.Try):
                yield Statement(name, child)
            yield from statements(child, name, inside)


def _changes(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    changed = copy.copy(node)
    match node:
        case ast.Constant(value=bool(value)):
            yield "flag", ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield "off by one", ast.Constant(value + 1)
        case ast.Compare(left, [op], right) if type(op) in FLIPPED:
            yield "off by one", ast.Compare(left, [FLIPPED[type(op)]()], right)
        case ast.Slice(_, ast.Name() | ast.Attribute() as upper) if isinstance(changed, ast.Slice):
            changed.upper = ast.BinOp(upper, ast.Sub(), ast.Constant(1))
            yield "off by one", changed
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            yield "flag", operand
        case ast.Call(function, arguments, keywords):
            plain = all(isinstance(each, ast.Name | ast.Attribute) for each in arguments[:2])
            if len(arguments) > 1 and plain and ast.unparse(function) not in ("isinstance", "min", "max"):
                yield "swapped arguments", ast.Call(function, [*arguments[1::-1], *arguments[2:]], keywords)
            for each in keywords:
                if each.arg not in (None, "device", "dtype"):
                    yield (
                        "dropped argument",
                        ast.Call(function, arguments, [k for k in keywords if k is not each]),
                    )


def _has_effect_only(node: ast.stmt) -> bool:
    """Dropping the first assignment of a name gives a NameError, which anything would catch."""
    if isinstance(node, ast.Assign):
        read = {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
        return all(not isinstance(t, ast.Name | ast.Tuple) or ast.unparse(t) in read for t in node.targets)
    return isinstance(node, ast.Expr | ast.AugAssign | ast.Break | ast.Continue)


def mutations(statement: Statement) -> Iterator[tuple[str, ast.AST, str]]:
    """The kind of bug, the node that it replaces, and the text that it puts there."""
    if _has_effect_only(statement.node):
        yield "dropped statement", statement.node, "pass"
    for part in statement.parts:
        in_texts = {n for each in ast.walk(part) if isinstance(each, ast.JoinedStr) for n in ast.walk(each)}
        for node in (each for each in ast.walk(part) if each not in in_texts):
            for kind, changed in _changes(node):
                text = ast.unparse(changed)
                yield kind, node, text if isinstance(changed, ast.Slice | ast.Constant) else f"({text})"


def replaced(source: str, span: tuple[int, int, int, int], text: str) -> str:
    first, start, last, end = span
    lines = source.encode().splitlines(keepends=True)
    changed = lines[first - 1][:start] + text.encode() + lines[last - 1][end:]
    return b"".join([*lines[: first - 1], changed, *lines[last:]]).decode()
