"""Gathers a script's imports at its top."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from llm_conformance.harness.repro.code import Code, globals_used, names_bound, single_imports

Import = ast.Import | ast.ImportFrom
Definition = ast.FunctionDef | ast.ClassDef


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
        for node in function.body[ast.get_docstring(function) is not None : -1]:
            if not isinstance(node, Import):
                return
            yield node


def _module_names(tree: ast.Module) -> set[str]:
    nested = [node for node in tree.body if isinstance(node, Definition)]
    flat = [name for node in tree.body if node not in nested for name in names_bound(node)]
    return {*flat, *[node.name for node in nested]}


def split_imports(text: str, used_by: str = "") -> tuple[list[str], list[str], str]:
    """The leading imports that it or `used_by` uses, of the standard library and of others; and the rest."""
    code, used = Code(text), globals_used(f"{text}\n{used_by}")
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


def imported_packages(text: str) -> list[str]:
    """The top-level packages that this code imports anywhere, outside the standard library."""
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)
