"""Installs a release from PyPI with uv, along with the dependency versions that were current then."""

import os
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.environments import sharing
from llm_conformance.harness.environments.store import NotInstallable, run_installer

# Projects that release together may upload a dependency shortly after the package that needs it.
DEPENDENCY_UPLOAD_GRACE_PERIOD = timedelta(days=2)
# These are built for one particular torch version, and nothing that we call needs them.
GPU_KERNEL_PACKAGES = ("flash-attn", "flash-linear-attention", "torchvision", "triton", "xformers")
# Dependencies that old releases need but do not declare.
UNDECLARED_DEPENDENCIES = {"llama-models": ["blobfile"]}


@dataclass(frozen=True)
class PypiRelease:
    upload_time: datetime
    yanked: bool


def releases(distribution: str) -> dict[str, PypiRelease]:
    """The releases that have a wheel, on the index that uv uses."""
    return _fetch_releases(os.environ.get("UV_DEFAULT_INDEX") or "https://pypi.org/simple", distribution)


@cache
def _fetch_releases(index: str, distribution: str) -> dict[str, PypiRelease]:
    import requests

    address = f"{index.rstrip('/')}/{canonicalize_name(distribution)}/"
    try:
        response = requests.get(
            address, headers={"Accept": "application/vnd.pypi.simple.v1+json"}, timeout=60
        )
        response.raise_for_status()
        files = sorted(response.json()["files"], key=lambda file: file["upload-time"])
    except (requests.RequestException, KeyError) as error:
        # The error's message is left out, because it can contain the password of a private index.
        raise CannotJudge(
            f"Cannot list the releases of {distribution} ({type(error).__name__}). "
            "The package index must be reachable, and must report upload times as PyPI does."
        ) from None
    by_version: dict[str, PypiRelease] = {}
    for file in files:
        try:
            version = str(parse_wheel_filename(file["filename"])[1])
        except InvalidWheelFilename:
            continue
        by_version.setdefault(
            version, PypiRelease(datetime.fromisoformat(file["upload-time"]), bool(file.get("yanked")))
        )
    return by_version


def has_solution(adapter: Adapter, version: str) -> bool:
    """False if no versions on the index satisfy the release's requirements. It may still fail to install."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            _resolve(adapter, version, Path(folder))
        except NotInstallable as error:
            return "requirements are unsatisfiable" not in str(error)
    return True


def install(adapter: Adapter, version: str, folder: Path) -> None:
    """Also writes requirements.txt into the folder, with the exact versions that were installed."""
    _run_uv(folder.parent, "venv", "--python", sys.executable, folder)
    _resolve(adapter, version, folder)
    flags = ["--python", str(folder / "bin" / "python"), *_index_flags(adapter, version)]
    if sys.dont_write_bytecode:  # otherwise every worker would compile the runtime again
        flags.append("--compile-bytecode")
    _run_uv(folder, "pip", "sync", "requirements.txt", *flags)

    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    sharing.link_shared_packages(adapter, folder, Path(site_packages))


def _resolve(adapter: Adapter, version: str, folder: Path) -> None:
    """Writes requirements.txt."""
    package, *others = adapter.requirements
    files = {
        "requirements.in": [
            f"{package}[{','.join(adapter.extras)}]=={version}",
            *others,
            *UNDECLARED_DEPENDENCIES.get(package, []),
        ],
        # Overriding a requirement with a marker that is never true removes it from the whole tree.
        "left-out.txt": [
            f"{name}; sys_platform == 'never'"
            for name in (
                *sharing.PACKAGES_SHARED_BETWEEN_ENVIRONMENTS,
                *GPU_KERNEL_PACKAGES,
                *adapter.without,
            )
        ],
        # A dependency that is built from source must not fetch torch to do so.
        "build-constraints.txt": ["torch<0"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    flags = ["--python", sys.executable, "--overrides=left-out.txt", *_index_flags(adapter, version)]
    _run_uv(folder, "pip", "compile", "requirements.in", "-o", "requirements.txt", *flags)


def _index_flags(adapter: Adapter, version: str) -> list[str]:
    package, now = adapter.requirements[0], datetime.now(UTC)
    cutoff = min(releases(package)[version].upload_time + DEPENDENCY_UPLOAD_GRACE_PERIOD, now)
    return [
        f"--only-binary={package}",
        "--build-constraints=build-constraints.txt",
        f"--exclude-newer={cutoff.isoformat()}",
        f"--exclude-newer-package={package}={now.isoformat()}",  # for late wheels
    ]


def _run_uv(folder: Path, *arguments: str | Path) -> None:
    from uv import find_uv_bin

    run_installer([find_uv_bin(), "--no-config", "--quiet", "--color=never", *arguments], cwd=folder)
