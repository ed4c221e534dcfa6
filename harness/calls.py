"""Names the runtime's own function or route that an operation calls."""

import ast
import inspect
import re
import textwrap
from functools import cache
from typing import Any

ROUTE = re.compile(r"/[a-z][\w/-]+")


@cache
def call_in(function: Any) -> str | None:
    """What the operation says it `calls`, or else the one call or route that its source has."""
    if not hasattr(function, "operation"):
        return None
    if said := function.operation.calls or getattr(
        getattr(function.operation.replaces, "operation", None), "calls", ""
    ):
        return str(said)
    try:
        [tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    if routes := [n.value for n in nodes if isinstance(n, ast.Constant) and ROUTE.fullmatch(str(n.value))]:
        return f"POST {routes[0]!s}"
    loaded = tree.args.args[0].arg
    calls = [node for node in nodes if isinstance(node, ast.Call) and _root(node.func) == loaded]
    if len(calls) == 1:
        return _written(calls[0])
    value = getattr(tree.body[-1], "value", None)
    return ast.unparse(value) if isinstance(value, ast.Attribute) and _root(value) == loaded else None


def _root(node: ast.expr) -> str | None:
    return _root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _written(call: ast.Call) -> str:
    """With the arguments that say something to one who has not the operation before them."""
    plain = [ast.unparse(each) for each in call.args[:1] if isinstance(each, ast.Name)]
    plain += [ast.unparse(each) for each in call.keywords if isinstance(each.value, ast.Constant)]
    more = len(plain) < len(call.args) + len(call.keywords)
    return f"{ast.unparse(call.func)}({', '.join(plain + ['...'] * more)})"
