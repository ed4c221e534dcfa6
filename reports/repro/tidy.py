"""Turns a pile of copied functions into what a person would have written. Each pass keeps the meaning."""

import ast
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator

from llm_conformance.reports.repro.code import Code, bind, globals_used, names_bound, rename, single_imports

Import = ast.Import | ast.ImportFrom
Definition = ast.FunctionDef | ast.ClassDef


def drop_unused(text: str) -> str:
    """Remove the functions and constants that nothing refers to."""
    code, used = Code(text), globals_used(text)
    unused = [
        node
        for node in code.tree.body
        if (isinstance(node, Definition) and node.name not in used)
        or (
            isinstance(node, ast.Assign)
            and all(name.isupper() and name not in used for name in names_bound(node) or [""])
        )
    ]
    return drop_unused(code.edited((*code.lines(node), "") for node in unused)) if unused else text


def hoist_imports(text: str) -> str:
    """Move the imports that functions begin with to the top, unless a name would clash there."""
    if "sys.modules" in text:  # something is prepared for an import, so the order matters
        return text
    code = Code(text)
    meanings = dict.fromkeys(_module_names(code.tree), "")
    for node in code.tree.body:
        if isinstance(node, Import):
            meanings |= {name: _meaning(line) for line, name in single_imports(node).items()}
    hoisted, edits = [], []
    for function in code.tree.body:
        for node in _leading_imports(function):
            imports = single_imports(node)
            if all(meanings.setdefault(n, _meaning(line)) == _meaning(line) for line, n in imports.items()):
                hoisted += list(imports)
                start, end = code.lines(node)
                edits.append((start, end + (code.between(end, end + 1) == "\n"), ""))
    return "".join(f"{line}\n" for line in hoisted) + code.edited(edits)


def _meaning(statement: str) -> str:
    """`import os` and `import os.path` bind the same thing."""
    return statement.partition(".")[0] if re.fullmatch(r"import \S+", statement) else statement


def _leading_imports(function: ast.stmt) -> Iterator[Import]:
    if isinstance(function, ast.FunctionDef):
        for node in _body(function)[:-1]:
            if not isinstance(node, Import):
                return
            yield node


def _body(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _module_names(tree: ast.Module) -> set[str]:
    nested = [node for node in tree.body if isinstance(node, Definition)]
    flat = [name for node in tree.body if node not in nested for name in names_bound(node)]
    return {*flat, *[node.name for node in nested]}


def inline(text: str, with_blocks: bool = False) -> str:
    """Put a function's body in place of the script's own `name = function(...)`.

    A function with loops or branches reads better under its name, and stays unless `with_blocks`.
    """
    code = Code(text)
    functions = {node.name: node for node in code.tree.body if isinstance(node, ast.FunctionDef)}
    uses = Counter(node.id for node in ast.walk(code.tree) if isinstance(node, ast.Name))
    main = [node for top in code.tree.body if not isinstance(top, Definition) for node in ast.walk(top)]
    for node in main:
        match node:
            case ast.Assign([ast.Name(target)], ast.Call(ast.Name(name)) as call) if name in functions:
                body = _body(functions[name])
                if len(body) > 1 and uses[name] > 1:
                    continue
                if not with_blocks and any(hasattr(statement, "body") for statement in body):
                    continue
                if lines := _inlined(code, functions[name], call, target):
                    indented = textwrap.indent(lines, " " * node.col_offset)
                    return inline(drop_unused(code.edited([(*code.lines(node), indented)])), with_blocks)
    return text


def _inlined(code: Code, function: ast.FunctionDef, call: ast.Call, target: str) -> str | None:
    body, values = _body(function), bind(call, function)
    nodes = [node for statement in body for node in ast.walk(statement)]
    exits = [
        node for node in nodes if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Nonlocal)
    ]
    if values is None or exits != body[-1:] or function.decorator_list:
        return None
    if function.args.vararg or function.args.kwarg or '"""' in code.between(*code.block(body)):
        return None
    if not all(isinstance(value, ast.Name | ast.Constant) for value in values.values()):
        return None
    # Its locals become the script's, so they must not take the place of anything.
    given = {value.id for value in values.values() if isinstance(value, ast.Name)}
    own = {name for statement in body for name in names_bound(statement)}
    scoped = {name for node in nodes if isinstance(node, ast.comprehension) for name in names_bound(node)}
    taken = (_module_names(code.tree) | set(globals_used(code.text))) - {target}
    if own & (given | values.keys()) or (own - scoped) & taken:
        return None
    start, last = code.block(body)[0], code.lines(body[-1])
    result = re.sub(r"return\b ?", f"{target} = ", code.between(*last), count=1)
    if result.strip() == f"{target} =":
        return None
    lines = code.between(start, last[0]) + result * (result.strip() != f"{target} = {target}")
    written = {name: code.between(*code.span(value)) for name, value in values.items()}
    return rename(textwrap.dedent(lines), written)


def split_imports(text: str) -> tuple[list[str], list[str], str]:
    """The leading imports that are used, of the standard library and of others; and the rest."""
    code, used = Code(text), globals_used(text)
    plain: set[tuple[str, str]] = set()
    members: dict[str, set[str]] = defaultdict(set)
    end = 0
    for node in code.tree.body:
        if not isinstance(node, Import):
            break
        end = code.lines(node)[1]
        for alias in node.names:
            if names_bound(alias)[0] in used and isinstance(node, ast.ImportFrom):
                members[node.module or ""].add(ast.unparse(alias))
            elif names_bound(alias)[0] in used:
                plain.add((alias.name, f"import {ast.unparse(alias)}"))
    lines = sorted(plain)
    lines += [(m, f"from {m} import {', '.join(sorted(names))}") for m, names in sorted(members.items())]
    standard = [line for module, line in lines if module.partition(".")[0] in sys.stdlib_module_names]
    return standard, [line for _, line in lines if line not in standard], code.edited([(0, end, "")])


def spaced(text: str, blank_lines: int) -> str:
    """Set functions apart by so many blank lines, and all else by one at most."""
    code, pieces, end, previous = Code(text), [], 0, None
    for node in code.tree.body:
        gap = code.between(end, code.lines(node)[0])
        if isinstance(node, Definition) or isinstance(previous, Definition):
            pieces.append("\n" * blank_lines)
        elif gap.startswith("\n"):
            pieces.append("\n")
        pieces += [gap.lstrip("\n"), code.between(*code.lines(node))]
        end, previous = code.lines(node)[1], node
    return "".join(pieces).lstrip("\n")


def imported_packages(text: str) -> list[str]:
    """The top-level packages that this code imports anywhere, outside the standard library."""
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)
