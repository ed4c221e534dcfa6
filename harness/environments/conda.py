"""Installs a release of an executable, such as llama-server, from conda-forge."""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

from llm_conformance.adapters.errors import CannotJudge, Missing
from llm_conformance.harness.environments.store import NotInstallable, run_installer

CONDA_FORGE_CHANNEL_FLAGS = ["--override-channels", "--channel", "conda-forge"]
# On Linux the solver would otherwise pick a CUDA build of several gigabytes. On a Mac it picks Metal.
CONDA_BUILD_STRING_PREFIX = "cpu" if sys.platform == "linux" else ""


def _find_conda_executable(package: str) -> str:
    for name in ("micromamba", "mamba", "conda"):
        if program := shutil.which(name):
            return program
    raise Missing(f"Releases of {package} come from conda-forge: put micromamba, mamba or conda on PATH.")


@cache
def available_versions(package: str) -> list[str]:
    try:
        listing = json.loads(
            run_installer(
                [_find_conda_executable(package), "search", *CONDA_FORGE_CHANNEL_FLAGS, "--json", package]
            )
        )
    except (NotInstallable, ValueError) as error:
        raise CannotJudge(f"Cannot list the releases of {package} on conda-forge. {error}") from None
    # mamba and conda structure the listing differently.
    builds = listing["result"]["pkgs"] if "result" in listing else listing[package]
    return list(
        {build["version"] for build in builds if build["build"].startswith(CONDA_BUILD_STRING_PREFIX)}
    )


def install(package: str, version: str, folder: Path) -> None:
    spec = f"{package} =={version} {CONDA_BUILD_STRING_PREFIX}*"
    run_installer(
        [
            _find_conda_executable(package),
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            folder,
            *CONDA_FORGE_CHANNEL_FLAGS,
            spec,
        ]
    )
