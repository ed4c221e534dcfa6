"""Finds the statements of a file that can be mutated, and every one-line mutation of each."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

LOGGING_OR_EVAL_CALL = re.compile(
    r"(logger|logging|warnings)\.|print\(|mx\.(clear_cache|eval|async_eval)\(|torch\._dynamo"
)
DISTRIBUTED_CONDITION = re.compile(r"sharding_group is not None|pipeline_(rank|size)")
OFF_BY_ONE_COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Statement:
    function: str
    node: ast.stmt

    @property
    def parts(self) -> list[ast.AST]:
        """The statement's own expressions, without nested statements."""
        inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
        annotation = getattr(self.node, "annotation", None)
        return [
            n for n in ast.iter_child_nodes(self.node) if not isinstance(n, inner) and n is not annotation
        ]

    @property
    def lines(self) -> range:
        ends = [getattr(descendant, "end_lineno", 0) for part in self.parts for descendant in ast.walk(part)]
        return range(self.node.lineno, max([self.node.lineno, *ends]) + 1)


def _cannot_affect_results(node: ast.stmt) -> bool:
    """Whether this is argument validation, logging or the like, or runs only across several machines."""
    if isinstance(node, ast.If):
        if not node.orelse and DISTRIBUTED_CONDITION.search(ast.unparse(node.test)):
            return True
        return all(map(_cannot_affect_results, node.body + node.orelse))
    if isinstance(node, ast.Expr):
        return (
            isinstance(node.value, ast.Constant) or LOGGING_OR_EVAL_CALL.match(ast.unparse(node)) is not None
        )
    return isinstance(node, ast.Raise | ast.Assert | ast.Import | ast.ImportFrom | ast.Pass | ast.Nonlocal)


def mutable_statements(node: ast.AST, name: str = "", in_function: bool = False) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from mutable_statements(
                child, f"{name}.{child.name}".lstrip("."), not isinstance(child, ast.ClassDef)
            )
        elif not (isinstance(child, ast.stmt) and _cannot_affect_results(child)):
            if in_function and isinstance(child, ast.stmt) and not isinstance(child, ast.Try):
                yield Statement(name, child)
            yield from mutable_statements(child, name, in_function)


def _node_mutations(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    changed = copy.copy(node)
    match node:
        case ast.Constant(value=bool(value)):
            yield "flag", ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield "off by one", ast.Constant(value + 1)
        case ast.Compare(left, [op], right) if type(op) in OFF_BY_ONE_COMPARISONS:
            yield "off by one", ast.Compare(left, [OFF_BY_ONE_COMPARISONS[type(op)]()], right)
        case ast.Slice(_, ast.Name() | ast.Attribute() as upper) if isinstance(changed, ast.Slice):
            changed.upper = ast.BinOp(upper, ast.Sub(), ast.Constant(1))
            yield "off by one", changed
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            yield "flag", operand
        case ast.Call(function, arguments, keywords):
            simple = all(isinstance(argument, ast.Name | ast.Attribute) for argument in arguments[:2])
            if len(arguments) > 1 and simple and ast.unparse(function) not in ("isinstance", "min", "max"):
                yield "swapped arguments", ast.Call(function, [*arguments[1::-1], *arguments[2:]], keywords)
            for keyword in keywords:
                if keyword.arg not in (None, "device", "dtype"):
                    yield (
                        "dropped argument",
                        ast.Call(function, arguments, [other for other in keywords if other is not keyword]),
                    )


def _is_droppable(node: ast.stmt) -> bool:
    """Excludes the first assignment of a name: dropping it raises NameError, which any test would catch."""
    if isinstance(node, ast.Assign):
        read = {descendant.id for descendant in ast.walk(node.value) if isinstance(descendant, ast.Name)}
        return all(not isinstance(t, ast.Name | ast.Tuple) or ast.unparse(t) in read for t in node.targets)
    return isinstance(node, ast.Expr | ast.AugAssign | ast.Break | ast.Continue)


def mutations(statement: Statement) -> Iterator[tuple[str, ast.AST, str]]:
    """Yield the kind of mutation, the node that it replaces, and the replacement source."""
    if _is_droppable(statement.node):
        yield "dropped statement", statement.node, "pass"
    for part in statement.parts:
        f_strings = [child for child in ast.walk(part) if isinstance(child, ast.JoinedStr)]
        in_f_strings = {child for f_string in f_strings for child in ast.walk(f_string)}
        for node in (child for child in ast.walk(part) if child not in in_f_strings):
            for kind, changed in _node_mutations(node):
                text = ast.unparse(changed)
                yield kind, node, text if isinstance(changed, ast.Slice | ast.Constant) else f"({text})"


def replace_span(source: str, span: tuple[int, int, int, int], text: str) -> str:
    first, start, last, end = span
    lines = source.encode().splitlines(keepends=True)
    changed = lines[first - 1][:start] + text.encode() + lines[last - 1][end:]
    return b"".join([*lines[: first - 1], changed, *lines[last:]]).decode()
