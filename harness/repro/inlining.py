"""Puts the bodies of a script's functions where they are called, so that it reads from top to bottom."""

import ast
import builtins
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from llm_conformance.harness.repro.code import (
    Code,
    defined,
    dotted,
    globals_used,
    names_bound,
    parses,
    rename,
)
from llm_conformance.harness.repro.folding import folded, statements

ATOMS = (ast.Name, ast.Constant, ast.Call, ast.Attribute, ast.Subscript, ast.List, ast.Dict, ast.ListComp)
# What binds a name that `rename` does not reach, or works only in a function.
BINDERS = (ast.arg, ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.alias)
NEEDS_FUNCTION = (ast.Yield, ast.YieldFrom, ast.Nonlocal, ast.Global)
DEFERRED = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.JoinedStr)


def inlined(
    definitions: str, main: str, wanted: Callable[[str], bool], inputs: Collection[str] = ()
) -> tuple[str, str]:
    """A function stays if its name is not `wanted`, or if it is long and called twice.

    The branches go that the variables in `inputs` rule out.
    """
    main = folded(main, inputs) if inputs else main
    definitions = needed(definitions, globals_used(main))
    library, code = Code(definitions), Code(main)
    functions = {node.name: node for node in library.tree.body if isinstance(node, ast.FunctionDef)}
    uses = Counter(_names(library.tree) + _names(code.tree))
    for statement, call in _calls(code.tree.body):
        function = functions.get(dotted(call.func))
        if function and wanted(function.name) and (uses[function.name] == 1 or _is_line(function)):
            changed = _Site(library, function, code, statement, call).spliced()
            if changed and parses(changed):
                return inlined(definitions, changed, wanted, inputs)
    return definitions, main


def needed(definitions: str, names: list[str]) -> str:
    """The definitions that those names lead to."""
    code, kept = Code(definitions), []
    for name in (names := list(names)):
        for node in code.tree.body:
            if node not in kept and name in defined(node):
                kept.append(node)
                names += globals_used(code.between(*code.lines(node)))
    return "\n\n".join(code.between(*code.lines(node)) for node in code.tree.body if node in kept)


def _names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _is_line(function: ast.FunctionDef) -> bool:
    first = statements(function)[0]
    return (
        isinstance(first, ast.Return)
        and first.lineno == first.end_lineno
        and function.name not in _names(first)
    )


def _calls(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, ast.Call]]:
    """Those that run once, and in the order of the script."""

    def within(node: ast.AST) -> Iterator[ast.Call]:
        if not isinstance(node, DEFERRED):
            yield from [node] if isinstance(node, ast.Call) else []
            for child in ast.iter_child_nodes(node):
                yield from within(child)

    for statement in body:
        if isinstance(statement, ast.With):
            yield from _calls(statement.body)
        elif isinstance(statement, ast.Assign | ast.Expr):
            yield from ((statement, call) for call in within(statement))


class _Site:
    """One call of one function."""

    def __init__(
        self, library: Code, function: ast.FunctionDef, main: Code, statement: ast.stmt, call: ast.Call
    ) -> None:
        self.library, self.function = library, function
        self.main, self.statement, self.call = main, statement, call
        self.whole = getattr(statement, "value", None) is call
        self.bound = {name for node in statements(function) for name in names_bound(node)}

    def spliced(self) -> str | None:
        """The script with the body in place of the call, if that means the same."""
        nodes = [node for each in statements(self.function) for node in ast.walk(each)]
        arguments = self._arguments()
        if (
            arguments is None
            or self.function.decorator_list
            or any(isinstance(n, NEEDS_FUNCTION) for n in nodes)
        ):
            return None
        names, before = self._renaming(arguments, nodes)
        fixed = {name for node in nodes if isinstance(node, BINDERS) for name in names_bound(node)[:1]}
        if any(names.get(name, name) != name for name in fixed):
            return None
        body = self.library.between(*self.library.block(statements(self.function)))
        try:
            code = Code(folded(rename(f"def _():\n{body}", names)))
        except (SyntaxError, ValueError):  # a value that cannot stand there, as in an f-string
            return None
        return self._placed(code, before)

    def _arguments(self) -> dict[str, str] | None:
        """The source of each parameter's value."""
        takes, call = self.function.args, self.call
        if takes.vararg or takes.kwonlyargs or takes.posonlyargs:
            return None
        if any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords):
            return None
        names = [each.arg for each in takes.args]
        given = dict(zip(names[::-1], map(ast.unparse, takes.defaults[::-1]), strict=False))
        given |= zip(names, map(self.main.of, call.args), strict=False)
        keywords = {str(each.arg): self.main.of(each.value) for each in call.keywords}
        given |= {name: value for name, value in keywords.items() if name in names}
        if takes.kwarg:
            rest = [f'"{name}": {value}' for name, value in keywords.items() if name not in names]
            given[takes.kwarg.arg] = "{" + ", ".join(rest) + "}"
            names.append(takes.kwarg.arg)
        return {name: given[name] for name in names}

    def _renaming(self, arguments: dict[str, str], nodes: list[ast.AST]) -> tuple[dict[str, str], list[str]]:
        """What stands for each parameter and local name, and the assignments that this needs."""
        taken = Counter(_names(self.main.tree) + names_bound(self.main.tree) + list(vars(builtins)))
        taken.update(globals_used(self.library.text))
        for target in getattr(self.statement, "targets", []) if self.whole else []:
            earlier = {
                n.id for n in ast.walk(self.main.tree) if isinstance(n, ast.Name) and n.lineno < target.lineno
            }
            if isinstance(target, ast.Name) and target.id not in {*earlier, *_names(self.call)}:
                del taken[target.id]  # which gets its value only here
        loads = Counter(node.id for node in nodes if isinstance(node, ast.Name))
        late = {name for node in nodes if isinstance(node, DEFERRED) for name in _names(node)}
        imported = {name for node in nodes if isinstance(node, ast.alias) for name in names_bound(node)}

        def fresh(name: str) -> str:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            free = (each for each in numbered if each not in taken and each not in loads)
            return name if name not in taken or name in {"_", *imported} else next(free)

        names, before = {name: fresh(name) for name in self.bound}, []
        for name, value in arguments.items():
            tree = ast.parse(f"({value})", mode="eval").body
            once = _is_line(self.function) and loads[name] == 1 and name not in late
            if name not in self.bound and (once or isinstance(tree, ast.Name | ast.Constant)):
                names[name] = value if isinstance(tree, ATOMS) else f"({value})"
            else:
                names[name] = fresh(name)
                before.append(f"{names[name]} = {value if parses(value) else f'({value})'}\n")
        return names, before

    def _placed(self, code: Code, before: list[str]) -> str | None:
        [function] = code.tree.body
        assert isinstance(function, ast.FunctionDef)
        last = function.body[-1]
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
        if returns not in ([], [last]):
            return None
        value = returns[0].value if returns else None
        result = code.of(value).replace("\n    ", "\n") if value else "None"
        if not (parses(result) and (self.whole or isinstance(value, ATOMS))):
            result = f"({result})"
        end = code.lines(last)[0 if returns else 1]
        lines = "".join(before) + textwrap.dedent(code.between(code.line(2), end))
        if not self.whole and (before or function.body != [last] or not returns):
            return None
        main, statement = self.main, self.statement
        indent = " " * statement.col_offset
        start, stop = main.lines(statement)
        targets = [main.of(each) for each in getattr(statement, "targets", [])]
        if self.whole and (targets == [result] or not (targets or value)):
            return main.edited([(start, stop, textwrap.indent(lines, indent))])
        call = (*main.span(self.call), result.replace("\n", f"\n{indent}"))
        return main.edited([(start, start, textwrap.indent(lines, indent)), call])
