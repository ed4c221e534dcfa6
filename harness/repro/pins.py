"""The package versions that a script's PEP 723 header pins."""

import contextlib
import platform
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.workers.runtime import Runtime

DISTRIBUTION_BY_IMPORT_NAME = {"google": "protobuf"}  # where the two names differ
REQUIRED_EXTRAS = {"mlx": "[cpu]"}  # on Linux, mlx alone has no backend


@cache
def _call_in_environment(runtime: Runtime | None, function: Function, **arguments: Any) -> str | None:
    """Call a standard library function in the runtime's interpreter, or in ours if `runtime` is None."""
    with contextlib.suppress(metadata.PackageNotFoundError, CannotJudge, Unsupported):
        if runtime is None or runtime.environment.python == Path(sys.executable):
            return function(**arguments)
        return runtime.call(function, **arguments)
    return None


def python_version(runtime: Runtime | None) -> str:
    return _call_in_environment(runtime, platform.python_version) or platform.python_version()


def installed_package_versions(runtime: Runtime | None, names: Iterable[str]) -> dict[str, str]:
    """The installed version of each of these distributions or packages, if there is one."""
    distributions = [canonicalize_name(DISTRIBUTION_BY_IMPORT_NAME.get(name, name)) for name in names]
    found = {
        name: _call_in_environment(runtime, metadata.version, distribution_name=name)
        for name in distributions
    }
    return {name: version for name, version in found.items() if version}


def pep723_header(runtime: Runtime | None, pinned: dict[str, str], unpinned: Iterable[str] = ()) -> str:
    minor = python_version(runtime).rpartition(".")[0]
    # An old release has no wheels for later interpreters.
    python = f"=={minor}.*" if runtime and runtime.environment.old else f">={minor}"
    # Drop a local version such as torch's "+cpu", which the reader's package index may not have.
    requirements = [
        f"{name}{REQUIRED_EXTRAS.get(name, '')}=={version.partition('+')[0]}"
        for name, version in pinned.items()
    ]
    requirements += [name for name in unpinned if name not in pinned]
    interpreter = f'# requires-python = "{python}"\n' if requirements else ""
    return f"# /// script\n{interpreter}# dependencies = {literal(requirements)}\n# ///\n"
