"""Installs a release of a program from conda-forge."""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

from llm_conformance.adapters.errors import CannotJudge, Missing
from llm_conformance.harness.environments.store import NotInstallable, run_installer

CHANNEL = ["--override-channels", "--channel", "conda-forge"]
# On Linux the solver would prefer a CUDA build of gigabytes. On a Mac its choice has Metal.
BUILD = "cpu" if sys.platform == "linux" else ""


def _installer(package: str) -> str:
    for name in ("micromamba", "mamba", "conda"):
        if program := shutil.which(name):
            return program
    raise Missing(f"Releases of {package} come from conda-forge: put micromamba, mamba or conda on PATH.")


@cache
def versions(package: str) -> list[str]:
    try:
        answer = json.loads(run_installer([_installer(package), "search", *CHANNEL, "--json", package]))
    except (NotInstallable, ValueError) as error:
        raise CannotJudge(f"Cannot list the releases of {package} on conda-forge. {error}") from None
    builds = answer["result"]["pkgs"] if "result" in answer else answer[package]  # mamba's form, or conda's
    return list({build["version"] for build in builds if build["build"].startswith(BUILD)})


def install(package: str, version: str, folder: Path) -> None:
    wanted = f"{package} =={version} {BUILD}*"
    run_installer([_installer(package), "create", "--yes", "--quiet", "--prefix", folder, *CHANNEL, wanted])
