"""Turns a pile of copied functions into what a person would have written. Each pass keeps the meaning."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from llm_conformance.reports.repro.code import Code, globals_used, names_bound, single_imports
from llm_conformance.reports.repro.literals import WIDTH

Import = ast.Import | ast.ImportFrom
Definition = ast.FunctionDef | ast.ClassDef


def drop_unused(text: str) -> str:
    """Remove the functions and constants that nothing refers to."""
    code, used = Code(text), globals_used(text)
    removable = [node for node in code.tree.body if isinstance(node, Definition) or _is_constant(node)]
    unused = [node for node in removable if not module_names(ast.Module([node], [])) & set(used)]
    return drop_unused(code.edited((*code.lines(node), "") for node in unused)) if unused else text


def _is_constant(node: ast.stmt | None) -> bool:
    names = (
        [name for target in node.targets for name in names_bound(target)]
        if isinstance(node, ast.Assign)
        else []
    )
    return bool(names) and all(name.isupper() for name in names)


def hoist_imports(text: str) -> str:
    """Move the imports that functions begin with to the top, unless a name would clash there."""
    if "sys.modules" in text:  # something is prepared for an import, so the order matters
        return text
    code = Code(text)
    meanings = dict.fromkeys(module_names(code.tree), "")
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
        for node in body_of(function)[:-1]:
            if not isinstance(node, Import):
                return
            yield node


def body_of(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def module_names(tree: ast.Module) -> set[str]:
    nested = [node for node in tree.body if isinstance(node, Definition)]
    flat = [name for node in tree.body if node not in nested for name in names_bound(node)]
    return {*flat, *[node.name for node in nested]}


def drop_docstrings(text: str) -> str:
    code = Code(text)
    functions = [node for node in code.tree.body if isinstance(node, ast.FunctionDef) and node.body[1:]]
    return code.edited((*code.lines(node.body[0]), "") for node in functions if ast.get_docstring(node))


def refill(text: str) -> str:
    """Run the lines of each wrapped statement together, as far as they fit."""
    code, edits = Code(text), []
    for node in ast.walk(code.tree):
        if isinstance(node, ast.Assign | ast.Return | ast.Expr) and node.lineno != node.end_lineno:
            whole = code.between(*code.lines(node))
            if '"""' in whole:
                continue
            first, *rest = whole.splitlines()
            rows = [first]
            for line in rest:
                rows[-1:] = _joined(rows[-1], line)
            filled = "".join(f"{row}\n" for row in rows)
            if ast.dump(ast.parse(filled.lstrip()).body[0]) == ast.dump(node):  # `(x,)` needs its comma
                edits.append((*code.lines(node), filled))
    return code.edited(edits)


def _joined(row: str, line: str) -> list[str]:
    if line.lstrip().startswith((")", "]", "}")):
        joined = row.removesuffix(",") + line.lstrip()
    else:
        joined = row + " " * (not row.endswith(("(", "[", "{"))) + line.lstrip()
    return [joined] if len(joined) <= WIDTH and "#" not in row else [row, line]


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
        elif gap.startswith("\n") and not (_is_constant(node) and _is_constant(previous)):
            pieces.append("\n" * min(blank_lines, 1))
        pieces += [gap.lstrip("\n"), code.between(*code.lines(node))]
        end, previous = code.lines(node)[1], node
    return "".join(pieces).lstrip("\n")


def imported_packages(text: str) -> list[str]:
    """The top-level packages that this code imports anywhere, outside the standard library."""
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)
