"""Removes the branches that a script's own literals rule out, such as those of other cache classes.

What depends on the runtime is never decided here, so a script still fits once its bug is mended.
"""

import ast
import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from llm_conformance.reports.repro.code import Code, Edit, bind, names_bound
from llm_conformance.reports.repro.tidy import Definition, drop_unused

Known = dict[str, list[Any]]  # every value that a name can have
PURE = (
    *(ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Compare, ast.UnaryOp),
    *(ast.BoolOp, ast.expr_context, ast.cmpop, ast.unaryop, ast.boolop),
)
SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
READERS = ("get", "items", "keys", "values")  # the methods that leave a list or dict as it is
MOST_COMBINATIONS = 1000


def prune(text: str) -> str:
    code = Code(text)
    edits = [
        edit
        for function, known in _parameters(code.tree).items()
        for edit in itertools.islice(_edits(code, function.body, known), 1)
    ]
    return prune(drop_unused(code.edited(edits))) if edits else text


def _steady(scope: ast.AST) -> set[str]:
    """The names that are bound once in here, and whose values are not changed in place."""
    changed = set()
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(ast.Name(name), method) if method not in READERS:
                changed.add(name)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                changed |= {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
    return {name for name, count in Counter(names_bound(scope)).items() if count == 1} - changed


def _parameters(tree: ast.Module) -> dict[ast.FunctionDef, Known]:
    """What is known of each function's parameters, from all the calls of it."""
    main = ast.Module([node for node in tree.body if not isinstance(node, Definition)], [])
    steady, constants = _steady(main), Known()
    for node in main.body:
        match node:
            case ast.Assign([ast.Name(name)], value) if name in steady and (found := _values(value, {})):
                constants[name] = found
    uses = Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    calls = [(call, constants) for call in ast.walk(main) if isinstance(call, ast.Call)]
    result = {}
    for function in reversed(tree.body):  # callers come after what they call
        if isinstance(function, ast.FunctionDef):
            own = [(c, known) for c, known in calls if getattr(c.func, "id", "") == function.name]
            known = {}
            for name in _steady(function) & set(names_bound(function.args)):
                given = [_values((bind(call, function) or {}).get(name), at) for call, at in own]
                if len(own) == uses[function.name] and all(given):
                    known[name] = [value for values in given for value in values]
            result[function] = known
            calls += [(call, known) for call in ast.walk(function) if isinstance(call, ast.Call)]
    return result


def _values(node: ast.expr | None, known: Known) -> list[Any]:
    """Every value that an expression can have, or none if that cannot be told."""
    if node is None or not all(isinstance(each, PURE) for each in ast.walk(node)):
        return []
    names = list({each.id for each in ast.walk(node) if isinstance(each, ast.Name)})
    combinations = list(
        itertools.islice(itertools.product(*[known.get(n, []) for n in names]), MOST_COMBINATIONS)
    )
    if not 0 < len(combinations) < MOST_COMBINATIONS:
        return []
    compiled = compile(ast.Expression(node), "script", "eval")
    try:  # only literals, names, subscripts and comparisons get this far
        return [eval(compiled, dict(zip(names, values, strict=True))) for values in combinations]
    except (LookupError, TypeError):
        return []


def _decide(test: ast.expr, known: Known) -> bool | None:
    if isinstance(test, ast.BoolOp) and _decide(test.values[0], known) is isinstance(test.op, ast.Or):
        return isinstance(test.op, ast.Or)
    outcomes = {bool(value) for value in _values(test, known)}
    return outcomes.pop() if len(outcomes) == 1 else None


def _narrowed(test: ast.expr, known: Known, outcome: bool) -> Known:
    """What is known inside the branch that is taken on this outcome."""
    return known | {
        name: [value for value in known[name] if _decide(test, {name: [value]}) in (None, outcome)]
        for name in {each.id for each in ast.walk(test) if isinstance(each, ast.Name)} & known.keys()
    }


def _looped(loop: ast.For, known: Known) -> Known:
    lists, steady = _values(loop.iter, known), _steady(loop)
    if not all(isinstance(each, list) for each in lists):
        return known
    items = [item for each in lists for item in each]
    match loop.target:
        case ast.Name(name) if name in steady:
            return known | {name: items}
        case ast.Tuple([ast.Name(name), *_]) if name in steady:
            return known | {name: [next(iter(item)) for item in items]}
    return known


def _edits(code: Code, body: list[ast.stmt], known: Known) -> Iterator[Edit]:
    """Edits that each make sense alone."""
    for index, node in enumerate(body):
        if isinstance(node, ast.If):
            if (outcome := _decide(node.test, known)) is not None:
                yield from _branch(code, node, outcome, alone=len(body) == 1)
            yield from _edits(code, node.body, _narrowed(node.test, known, True))
            yield from _edits(code, node.orelse, _narrowed(node.test, known, False))
        elif isinstance(node, ast.For):
            yield from _edits(code, node.body, _looped(node, known))
        elif isinstance(node, ast.With | ast.While | ast.Try):
            yield from _edits(code, node.body, known)
        elif isinstance(node, ast.Return) and body[index + 1 :]:
            yield code.lines(node)[1], code.lines(body[-1])[1], ""
        elif not isinstance(node, Definition):
            yield from _choices(code, node, known)


def _choices(code: Code, node: ast.AST, known: Known) -> Iterator[Edit]:
    if isinstance(node, ast.IfExp) and (outcome := _decide(node.test, known)) is not None:
        chosen = node.body if outcome else node.orelse
        if chosen.lineno == chosen.end_lineno and not isinstance(chosen, ast.NamedExpr):
            yield *code.span(node), code.between(*code.span(chosen))
    elif not isinstance(node, ast.JoinedStr):
        if isinstance(node, SCOPES):
            known = {name: values for name, values in known.items() if name not in names_bound(node)}
        for child in ast.iter_child_nodes(node):
            yield from _choices(code, child, known)


def _branch(code: Code, node: ast.If, outcome: bool, alone: bool) -> Iterator[Edit]:
    def is_elif(each: ast.stmt) -> bool:
        return isinstance(each, ast.If) and code.between(*code.span(each)).startswith("elif")

    def moved_out(body: list[ast.stmt]) -> str:
        return textwrap.indent(textwrap.dedent(code.between(*code.block(body))), " " * node.col_offset)

    start, end = code.lines(node)
    after_body = code.lines(node.body[-1])[1]
    if outcome and not is_elif(node):
        yield start, end, moved_out(node.body)
    elif outcome:  # the test stays, since it tells the reader what the branch is for
        if node.orelse:
            yield after_body, end, ""
    elif is_elif(node):
        yield start, after_body, ""
    elif node.orelse and is_elif(node.orelse[0]):
        yield code.span(node)[0], code.span(node.orelse[0])[0] + len("el"), ""
    elif node.orelse:
        yield start, end, moved_out(node.orelse)
    else:
        yield code.block([node])[0], end, (" " * node.col_offset + "pass\n") * alone
