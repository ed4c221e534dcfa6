"""Writes the last section of docs/adapters.md from adapters/roles.py. A test keeps that page up to date."""

import ast
import inspect
from pathlib import Path
from typing import get_type_hints

from llm_conformance.adapters.roles import KINDS, ROLES, Traits

PAGE = Path(__file__).parent.parent / "docs/adapters.md"
HEADING = "\n## Roles\n"
INTRODUCTION = """
This section is generated from [roles.py](../adapters/roles.py) by `.venv/bin/python scripts/roles_table.py`.
[values.py](../adapters/values.py) defines the named types. An input of type `object` is ignored.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [header, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def code_list(names) -> str:
    return ", ".join(f"`{name}`" for name in names)


def role_row(role) -> list[str]:
    input, output = map(ast.unparse, ast.parse(role.kind.__annotations__[role.name]).body[0].value.slice.elts)
    types = f"`{input}` → `{output}`"
    if role.takes:
        types += f", with the keyword arguments {code_list(role.takes)}"
    name = f"`{role.name}`"
    return [name, types, role.meaning, code_list(trait for trait in role.traits if trait != "refusals")]


def section() -> str:
    parts = []
    for kind in KINDS.values():
        parts += [f"### `{kind.name}`", inspect.getdoc(kind)]
        if kind.parameters:
            rows = [[f"`{name}`", meaning] for name, meaning in kind.parameters.items()]
            parts.append(table(["Provider's parameter", "Meaning"], rows))
        if rows := [role_row(role) for role in ROLES.values() if role.kind is kind]:
            parts.append(table(["Role", "Input → output", "Returns", "Traits"], rows))
    hints = get_type_hints(Traits, include_extras=True)
    rows = [
        [f"`{name}`", f"`{inspect.formatannotation(hint.__origin__)}`", *hint.__metadata__]
        for name, hint in hints.items()
    ]
    parts += ["### Traits", inspect.getdoc(Traits), table(["Trait", "Type", "Meaning"], rows)]
    return (
        INTRODUCTION + "\n" + "\n\n".join(parts).replace("collections.abc.", "").replace("typing.", "") + "\n"
    )


def page() -> str:
    return PAGE.read_text().partition(HEADING)[0] + HEADING + section()


if __name__ == "__main__":
    PAGE.write_text(page())
