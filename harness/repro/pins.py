"""The versions that a script's PEP 723 header asks for."""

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

DISTRIBUTIONS = {"google": "protobuf"}  # where the import name is no guide
EXTRAS = {"mlx": "[cpu]"}  # on Linux, mlx alone has no backend


@cache
def _ask(runtime: Runtime | None, function: Function, **arguments: Any) -> str | None:
    """Call a function of the standard library under the runtime's interpreter, or with None under ours."""
    with contextlib.suppress(metadata.PackageNotFoundError, CannotJudge, Unsupported):
        if runtime is None or runtime.environment.python == Path(sys.executable):
            return function(**arguments)
        return runtime.call(function, **arguments)
    return None


def python_version(runtime: Runtime | None) -> str:
    return _ask(runtime, platform.python_version) or platform.python_version()


def versions(runtime: Runtime | None, names: Iterable[str]) -> dict[str, str]:
    """The installed version of each of these distributions or packages, if there is one."""
    distributions = [canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in names]
    found = {name: _ask(runtime, metadata.version, distribution_name=name) for name in distributions}
    return {name: version for name, version in found.items() if version}


def header(runtime: Runtime | None, pinned: dict[str, str], unpinned: Iterable[str] = ()) -> str:
    minor = python_version(runtime).rpartition(".")[0]
    # An old release has no wheels for later interpreters.
    python = f"=={minor}.*" if runtime and runtime.environment.old else f">={minor}"
    # A local version, such as torch's "+cpu", is on no index that the reader is sure to have.
    needs = [f"{name}{EXTRAS.get(name, '')}=={version.partition('+')[0]}" for name, version in pinned.items()]
    needs += [name for name in unpinned if name not in pinned]
    return f'# /// script\n# requires-python = "{python}"\n# dependencies = {literal(needs)}\n# ///\n'
