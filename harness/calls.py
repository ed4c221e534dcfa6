"""Finds the name of the runtime's function or HTTP route that an adapter's operation calls."""

import ast
import inspect
import re
import textwrap
from functools import cache
from typing import Any

HTTP_ROUTE_PATTERN = re.compile(r"/[a-z][\w/-]+")


@cache
def runtime_api_called_by(function: Any) -> str | None:
    """The operation's declared `calls`, or else the single call or HTTP route in its source code."""
    if not hasattr(function, "operation"):
        return None
    replaced = getattr(function.operation.replaces, "operation", None)
    if declared := function.operation.calls or getattr(replaced, "calls", ""):
        return str(declared)
    try:
        [tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    constants = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    if routes := list(filter(HTTP_ROUTE_PATTERN.fullmatch, constants)):
        return f"POST {routes[0]}"
    loaded = tree.args.args[0].arg
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and _leftmost_name_in_attribute_chain(node.func) == loaded
    ]
    if len(calls) == 1:
        return _format_call_expression(calls[0])
    value = getattr(tree.body[-1], "value", None)
    if isinstance(value, ast.Attribute) and _leftmost_name_in_attribute_chain(value) == loaded:
        return ast.unparse(value)
    return None


def _leftmost_name_in_attribute_chain(node: ast.expr) -> str | None:
    """`a` for the expression `a.b.c`."""
    return (
        _leftmost_name_in_attribute_chain(node.value)
        if isinstance(node, ast.Attribute)
        else getattr(node, "id", None)
    )


def _format_call_expression(call: ast.Call) -> str:
    """Shows only the arguments that make sense without the operation's source, and `...` for the rest."""
    shown = [ast.unparse(argument) for argument in call.args[:1] if isinstance(argument, ast.Name)]
    shown += [ast.unparse(keyword) for keyword in call.keywords if isinstance(keyword.value, ast.Constant)]
    if len(shown) < len(call.args) + len(call.keywords):
        shown.append("...")
    return f"{ast.unparse(call.func)}({', '.join(shown)})"
