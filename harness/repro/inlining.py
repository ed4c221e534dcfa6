"""Inlines a script's functions at their call sites, so that it reads from top to bottom."""

import ast
import builtins
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator

from llm_conformance.harness.repro.code import (
    SourceCode,
    body_without_docstring,
    dotted_name,
    globals_used,
    is_valid_python,
    names_bound,
    names_defined,
    rename,
)
from llm_conformance.harness.repro.draft import VARIABLE_NAME_OVERRIDES
from llm_conformance.harness.repro.folding import fold_constants

# Expressions that never need parentheses.
ATOMIC_NODES = (
    ast.Name,
    ast.Constant,
    ast.Call,
    ast.Attribute,
    ast.Subscript,
    ast.List,
    ast.Dict,
    ast.ListComp,
)
# Nodes that bind a name which `rename` cannot change.
UNRENAMABLE_BINDINGS = (ast.arg, ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.alias)
FUNCTION_ONLY_NODES = (ast.Yield, ast.YieldFrom, ast.Nonlocal, ast.Global)
NESTED_SCOPE_NODES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.JoinedStr)


def inline_calls(definitions: str, main: str, may_inline: Callable[[str], bool]) -> tuple[str, str]:
    """Returns the remaining definitions and the new main code.

    A function is inlined if `may_inline` accepts its name, and it is used only once or is a one-liner.
    """
    definitions = reachable_definitions(definitions, globals_used(main))
    definitions_code, code = SourceCode(definitions), SourceCode(main)
    functions = {node.name: node for node in definitions_code.tree.body if isinstance(node, ast.FunctionDef)}
    uses = Counter(_names_in(definitions_code.tree) + _names_in(code.tree))
    for statement, call in _inlinable_calls(code.tree.body):
        function = functions.get(dotted_name(call.func))
        if function and may_inline(function.name) and (uses[function.name] == 1 or _is_one_liner(function)):
            changed = _CallSite(definitions_code, function, code, statement, call).inline()
            if changed and is_valid_python(changed):
                return inline_calls(definitions, changed, may_inline)
    return definitions, main


def reachable_definitions(definitions: str, names: list[str]) -> str:
    """The definitions of these names, and of everything that they use."""
    code, kept = SourceCode(definitions), []
    for name in (names := list(names)):
        for node in code.tree.body:
            if node not in kept and name in names_defined(node):
                kept.append(node)
                names += globals_used(code.text_between(*code.line_span(node)))
    return "\n\n".join(code.text_between(*code.line_span(node)) for node in code.tree.body if node in kept)


def _names_in(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _is_one_liner(function: ast.FunctionDef) -> bool:
    first = body_without_docstring(function)[0]
    return (
        isinstance(first, ast.Return)
        and first.lineno == first.end_lineno
        and function.name not in _names_in(first)
    )


def _inlinable_calls(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, ast.Call]]:
    """The calls outside loops, `if` statements and nested scopes, in order, each with its statement."""

    def calls_in(node: ast.AST) -> Iterator[ast.Call]:
        if not isinstance(node, NESTED_SCOPE_NODES):
            if isinstance(node, ast.Call):
                yield node
            for child in ast.iter_child_nodes(node):
                yield from calls_in(child)

    for statement in body:
        if isinstance(statement, ast.With):
            yield from _inlinable_calls(statement.body)
        elif isinstance(statement, ast.Assign | ast.Expr):
            yield from ((statement, call) for call in calls_in(statement))


class _CallSite:
    """One call of a function in the main code."""

    def __init__(
        self,
        definitions_code: SourceCode,
        function: ast.FunctionDef,
        main: SourceCode,
        statement: ast.stmt,
        call: ast.Call,
    ) -> None:
        self.definitions_code, self.function = definitions_code, function
        self.main, self.statement, self.call = main, statement, call
        # True for `f()` and `x = f()`; false if the call is a part of a larger expression.
        self.is_statement_value = getattr(statement, "value", None) is call
        self.local_names = {name for node in body_without_docstring(function) for name in names_bound(node)}

    def inline(self) -> str | None:
        """The main code with the call replaced by the function's body, or None if that is not safe."""
        nodes = [node for statement in body_without_docstring(self.function) for node in ast.walk(statement)]
        arguments = self._argument_sources()
        if (
            arguments is None
            or self.function.decorator_list
            or any(isinstance(node, FUNCTION_ONLY_NODES) for node in nodes)
        ):
            return None
        names, assignments = self._substitutions(arguments, nodes)
        unrenamable = {
            name for node in nodes if isinstance(node, UNRENAMABLE_BINDINGS) for name in names_bound(node)[:1]
        }
        if any(names.get(name, name) != name for name in unrenamable):
            return None
        body_span = self.definitions_code.block_span(body_without_docstring(self.function))
        body = self.definitions_code.text_between(*body_span)
        try:
            code = SourceCode(fold_constants(rename(f"def _():\n{body}", names)))
        except (SyntaxError, ValueError):  # the argument is not valid there, for example in an f-string
            return None
        return self._insert_body(code, assignments)

    def _argument_sources(self) -> dict[str, str] | None:
        """The source code of each parameter's value, or None if the signature or the call is too complex."""
        parameters, call = self.function.args, self.call
        if parameters.vararg or parameters.kwonlyargs or parameters.posonlyargs:
            return None
        has_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        if has_starred or any(keyword.arg is None for keyword in call.keywords):
            return None
        names = [argument.arg for argument in parameters.args]
        sources = dict(zip(names[::-1], map(ast.unparse, parameters.defaults[::-1]), strict=False))
        sources |= zip(names, map(self.main.source_of, call.args), strict=False)
        keywords = {str(argument.arg): self.main.source_of(argument.value) for argument in call.keywords}
        sources |= {name: value for name, value in keywords.items() if name in names}
        if parameters.kwarg:
            rest = [f'"{name}": {value}' for name, value in keywords.items() if name not in names]
            sources[parameters.kwarg.arg] = "{" + ", ".join(rest) + "}"
            names.append(parameters.kwarg.arg)
        return {name: sources[name] for name in names}

    def _substitutions(
        self, arguments: dict[str, str], nodes: list[ast.AST]
    ) -> tuple[dict[str, str], list[str]]:
        """The replacement for each parameter and local name, and the assignments to put before the body."""
        taken = Counter(_names_in(self.main.tree) + names_bound(self.main.tree) + list(vars(builtins)))
        taken.update(globals_used(self.definitions_code.text))
        for target in getattr(self.statement, "targets", []) if self.is_statement_value else []:
            earlier = {
                node.id
                for node in ast.walk(self.main.tree)
                if isinstance(node, ast.Name) and node.lineno < target.lineno
            }
            if isinstance(target, ast.Name) and target.id not in {*earlier, *_names_in(self.call)}:
                del taken[target.id]  # first assigned here, so the body may use this name
        use_counts = Counter(node.id for node in nodes if isinstance(node, ast.Name))
        nested_names = {
            name for node in nodes if isinstance(node, NESTED_SCOPE_NODES) for name in _names_in(node)
        }
        imported = {name for node in nodes if isinstance(node, ast.alias) for name in names_bound(node)}

        def unique_name(name: str) -> str:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            candidates = itertools.chain([VARIABLE_NAME_OVERRIDES.get(name, name)], numbered)
            free = (other for other in candidates if other not in taken and other not in use_counts)
            return name if name not in taken or name in {"_", *imported} else next(free)

        names, assignments = {name: unique_name(name) for name in self.local_names}, []
        for name, value in arguments.items():
            tree = ast.parse(f"({value})", mode="eval").body
            used_once = _is_one_liner(self.function) and use_counts[name] == 1 and name not in nested_names
            if name not in self.local_names and (used_once or isinstance(tree, ast.Name | ast.Constant)):
                names[name] = value if isinstance(tree, ATOMIC_NODES) else f"({value})"
            else:
                names[name] = unique_name(name)
                assignments.append(f"{names[name]} = {value if is_valid_python(value) else f'({value})'}\n")
        return names, assignments

    def _insert_body(self, code: SourceCode, assignments: list[str]) -> str | None:
        [function] = code.tree.body
        assert isinstance(function, ast.FunctionDef)
        last = function.body[-1]
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
        if returns not in ([], [last]):
            return None
        value = returns[0].value if returns else None
        result = code.source_of(value).replace("\n    ", "\n") if value else "None"
        if not (is_valid_python(result) and (self.is_statement_value or isinstance(value, ATOMIC_NODES))):
            result = f"({result})"
        last_start, last_end = code.line_span(last)
        end = last_start if returns else last_end
        lines = "".join(assignments) + textwrap.dedent(code.text_between(code.line_start(2), end))
        if not self.is_statement_value and (assignments or function.body != [last] or not returns):
            return None
        main, statement = self.main, self.statement
        indent = " " * statement.col_offset
        start, stop = main.line_span(statement)
        targets = [main.source_of(target) for target in getattr(statement, "targets", [])]
        if self.is_statement_value and (targets == [result] or not (targets or value)):
            return main.with_edits([(start, stop, textwrap.indent(lines, indent))])
        call = (*main.span(self.call), result.replace("\n", f"\n{indent}"))
        return main.with_edits([(start, start, textwrap.indent(lines, indent)), call])
