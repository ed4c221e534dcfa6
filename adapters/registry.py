"""Finds the built-in adapters, and those that other packages register through an entry point."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType

from llm_conformance import adapters
from llm_conformance.adapters.errors import BadAdapter
from llm_conformance.adapters.protocol import functions_marked_with

ADAPTER_ENTRY_POINT_GROUP = "llm_conformance.adapters"
FILES_RUNTIME = "files"  # the name of the pseudo-runtime that checks a model's own files


@cache
def installed_adapters() -> dict[str, ModuleType]:
    """Each adapter's module, by the runtime's name. Raises BadAdapter."""
    names = [module.name for module in pkgutil.iter_modules(adapters.__path__, adapters.__name__ + ".")]
    names += [entry.module for entry in entry_points(group=ADAPTER_ENTRY_POINT_GROUP)]
    modules = map(_import_adapter, names)
    by_name = {module.ADAPTER.name: module for module in modules if hasattr(module, "ADAPTER")}
    return dict(sorted(by_name.items(), key=lambda item: (item[0] != FILES_RUNTIME, item[0])))


def default_runtimes() -> list[str]:
    """The runtimes that are tested when no --runtime is given."""
    return [name for name, module in installed_adapters().items() if not module.ADAPTER.on_demand]


def _import_adapter(name: str) -> ModuleType:
    try:
        if hasattr(module := importlib.import_module(name), "ADAPTER"):
            functions_marked_with(
                module, "operation"
            )  # imports its submodules, which validates their declarations
    except (BadAdapter, AttributeError) as error:  # a mistyped role name raises AttributeError
        raise BadAdapter(f"The adapter module {name} has an invalid declaration. {error}") from error
    return module
