"""Puts a function's body in place of its call, where that is shorter and means the same."""

import ast
import textwrap
from collections import Counter
from collections.abc import Iterator

from llm_conformance.reports.repro.code import Code, bind, globals_used, names_bound, rename
from llm_conformance.reports.repro.literals import WIDTH
from llm_conformance.reports.repro.tidy import Definition, body_of, drop_unused, module_names

ATOMS = (ast.Name, ast.Constant, ast.Call, ast.Subscript, ast.Attribute, ast.List, ast.ListComp, ast.Dict)


def inline(text: str, with_blocks: bool = False) -> str:
    """Put a function's body in place of the script's own `name = function(...)`.

    A function with loops or branches reads better under its name, and stays unless `with_blocks`.
    """
    definitions = [node for node in ast.parse(text).body if isinstance(node, Definition)]
    helpers = {getattr(node, "id", "") for definition in definitions for node in ast.walk(definition)}
    spent: set[str] = set()  # the locals of bodies that are in place, which the next body may use again
    while True:
        code = Code(text)
        taken = module_names(code.tree) | set(globals_used(text))
        for statement, target, call, function in _assignments(code, with_blocks):
            # A helper's call may lie within such a body, whose locals are then still in use.
            free = {target} if function.name in helpers else {target, *spent}
            if lines := _inlined(code, function, call, target, taken - free):
                spent |= set(names_bound(ast.parse(lines))) - taken
                edit = (*code.lines(statement), textwrap.indent(lines, " " * statement.col_offset))
                text = drop_unused(code.edited([edit]))
                break
        else:
            return text


def _assignments(code: Code, with_blocks: bool) -> Iterator[tuple[ast.stmt, str, ast.Call, ast.FunctionDef]]:
    functions = {node.name: node for node in code.tree.body if isinstance(node, ast.FunctionDef)}
    uses = Counter(node.id for node in ast.walk(code.tree) if isinstance(node, ast.Name))
    for node in [node for top in code.tree.body if not isinstance(top, Definition) for node in ast.walk(top)]:
        match node:
            case ast.Assign([ast.Name(target)], ast.Call(ast.Name(name)) as call) if name in functions:
                body = body_of(functions[name])
                flat = not any(hasattr(statement, "body") for statement in body)
                if (flat or with_blocks) and (len(body) == 1 or uses[name] == 1):
                    yield node, target, call, functions[name]


def _inlined(
    code: Code, function: ast.FunctionDef, call: ast.Call, target: str, taken: set[str]
) -> str | None:
    body, names = body_of(function), _arguments(code, function, call)
    nodes = [node for statement in body for node in ast.walk(statement)]
    exits = [
        node for node in nodes if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Nonlocal)
    ]
    if names is None or exits != body[-1:] or '"""' in code.between(*code.block(body)):
        return None
    given = {*names, *names.values()}
    own = {name for statement in body for name in names_bound(statement)}
    match body[-1]:
        case ast.Return(None):
            return None
        case ast.Return(ast.Name(result)) if result in own and target not in own:
            names[result] = target
    # Its locals become the script's, so they must not take the place of anything.
    scoped = {name for node in nodes if isinstance(node, ast.comprehension) for name in names_bound(node)}
    if own & given or (own - scoped - names.keys()) & taken:
        return None
    start, last = code.block(body)[0], code.lines(body[-1])
    lines = code.between(start, last[0]) + code.between(*last).replace("return", "_result =", 1)
    lines = rename(textwrap.dedent(lines), names | {"_result": target})
    return lines.removesuffix(f"{target} = {target}\n")


def inline_expressions(text: str) -> str:
    """Anywhere in the script, replace the only call of a function that returns one short expression."""
    code = Code(text)
    uses = Counter(node.id for node in ast.walk(code.tree) if isinstance(node, ast.Name))
    functions = {f.name: f for f in code.tree.body if isinstance(f, ast.FunctionDef) and uses[f.name] == 1}
    for caller in code.tree.body:
        for call, parent in _calls(caller):
            function = functions.get(getattr(call.func, "id", ""))
            if function and (expression := _expression(code, function, call, parent, caller)):
                start, end = code.span(call)
                width = code.line(call.lineno + 1) - code.line(call.lineno) - (end - start) + len(expression)
                if width <= WIDTH:
                    return inline_expressions(drop_unused(code.edited([(start, end, expression)])))
    return text


def _calls(parent: ast.AST) -> Iterator[tuple[ast.Call, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Call):
            yield node, parent
        if not isinstance(node, ast.JoinedStr):
            yield from _calls(node)


def _expression(
    code: Code, function: ast.FunctionDef, call: ast.Call, parent: ast.AST, caller: ast.stmt
) -> str | None:
    match body_of(function):
        case [ast.Return(ast.expr() as value)] if value.lineno == value.end_lineno:
            names = _arguments(code, function, call)
        case _:
            return None
    if names is None or set(names_bound(value)) & {*names, *names.values()}:
        return None
    text = code.between(*code.span(value))
    if isinstance(caller, Definition) and (set(globals_used(text)) - names.keys()) & set(names_bound(caller)):
        return None  # a local of the caller would capture one of its names
    alone = isinstance(parent, ast.stmt | ast.Dict | ast.keyword) and not isinstance(value, ast.NamedExpr)
    return rename(text if alone or isinstance(value, ATOMS) else f"({text})", names)


def _arguments(code: Code, function: ast.FunctionDef, call: ast.Call) -> dict[str, str] | None:
    """The source of each argument, if all are names or constants, which cost nothing to repeat."""
    values = bind(call, function)
    if values is None or function.decorator_list or function.args.vararg or function.args.kwarg:
        return None
    if not all(isinstance(value, ast.Name | ast.Constant) for value in values.values()):
        return None
    return {name: code.between(*code.span(value)) for name, value in values.items()}
