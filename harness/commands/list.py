"""`llm-conformance list`: list the available models, runtimes and properties."""

import argparse
import shutil
import sys
import textwrap
from collections.abc import Iterator

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness import options
from llm_conformance.harness.environments import find_runtime_environment, installed_versions, releases, store
from llm_conformance.harness.rules import properties, property_description, property_one_line_description

NameAndDescriptionRows = Iterator[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser.add_argument, options.places())
    parser.add_argument(
        "--rules",
        action="store_true",
        help="print the whole rule that each check enforces, instead of only its first sentence",
    )


def run(arguments: argparse.Namespace) -> int:
    places = options.Options(**options.read_places(arguments))
    adapters = [module.ADAPTER for module in installed_adapters().values()]
    sections = {
        "Models": dict(_model_table_rows()),
        "Runtimes": {adapter.name: _installation_status(adapter, places) for adapter in adapters},
    }
    tables = [_format_table(title, list(rows.items())) for title, rows in sections.items()]
    if rows := list(_installed_release_table_rows()):
        tables.append(_format_table(f"Releases in {store.environments_folder()}", rows))
    rules = [
        (id, property_description(id) if arguments.rules else property_one_line_description(id))
        for id in properties()
    ]
    tables.append(_format_table("Properties", rules, wrap=arguments.rules))
    print("\n\n".join(tables))
    return 0


def _model_table_rows() -> NameAndDescriptionRows:
    for name, profile in PROFILES.items():
        yield name, profile["description"]
    yield "tiny:ARCH", "A tiny model of that model_type with random weights; tiny:all selects every type"
    yield "PATH, ORG/NAME", "A model folder, a .gguf file, or a hub id"


def _installation_status(adapter: Adapter, places: options.Options) -> str:
    if adapter.url:
        return places.urls.get(adapter.name, f"a running server: pass its address with {adapter.url.option}")
    if not releases.has_installable_releases(adapter):
        return "built in"
    try:
        versions = installed_versions(adapter, find_runtime_environment(adapter, None, places))
    except Missing:
        versions = []
    if not versions:
        return f"not installed: {adapter.install}"
    tested, shown = releases.tested_version(adapter), ", ".join(versions)
    return shown if tested in (None, *versions) else f"{shown} (the tested release is {tested})"


def _installed_release_table_rows() -> NameAndDescriptionRows:
    for entry in store.list_installed_releases():
        yield f"{entry.runtime}=={entry.version}", f"{entry.size / 1e6:5,.0f} MB  {entry.folder.name}"


def _format_table(title: str, rows: list[tuple[str, str]], wrap: bool = True) -> str:
    indent = max(len(name) for name, _ in rows) + 4
    width = max(shutil.get_terminal_size((110, 0)).columns, indent + 40) if wrap else sys.maxsize
    lines = [
        textwrap.fill(text, width, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent)
        for name, text in rows
    ]
    return "\n".join([title, *lines])
