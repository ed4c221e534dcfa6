"""Where a runtime is: the interpreter that its worker runs under, and its program or URL."""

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

HERE = Path(sys.executable)
# Nothing is imported from the working folder, which may be someone else's model or bundle.
PRINT_VERSION = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata
print(importlib.metadata.version(sys.argv[1]))
"""


@dataclass(frozen=True)
class Environment:
    python: Path
    program: Path | None = None
    version: str | None = None  # what the worker must report, if a version was asked for
    old: bool = False  # older than the tested release, so an API that it lacks is `unsupported`
    url: str | None = None


def locate(adapter: Adapter, version: str | None, options: Options) -> Environment:
    """Installs the version if need be. Raises Missing or CannotJudge, with a message for the user."""
    if adapter.url and adapter.name not in options.urls:
        raise Missing(f"{adapter.name} is a server: give its address with {adapter.url.option}")
    if not releases.has_releases(adapter):
        python = options.pythons.get(adapter.name, HERE)
        return Environment(python, version=version, url=options.urls.get(adapter.name))
    version = version and releases.meant_by(adapter, version)

    given = _given(adapter, options)
    # With both NAME and NAME==VERSION in a run, a checkout is held against a release.
    if given and not (version and adapter.name in options.runtimes):
        return _with_age(adapter, given, version)
    if found := _at_hand(adapter):
        present = versions_in(adapter, found)
        if present and (version is None or any(releases.same(version, each) for each in present)):
            return replace(found, version=version and present[0], old=releases.is_old(adapter, present[0]))
        if adapter.program and version is None:
            return found  # the worker will say why it has no version
    if version:
        return environment_of(adapter, releases.provision(adapter, version))
    for entry in reversed(releases.provisioned(adapter)):
        if entry.is_default:
            return environment_of(adapter, entry)
    if adapter.program:
        raise Missing(f"{adapter.name} is not installed: {adapter.install}")
    return Environment(HERE)  # the worker will look for its module


def environment_of(adapter: Adapter, entry: store.Entry) -> Environment:
    old = releases.is_old(adapter, entry.version)
    if adapter.program:
        return Environment(HERE, entry.folder / "bin" / adapter.program, entry.version, old)
    return Environment(entry.folder / "bin" / "python", None, entry.version, old)


def versions_in(adapter: Adapter, environment: Environment) -> list[str]:
    """The numbers of the release that is there, if one is, told without importing the runtime."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, OSError, ValueError):
        if not adapter.requirements or adapter.program:
            identity = adapter.identify(str(environment.program or "")) if adapter.identify else ()
            return [*identity[:1], *identity[2:]]
        if environment.python == HERE:
            return [importlib.metadata.version(adapter.requirements[0])]
        command = [str(environment.python), "-c", PRINT_VERSION, adapter.requirements[0]]
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return answer.stdout.split()[-1:]
    return []


def _given(adapter: Adapter, options: Options) -> Environment | None:
    if adapter.program:
        return Environment(HERE, options.programs[adapter.name]) if adapter.name in options.programs else None
    return Environment(options.pythons[adapter.name]) if adapter.name in options.pythons else None


def _at_hand(adapter: Adapter) -> Environment | None:
    if not adapter.program:
        return Environment(HERE)
    beside = Path(sys.prefix, adapter.name, "bin")  # where scripts/setup puts it
    program = shutil.which(adapter.program, path=beside) or shutil.which(adapter.program)
    return Environment(HERE, Path(program)) if program else None


def _with_age(adapter: Adapter, given: Environment, asked: str | None) -> Environment:
    present = versions_in(adapter, given)
    if not present:
        return replace(given, version=asked)
    version = present[0] if asked and any(releases.same(asked, each) for each in present) else asked
    return replace(given, version=version, old=releases.is_old(adapter, present[0]))
