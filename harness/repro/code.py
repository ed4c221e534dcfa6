"""Edits Python source in place. Unparsing a tree would lose the comments and the line breaks."""

import ast
import itertools
import symtable
from collections.abc import Iterable, Iterator, Mapping

Edit = tuple[int, int, str]  # start, end, replacement; offsets count bytes, as ast's columns do


class Code:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self._bytes = text.encode()
        self._starts = [0, *itertools.accumulate(map(len, self._bytes.splitlines(keepends=True)))]

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        return self.line(node.lineno) + node.col_offset, self.line(node.end_lineno) + node.end_col_offset

    def line(self, number: int) -> int:
        """The offset at which a line starts."""
        return self._starts[number - 1]

    def lines(self, node: ast.stmt) -> tuple[int, int]:
        """The span of a statement's whole lines, with its decorators."""
        assert node.end_lineno
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        return self.line(first), self.line(node.end_lineno + 1)

    def block(self, body: list[ast.stmt]) -> tuple[int, int]:
        """The span of these statements' lines, with the comments just above them."""
        first = body[0].lineno
        while first > 1 and self.between(self.line(first - 1), self.line(first)).lstrip().startswith("#"):
            first -= 1
        return self.line(first), self.lines(body[-1])[1]

    def between(self, start: int, end: int) -> str:
        return self._bytes[start:end].decode()

    def of(self, node: ast.stmt | ast.expr) -> str:
        return self.between(*self.span(node))

    def edited(self, edits: Iterable[Edit]) -> str:
        result = self._bytes
        for start, end, replacement in sorted(edits, reverse=True):
            result = result[:start] + replacement.encode() + result[end:]
        return result.decode()


def parses(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def rename(text: str, names: Mapping[str, str]) -> str:
    """Put an expression in place of each of these names, which may be dotted: `module.function`."""
    names = {old: new for old, new in names.items() if old != new}
    if not names:
        return text
    code = Code(text)

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            name = dotted(node)
            return ast.parse(names[name], mode="eval").body if name in names else self.generic_visit(node)

    def edits(node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.expr) and (name := dotted(node)) in names:
            yield *code.span(node), names[name]
        elif isinstance(node, ast.JoinedStr):  # before Python 3.12, positions inside one are not exact
            if any(dotted(part) in names for part in ast.walk(node)):
                yield *code.span(node), ast.unparse(Renamer().visit(node))
        else:
            for child in ast.iter_child_nodes(node):
                yield from edits(child)

    return code.edited(list(edits(code.tree)))


def dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def globals_used(text: str) -> list[str]:
    """The names that this code looks up in its module, or among the builtins."""
    tables, names = [symtable.symtable(text, "script", "exec")], []
    for table in tables:
        tables += table.get_children()
        names += [s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()]
    return list(dict.fromkeys(names))


def names_bound(node: ast.AST) -> list[str]:
    """Each name that is given a value anywhere in here, as often as it is."""
    names = []
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.append(each.id)
        elif isinstance(each, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and each.name:
            names.append(each.name)
        elif isinstance(each, ast.arg):
            names.append(each.arg)
        elif isinstance(each, ast.alias):
            names.append((each.asname or each.name).partition(".")[0])
    return names


def single_imports(node: ast.Import | ast.ImportFrom) -> dict[str, str]:
    """An import as statements of one name each, with the name that each binds."""
    start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
    return {f"{start}import {ast.unparse(alias)}": names_bound(alias)[0] for alias in node.names}


def defined(node: ast.stmt) -> list[str]:
    """The names that a definition or an assignment gives to its module."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [name for target in targets for name in names_bound(target)]
