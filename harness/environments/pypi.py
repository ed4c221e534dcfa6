"""Installs a release from PyPI with uv, beside the dependencies of its day."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.environments import sharing
from llm_conformance.harness.environments.store import run_installer

# Projects that release together do not upload in order.
GRACE = timedelta(days=2)
# GPU kernels, built for one torch. Nothing that we call needs them.
KERNELS = ("flash-attn", "flash-linear-attention", "torchvision", "triton", "xformers")
# What only old releases need, and do not declare.
UNDECLARED = {"llama-models": ["blobfile"]}


@dataclass(frozen=True)
class Release:
    uploaded: datetime
    yanked: bool


def releases(distribution: str) -> dict[str, Release]:
    """The releases that have a wheel, on the index that uv uses."""
    return _releases(os.environ.get("UV_DEFAULT_INDEX") or "https://pypi.org/simple", distribution)


@cache
def _releases(index: str, distribution: str) -> dict[str, Release]:
    import requests

    address = f"{index.rstrip('/')}/{canonicalize_name(distribution)}/"
    try:
        answer = requests.get(address, headers={"Accept": "application/vnd.pypi.simple.v1+json"}, timeout=60)
        answer.raise_for_status()
        files = sorted(answer.json()["files"], key=lambda file: file["upload-time"])
    except (requests.RequestException, KeyError) as error:
        # Not the error's own text, which can hold the password of a private index.
        raise CannotJudge(
            f"Cannot list the releases of {distribution} ({type(error).__name__}). "
            "The package index must be reachable, and give upload times as PyPI does."
        ) from None
    found: dict[str, Release] = {}
    for file in files:
        try:
            version = str(parse_wheel_filename(file["filename"])[1])
        except InvalidWheelFilename:
            continue
        found.setdefault(
            version, Release(datetime.fromisoformat(file["upload-time"]), bool(file.get("yanked")))
        )
    return found


def install(adapter: Adapter, version: str, folder: Path) -> None:
    """Leaves requirements.txt in the folder: the exact versions that it holds."""
    from uv import find_uv_bin

    own, *others = adapter.requirements
    day = min(releases(own)[version].uploaded + GRACE, datetime.now(UTC))
    python = folder / "bin" / "python"
    uv = [find_uv_bin(), "--no-config", "--quiet", "--color=never"]
    run_installer([*uv, "venv", "--python", sys.executable, folder])

    files = {
        "requirements.in": [
            f"{own}[{','.join(adapter.extras)}]=={version}",
            *others,
            *UNDECLARED.get(own, []),
        ],
        # A requirement that is overridden by one that never applies is dropped, wherever it stands.
        "left-out.txt": [
            f"{name}; sys_platform == 'never'" for name in (*sharing.SHARED, *KERNELS, *adapter.without)
        ],
        # A dependency that is built from source must not fetch torch to do so.
        "build-constraints.txt": ["torch<0"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    run = partial(run_installer, cwd=folder)
    flags = ["--python", str(python), "--only-binary", own, "--build-constraints=build-constraints.txt"]
    flags += [f"--exclude-newer={day.isoformat()}"]
    flags += [f"--exclude-newer-package={own}={datetime.now(UTC).isoformat()}"]  # wheels can come later
    run(
        [
            *uv,
            "pip",
            "compile",
            "requirements.in",
            "--overrides=left-out.txt",
            "-o",
            "requirements.txt",
            *flags,
        ]
    )
    # Where Python may not cache bytecode, every worker would compile the runtime again.
    flags += ["--compile-bytecode"] * sys.dont_write_bytecode
    run([*uv, "pip", "sync", "requirements.txt", *flags])

    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    sharing.share(adapter, folder, Path(site_packages))
