"""Copies our functions into a script, with the helpers, constants and imports that they use."""

import ast
import builtins
import copy
import importlib
import importlib.util
import inspect
import itertools
import keyword
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from llm_conformance.harness.repro import NoScript
from llm_conformance.harness.repro.code import (
    Code,
    Edit,
    defined,
    dotted,
    globals_used,
    names_bound,
    rename,
    single_imports,
)

Import = ast.Import | ast.ImportFrom
MARKS = ("operation", "provides")  # decorators that mean something only to the harness


class Library:
    """The definitions of one script. Those of many modules share its one namespace."""

    def __init__(self, reserved: tuple[str, ...] = ()) -> None:
        self._taken = {*reserved, *vars(builtins), *keyword.kwlist}
        self._names: dict[Hashable, str] = {}
        self._imports: dict[str, None] = {}
        self._definitions: list[str] = []

    def source(self, body: str) -> str:
        """The imports, the definitions, and then `body`."""
        return "\n\n".join(["".join(f"{line}\n" for line in self._imports), *self._definitions, body])

    def fresh(self, wanted: str) -> str:
        """A name that nothing in the script has yet."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([wanted], numbered) if name not in self._taken)
        self._taken.add(name)
        return name

    def function(self, function: Any) -> str:
        """The function's name in the script, which from now on defines it."""
        name = getattr(function, "__qualname__", type(function).__name__)
        module = sys.modules.get(getattr(function, "__module__", ""))
        if module is None or vars(module).get(name) is not function:
            raise NoScript(f"{name} is not a function at the top level of a module")
        if module.__name__.partition(".")[0] in sys.stdlib_module_names:
            return self.imported(f"from {module.__name__} import {name}", name)
        return self._global(module, name)

    def imported(self, statement: str, name: str) -> str:
        """The name that a statement such as `import numpy as np` binds in the script."""
        whole_package = statement.startswith("import ") and " as " not in statement
        key = name if whole_package else statement
        if key not in self._names:
            self._names[key] = self.fresh(name)
        if self._names[key] != name:
            if whole_package and "." in statement:
                raise NoScript(f"the name {name} is used for two things")
            statement = f"{statement.partition(' as ')[0]} as {self._names[key]}"
        self._imports[statement] = None
        return self._names[key]

    def _global(self, module: ModuleType, name: str) -> str:
        key = (module.__name__, name)
        if key in self._names:
            return self._names[key]
        node = _top_level(module).get(name)
        if node is None:
            raise NoScript(f"{module.__name__} does not plainly define {name}")
        if isinstance(node, Import):
            if _is_ours(node, module):
                return self._global(*_origin(node, name, module))
            named = [self.imported(line, name) for line, each in single_imports(node).items() if each == name]
            return named[0]
        # `A, B = 1, 2` defines two names at once.
        own = defined(node)
        self._names |= {(module.__name__, each): self.fresh(each) for each in own}
        text, inner_imports = _plain(module, name)
        names = {each: self._names[module.__name__, each] for each in own}
        for used in globals_used(text):
            if used in inner_imports or (used in vars(module) and used not in own):
                names |= self._reference(module, used, inner_imports.get(used), text)
        text = rename(text, names)
        for word in ("def", "class"):
            text = text.replace(f"{word} {name}(", f"{word} {names[name]}(", 1)
        self._definitions.append(text.replace(f"class {name}:", f"class {names[name]}:", 1))
        return names[name]

    def _reference(self, module: ModuleType, name: str, inner: Import | None, text: str) -> dict[str, str]:
        """What stands in the script for a name that `text` uses, or for the members of a module of ours."""
        node = inner or _top_level(module).get(name)
        if not (isinstance(node, Import) and _is_ours(node, module)):
            return {name: self._global(module, name)}
        home, original = _origin(node, name, module)
        if original in _top_level(home) and not inspect.ismodule(getattr(home, original)):
            return {name: self._global(home, original)}
        member = importlib.import_module(f"{home.__name__}.{original}")
        uses = [dotted(each) for each in ast.walk(ast.parse(text)) if dotted(each).startswith(f"{name}.")]
        return {use: self._global(member, use.partition(".")[2]) for use in uses}


def _is_ours(node: Import, module: ModuleType) -> bool:
    """Whether it imports from this project, or from the package of someone else's adapter."""
    if isinstance(node, ast.ImportFrom) and node.level:
        return True
    source = node.module or "" if isinstance(node, ast.ImportFrom) else node.names[0].name
    return source.partition(".")[0] in ("llm_conformance", module.__name__.partition(".")[0])


def _origin(node: Import, name: str, module: ModuleType) -> tuple[ModuleType, str]:
    if isinstance(node, ast.Import):
        raise NoScript(f"{module.__name__} must import {name} with `from`")
    source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
    alias = next(alias for alias in node.names if (alias.asname or alias.name) == name)
    return importlib.import_module(source), alias.name


@cache
def _code(module: ModuleType) -> Code:
    return Code(inspect.getsource(module) if getattr(module, "__file__", None) else "")


@cache
def _top_level(module: ModuleType) -> dict[str, ast.stmt]:
    """The statement that binds each name."""
    found: dict[str, ast.stmt] = {}
    for node in _code(module).tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, Import):
            found |= dict.fromkeys(names_bound(node), node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= dict.fromkeys(defined(node), node)
    return found


@cache
def _plain(module: ModuleType, name: str) -> tuple[str, dict[str, Import]]:
    """A definition without annotations, our decorators and its imports of our code; and those imports."""
    whole = _code(module)
    code = Code(whole.between(*whole.lines(_top_level(module)[name])))
    ours = [node for node in ast.walk(code.tree) if isinstance(node, Import) and _is_ours(node, module)]
    edits = [*_undecorate(code), *[(*code.lines(node), "") for node in ours]]
    return code.edited(edits), {name: node for node in ours for name in names_bound(node)}


def _undecorate(code: Code) -> Iterator[Edit]:
    classes = [node for node in ast.walk(code.tree) if isinstance(node, ast.ClassDef)]
    fields = [node for each in classes for node in each.body]  # a dataclass needs its annotations
    for node in ast.walk(code.tree):
        if isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                if isinstance(decorator, ast.Call) and dotted(decorator.func) in MARKS:
                    yield code.line(decorator.lineno), code.line((decorator.end_lineno or 0) + 1), ""
            signature = copy.deepcopy(node.args)
            for argument in ast.walk(signature):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            yield (
                code.span(node)[0],
                code.block(node.body)[0],
                f"def {node.name}({ast.unparse(signature)}):\n",
            )
        elif isinstance(node, ast.AnnAssign) and node not in fields:
            if node.value is None:
                yield *code.lines(node), ""
            else:
                yield code.span(node.target)[1], code.span(node.annotation)[1], ""
