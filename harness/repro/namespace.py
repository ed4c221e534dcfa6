"""Copies our functions into a script, along with the helpers, constants and imports that they use."""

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

from llm_conformance.harness.repro import ScriptError
from llm_conformance.harness.repro.code import (
    Edit,
    SourceCode,
    dotted_name,
    globals_used,
    names_bound,
    names_defined,
    rename,
    single_imports,
)

Import = ast.Import | ast.ImportFrom
HARNESS_DECORATORS = ("operation", "provides")


class ScriptNamespace:
    """The imports and definitions of one script. Names from different modules are renamed if they clash."""

    def __init__(self, reserved: tuple[str, ...] = ()) -> None:
        self._taken = {*reserved, *vars(builtins), *keyword.kwlist}
        self._names: dict[Hashable, str] = {}
        self._imports: dict[str, None] = {}
        self._definitions: list[str] = []

    def source(self, body: str) -> str:
        """The imports, the definitions, and then `body`."""
        return "\n\n".join(["".join(f"{line}\n" for line in self._imports), *self._definitions, body])

    def unique_name(self, preferred: str) -> str:
        """Reserves and returns `preferred`, with a number appended if that name is taken."""
        numbered = (f"{preferred}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([preferred], numbered) if name not in self._taken)
        self._taken.add(name)
        return name

    def add_function(self, function: Any) -> str:
        """Adds the function to the script if necessary, and returns its name there."""
        name = getattr(function, "__qualname__", type(function).__name__)
        module = sys.modules.get(getattr(function, "__module__", ""))
        if module is None or vars(module).get(name) is not function:
            raise ScriptError(f"{name} is not a function at the top level of a module")
        if module.__name__.partition(".")[0] in sys.stdlib_module_names:
            return self.add_import(f"from {module.__name__} import {name}", name)
        return self._copy_global(module, name)

    def add_import(self, statement: str, name: str) -> str:
        """Adds an import such as `import numpy as np`, and returns the name that it binds in the script."""
        whole_package = statement.startswith("import ") and " as " not in statement
        key = name if whole_package else statement
        if key not in self._names:
            self._names[key] = self.unique_name(name)
        if self._names[key] != name:
            if whole_package and "." in statement:
                raise ScriptError(f"the imported package {name} clashes with another name in the script")
            statement = f"{statement.partition(' as ')[0]} as {self._names[key]}"
        self._imports[statement] = None
        return self._names[key]

    def _copy_global(self, module: ModuleType, name: str) -> str:
        key = (module.__name__, name)
        if key in self._names:
            return self._names[key]
        node = _top_level_statements(module).get(name)
        if node is None:
            raise ScriptError(
                f"{module.__name__} does not define {name} with a top-level def, class, import or assignment"
            )
        if isinstance(node, Import):
            if _is_project_import(node, module):
                return self._copy_global(*_import_origin(node, name, module))
            matching = [
                self.add_import(line, name) for line, bound in single_imports(node).items() if bound == name
            ]
            return matching[0]
        # `A, B = 1, 2` defines two names at once.
        defined = names_defined(node)
        self._names |= {(module.__name__, bound): self.unique_name(bound) for bound in defined}
        text, inner_imports = _standalone_source(module, name)
        names = {bound: self._names[module.__name__, bound] for bound in defined}
        for used in globals_used(text):
            if used in inner_imports or (used in vars(module) and used not in defined):
                names |= self._resolve_reference(module, used, inner_imports.get(used), text)
        text = rename(text, names)
        for word in ("def", "class"):
            text = text.replace(f"{word} {name}(", f"{word} {names[name]}(", 1)
        self._definitions.append(text.replace(f"class {name}:", f"class {names[name]}:", 1))
        return names[name]

    def _resolve_reference(
        self, module: ModuleType, name: str, inner: Import | None, text: str
    ) -> dict[str, str]:
        """Copies what `name` refers to, and maps each of its uses in `text` to the name in the script.

        If `name` is one of our modules, the uses are its attributes, such as `module.function`.
        """
        node = inner or _top_level_statements(module).get(name)
        if not (isinstance(node, Import) and _is_project_import(node, module)):
            return {name: self._copy_global(module, name)}
        source_module, original = _import_origin(node, name, module)
        if original in _top_level_statements(source_module) and not inspect.ismodule(
            getattr(source_module, original)
        ):
            return {name: self._copy_global(source_module, original)}
        submodule = importlib.import_module(f"{source_module.__name__}.{original}")
        uses = [
            dotted_name(child)
            for child in ast.walk(ast.parse(text))
            if dotted_name(child).startswith(f"{name}.")
        ]
        return {use: self._copy_global(submodule, use.partition(".")[2]) for use in uses}


def _is_project_import(node: Import, module: ModuleType) -> bool:
    """Whether it imports from this project, or from the package of the third-party adapter being copied."""
    if isinstance(node, ast.ImportFrom) and node.level:
        return True
    source = node.module or "" if isinstance(node, ast.ImportFrom) else node.names[0].name
    return source.partition(".")[0] in ("llm_conformance", module.__name__.partition(".")[0])


def _import_origin(node: Import, name: str, module: ModuleType) -> tuple[ModuleType, str]:
    if isinstance(node, ast.Import):
        raise ScriptError(
            f"{module.__name__} must import {name} with `from ... import` for it to be copied into a script"
        )
    source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
    alias = next(alias for alias in node.names if (alias.asname or alias.name) == name)
    return importlib.import_module(source), alias.name


@cache
def _module_code(module: ModuleType) -> SourceCode:
    return SourceCode(inspect.getsource(module) if getattr(module, "__file__", None) else "")


@cache
def _top_level_statements(module: ModuleType) -> dict[str, ast.stmt]:
    """Maps each module-level name to the statement that binds it."""
    found: dict[str, ast.stmt] = {}
    for node in _module_code(module).tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, Import):
            found |= dict.fromkeys(names_bound(node), node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= dict.fromkeys(names_defined(node), node)
    return found


@cache
def _standalone_source(module: ModuleType, name: str) -> tuple[str, dict[str, Import]]:
    """A definition without its annotations, harness decorators and project imports; and those imports."""
    module_code = _module_code(module)
    code = SourceCode(module_code.text_between(*module_code.line_span(_top_level_statements(module)[name])))
    project_imports = [
        node for node in ast.walk(code.tree) if isinstance(node, Import) and _is_project_import(node, module)
    ]
    edits = [
        *_strip_annotations_and_decorators(code),
        *[(*code.line_span(node), "") for node in project_imports],
    ]
    return code.with_edits(edits), {name: node for node in project_imports for name in names_bound(node)}


def _strip_annotations_and_decorators(code: SourceCode) -> Iterator[Edit]:
    classes = [node for node in ast.walk(code.tree) if isinstance(node, ast.ClassDef)]
    fields = [node for cls in classes for node in cls.body]  # a dataclass needs its annotations
    for node in ast.walk(code.tree):
        if isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                if isinstance(decorator, ast.Call) and dotted_name(decorator.func) in HARNESS_DECORATORS:
                    yield (
                        code.line_start(decorator.lineno),
                        code.line_start((decorator.end_lineno or 0) + 1),
                        "",
                    )
            signature = copy.deepcopy(node.args)
            for argument in ast.walk(signature):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            yield (
                code.span(node)[0],
                code.block_span(node.body)[0],
                f"def {node.name}({ast.unparse(signature)}):\n",
            )
        elif isinstance(node, ast.AnnAssign) and node not in fields:
            if node.value is None:
                yield *code.line_span(node), ""
            else:
                yield code.span(node.target)[1], code.span(node.annotation)[1], ""
