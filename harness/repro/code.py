"""Edits Python source as text, because unparsing an AST would lose comments and line breaks."""

import ast
import itertools
import symtable
from collections.abc import Iterable, Iterator, Mapping

Edit = tuple[int, int, str]  # start, end, replacement; offsets count bytes, as ast's columns do


class SourceCode:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self._bytes = text.encode()
        self._line_offsets = [0, *itertools.accumulate(map(len, self._bytes.splitlines(keepends=True)))]

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        start = self.line_start(node.lineno) + node.col_offset
        return start, self.line_start(node.end_lineno) + node.end_col_offset

    def line_start(self, number: int) -> int:
        return self._line_offsets[number - 1]

    def line_span(self, node: ast.stmt) -> tuple[int, int]:
        """The span of a statement's whole lines, with its decorators."""
        assert node.end_lineno
        first = min(child.lineno for child in [node, *getattr(node, "decorator_list", [])])
        return self.line_start(first), self.line_start(node.end_lineno + 1)

    def block_span(self, body: list[ast.stmt]) -> tuple[int, int]:
        """The span of these statements' lines, including the comments directly above them."""
        first = body[0].lineno
        while first > 1 and self._is_comment_line(first - 1):
            first -= 1
        return self.line_start(first), self.line_span(body[-1])[1]

    def _is_comment_line(self, number: int) -> bool:
        line = self.text_between(self.line_start(number), self.line_start(number + 1))
        return line.lstrip().startswith("#")

    def text_between(self, start: int, end: int) -> str:
        return self._bytes[start:end].decode()

    def source_of(self, node: ast.stmt | ast.expr) -> str:
        return self.text_between(*self.span(node))

    def with_edits(self, edits: Iterable[Edit]) -> str:
        result = self._bytes
        for start, end, replacement in sorted(edits, reverse=True):
            result = result[:start] + replacement.encode() + result[end:]
        return result.decode()


def is_valid_python(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def rename(text: str, names: Mapping[str, str]) -> str:
    """Replace each of these names with an expression. A name may be dotted, as in `module.function`."""
    names = {old: new for old, new in names.items() if old != new}
    if not names:
        return text
    code = SourceCode(text)

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            name = dotted_name(node)
            return ast.parse(names[name], mode="eval").body if name in names else self.generic_visit(node)

    def edits(node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.expr) and (name := dotted_name(node)) in names:
            yield *code.span(node), names[name]
        elif isinstance(node, ast.JoinedStr):  # before Python 3.12, positions in f-strings are inexact
            if any(dotted_name(part) in names for part in ast.walk(node)):
                yield *code.span(node), ast.unparse(Renamer().visit(node))
        else:
            for child in ast.iter_child_nodes(node):
                yield from edits(child)

    return code.with_edits(list(edits(code.tree)))


def dotted_name(node: ast.AST) -> str:
    """`a` for a name, `a.b` for an attribute of a name, and an empty string for any other node."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def globals_used(text: str) -> list[str]:
    """The names that this code looks up in its module, or among the builtins."""
    tables, names = [symtable.symtable(text, "script", "exec")], []
    for table in tables:
        tables += table.get_children()
        names += [
            symbol.get_name()
            for symbol in table.get_symbols()
            if symbol.is_referenced() and symbol.is_global()
        ]
    return list(dict.fromkeys(names))


def names_bound(node: ast.AST) -> list[str]:
    """The names that are bound anywhere within the node, once for each binding."""
    names = []
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            names.append(child.id)
        elif isinstance(child, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and child.name:
            names.append(child.name)
        elif isinstance(child, ast.arg):
            names.append(child.arg)
        elif isinstance(child, ast.alias):
            names.append((child.asname or child.name).partition(".")[0])
    return names


def body_without_docstring(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body if ast.get_docstring(function) is None else function.body[1:]


def single_imports(node: ast.Import | ast.ImportFrom) -> dict[str, str]:
    """Splits an import into one statement per name. Maps each statement to the name that it binds."""
    start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
    return {f"{start}import {ast.unparse(alias)}": names_bound(alias)[0] for alias in node.names}


def names_defined(node: ast.stmt) -> list[str]:
    """The module-level names that a definition or an assignment creates."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [name for target in targets for name in names_bound(target)]
