"""Locates a runtime: the Python interpreter for its worker, and its executable or URL."""

import contextlib
import importlib.metadata
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.environments import releases, store
from llm_conformance.harness.options import Options

CURRENT_PYTHON = Path(sys.executable)
# The script removes the working folder from sys.path, since it may be an untrusted model or bundle.
PRINT_PACKAGE_VERSION_SCRIPT = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata
print(importlib.metadata.version(sys.argv[1]))
"""


@dataclass(frozen=True)
class Environment:
    python: Path
    program: Path | None = None
    version: str | None = None  # the version that the worker must report, if one was requested
    old: bool = False  # older than the tested release, so a missing API counts as `unsupported`
    url: str | None = None


def find_runtime_environment(adapter: Adapter, version: str | None, options: Options) -> Environment:
    """Installs the version if necessary. Raises Missing or CannotJudge, with a message for the user."""
    if adapter.url and adapter.name not in options.urls:
        raise Missing(f"{adapter.name} needs a running server: pass its address with {adapter.url.option}")
    if not releases.has_installable_releases(adapter):
        python = options.pythons.get(adapter.name, CURRENT_PYTHON)
        return Environment(python, version=version, url=options.urls.get(adapter.name))
    version = version and releases.resolve_version_alias(adapter, version)

    supplied = _environment_from_command_line(adapter, options)
    # If a run names both NAME and NAME==VERSION, it compares the user's own build with that release.
    if supplied and not (version and adapter.name in options.runtimes):
        return _with_version_info(adapter, supplied, version)
    if found := _default_environment(adapter):
        installed = installed_versions(adapter, found)
        if installed and (
            version is None or any(releases.is_same_version(version, number) for number in installed)
        ):
            return replace(
                found,
                version=version and installed[0],
                old=releases.is_older_than_tested(adapter, installed[0]),
            )
        if adapter.program and version is None:
            return found  # the worker will report why the version is unknown
    if version:
        return environment_of_installed_release(adapter, releases.ensure_installed(adapter, version))
    for entry in reversed(releases.installed_releases(adapter)):
        if entry.is_default:
            return environment_of_installed_release(adapter, entry)
    if adapter.program:
        raise Missing(f"{adapter.name} is not installed: {adapter.install}")
    return Environment(CURRENT_PYTHON)  # the worker will report whether the module can be imported


def environment_of_installed_release(adapter: Adapter, entry: store.InstalledRelease) -> Environment:
    old = releases.is_older_than_tested(adapter, entry.version)
    if adapter.program:
        return Environment(CURRENT_PYTHON, entry.folder / "bin" / adapter.program, entry.version, old)
    return Environment(entry.folder / "bin" / "python", None, entry.version, old)


def installed_versions(adapter: Adapter, environment: Environment) -> list[str]:
    """The version numbers of the installed release, read without importing it. Empty if there is none."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, OSError, ValueError):
        if not adapter.requirements or adapter.program:
            identity = adapter.identify(str(environment.program or "")) if adapter.identify else ()
            return [*identity[:1], *identity[2:]]
        if environment.python == CURRENT_PYTHON:
            return [importlib.metadata.version(adapter.requirements[0])]
        command = [str(environment.python), "-c", PRINT_PACKAGE_VERSION_SCRIPT, adapter.requirements[0]]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return process.stdout.split()[-1:]
    return []


def _environment_from_command_line(adapter: Adapter, options: Options) -> Environment | None:
    """The interpreter or executable that the command line names for this runtime, if any."""
    if adapter.program and adapter.name in options.programs:
        return Environment(CURRENT_PYTHON, options.programs[adapter.name])
    if not adapter.program and adapter.name in options.pythons:
        return Environment(options.pythons[adapter.name])
    return None


def _default_environment(adapter: Adapter) -> Environment | None:
    """The current interpreter, or the runtime's executable from scripts/setup or PATH."""
    if not adapter.program:
        return Environment(CURRENT_PYTHON)
    setup_folder = Path(sys.prefix, adapter.name, "bin")  # where scripts/setup puts it
    program = shutil.which(adapter.program, path=setup_folder) or shutil.which(adapter.program)
    return Environment(CURRENT_PYTHON, Path(program)) if program else None


def _with_version_info(adapter: Adapter, supplied: Environment, requested: str | None) -> Environment:
    installed = installed_versions(adapter, supplied)
    if not installed:
        return replace(supplied, version=requested)
    version = requested
    if requested and any(releases.is_same_version(requested, number) for number in installed):
        version = installed[0]
    return replace(supplied, version=version, old=releases.is_older_than_tested(adapter, installed[0]))
