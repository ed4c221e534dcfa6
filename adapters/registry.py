"""Finds adapters: those of this package, and those that other packages name in an entry point."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType

from llm_conformance import adapters
from llm_conformance.adapters.errors import BadAdapter
from llm_conformance.adapters.protocol import marked

ENTRY_POINT = "llm_conformance.adapters"
FILES = "files"


@cache
def installed_adapters() -> dict[str, ModuleType]:
    """Each adapter's module, by the runtime's name. Raises BadAdapter."""
    names = [found.name for found in pkgutil.iter_modules(adapters.__path__, adapters.__name__ + ".")]
    names += [entry.module for entry in entry_points(group=ENTRY_POINT)]
    modules = map(_load, names)
    by_name = {module.ADAPTER.name: module for module in modules if hasattr(module, "ADAPTER")}
    return dict(sorted(by_name.items(), key=lambda item: (item[0] != FILES, item[0])))


def usual_runtimes() -> list[str]:
    """Those of a run that names none."""
    return [name for name, module in installed_adapters().items() if not module.ADAPTER.on_demand]


def _load(name: str) -> ModuleType:
    try:
        if hasattr(module := importlib.import_module(name), "ADAPTER"):
            marked(module, "operation")  # imports its parts, each of which is checked as it loads
    except (BadAdapter, AttributeError) as error:  # the second is a mistyped `roles.Tokenizer.encode`
        raise BadAdapter(f"The adapter {name} is wrong. {error}") from error
    return module
