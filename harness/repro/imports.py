"""Collects a script's imports at its top."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from llm_conformance.harness.repro.code import (
    SourceCode,
    body_without_docstring,
    globals_used,
    names_bound,
    single_imports,
)

Import = ast.Import | ast.ImportFrom
Definition = ast.FunctionDef | ast.ClassDef


def hoist_imports(text: str) -> str:
    """Move the imports at the start of functions to the top of the script, unless a name would clash."""
    if "sys.modules" in text:  # the script patches an import, so the order matters
        return text
    code = SourceCode(text)
    bound_to = dict.fromkeys(_module_names(code.tree), "")
    for node in code.tree.body:
        if isinstance(node, Import):
            bound_to |= {name: _import_target(line) for line, name in single_imports(node).items()}
    hoisted, edits = [], []
    for function in code.tree.body:
        for node in _leading_imports(function):
            imports = single_imports(node)
            if all(
                bound_to.setdefault(name, _import_target(line)) == _import_target(line)
                for line, name in imports.items()
            ):
                hoisted += list(imports)
                start, end = code.line_span(node)
                if code.text_between(end, end + 1) == "\n":  # remove the blank line after it too
                    end += 1
                edits.append((start, end, ""))
    return "".join(f"{line}\n" for line in hoisted) + code.with_edits(edits)


def _import_target(statement: str) -> str:
    """`import os` and `import os.path` bind the same thing."""
    return statement.partition(".")[0] if re.fullmatch(r"import \S+", statement) else statement


def _leading_imports(function: ast.stmt) -> Iterator[Import]:
    if isinstance(function, ast.FunctionDef):
        for node in body_without_docstring(function)[:-1]:
            if not isinstance(node, Import):
                return
            yield node


def _module_names(tree: ast.Module) -> set[str]:
    definitions = [node for node in tree.body if isinstance(node, Definition)]
    variables = [name for node in tree.body if node not in definitions for name in names_bound(node)]
    return {*variables, *[node.name for node in definitions]}


def split_imports(text: str, used_by: str = "") -> tuple[list[str], list[str], str]:
    """Returns (standard library imports, other imports, the remaining code).

    Only the imports at the top of `text` count, and only those that `text` or `used_by` needs are kept.
    """
    code, used = SourceCode(text), globals_used(f"{text}\n{used_by}")
    module_imports: set[tuple[str, str]] = set()
    from_imports: dict[str, set[str]] = defaultdict(set)
    end = 0
    for node in code.tree.body:
        if not isinstance(node, Import):
            break
        end = code.line_span(node)[1]
        for alias in node.names:
            if names_bound(alias)[0] in used and isinstance(node, ast.ImportFrom):
                from_imports[node.module or ""].add(ast.unparse(alias))
            elif names_bound(alias)[0] in used:
                module_imports.add((alias.name, f"import {ast.unparse(alias)}"))
    lines = sorted(module_imports)
    lines += [
        (module, f"from {module} import {', '.join(sorted(names))}")
        for module, names in sorted(from_imports.items())
    ]
    standard = [line for module, line in lines if module.partition(".")[0] in sys.stdlib_module_names]
    return standard, [line for _, line in lines if line not in standard], code.with_edits([(0, end, "")])


def imported_packages(text: str) -> list[str]:
    """The top-level packages that this code imports anywhere, outside the standard library."""
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)
