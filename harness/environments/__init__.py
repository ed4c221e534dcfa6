"""Where a runtime is: the interpreter that its worker runs under, and its program if it has one."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.errors import Missing
from llm_conformance.harness.options import Options


@dataclass(frozen=True)
class Environment:
    python: Path
    program: Path | None = None
    version: str | None = None  # what the worker must report, if a version was asked for
    old: bool = False  # older than the tested release, so an API that it lacks is `unsupported`


def locate(adapter: Adapter, version: str | None, options: Options) -> Environment:
    """Raises Missing or CannotJudge, with a message for the user."""
    python = options.pythons.get(adapter.name, Path(sys.executable))
    if not adapter.program:
        return Environment(python, version=version)
    beside = Path(sys.prefix, adapter.name, "bin")  # where scripts/setup puts it
    program = (
        options.llama_server or shutil.which(adapter.program, path=beside) or shutil.which(adapter.program)
    )
    if not program:
        raise Missing(f"{adapter.name} is not installed: {adapter.install}")
    return Environment(python, Path(program), version)
