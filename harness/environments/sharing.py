"""Shares this environment's torch and mlx with the environments of other releases, through symlinks.

torch takes gigabytes and is built for one accelerator, and old mlx has no Linux wheel. Only these two and
their dependencies are shared. They come last on sys.path, so they cannot shadow a release's own packages.
"""

import hashlib
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.environments.store import NotInstallable

PACKAGES_SHARED_BETWEEN_ENVIRONMENTS = ("torch", "mlx")


def _shared_requirements(adapter: Adapter) -> list[str]:
    return [name for name in adapter.requirements[1:] if name in PACKAGES_SHARED_BETWEEN_ENVIRONMENTS]


def _find_distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def raise_if_shared_packages_missing(adapter: Adapter) -> None:
    for name in _shared_requirements(adapter):
        if not _find_distribution(name):
            raise Missing(
                f"Every release of {adapter.name} uses this environment's {name}, "
                f"which is not installed: {adapter.install}"
            )


def host_environment_hash(adapter: Adapter) -> str:
    """A hash of the interpreter's path, and of the location and version of each shared package."""
    shared = [
        (str(package.locate_file("")), package.version)
        for package in map(_find_distribution, _shared_requirements(adapter))
        if package
    ]
    return hashlib.sha256(repr([str(Path(sys.executable).resolve()), shared]).encode()).hexdigest()[:8]


def link_shared_packages(adapter: Adapter, folder: Path, site_packages: Path) -> None:
    _raise_if_shared_package_too_old(adapter, site_packages)
    already_installed = {
        canonicalize_name(package.name) for package in metadata.distributions(path=[str(site_packages)])
    }
    links = folder / "shared"
    links.mkdir()
    for name, distribution in _distributions_with_dependencies(_shared_requirements(adapter)).items():
        if name in already_installed:
            continue
        for top_name in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            if not (links / top_name).is_symlink():  # mlx and its backend share a folder
                (links / top_name).symlink_to(str(distribution.locate_file(top_name)))
    (site_packages / "shared.pth").write_text(f"{links}\n")


def _distributions_with_dependencies(names: list[str]) -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in found and (distribution := _find_distribution(name)):
            found[name] = distribution
            for requirement in map(Requirement, distribution.requires or []):
                # mlx's backends are extras, such as mlx-cpu, and so are some of torch's CUDA libraries.
                backend = requirement.name.startswith((f"{name}-", "nvidia-"))
                if backend or not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                    pending.append(requirement.name)
    return found


def _raise_if_shared_package_too_old(adapter: Adapter, site_packages: Path) -> None:
    """Enforces a release's lower bounds on torch and mlx. Its upper bounds are deliberately ignored."""
    [release] = metadata.distributions(name=adapter.requirements[0], path=[str(site_packages)])
    for requirement in map(Requirement, release.requires or []):
        if requirement.name in _shared_requirements(adapter) and "extra" not in str(requirement.marker):
            installed = metadata.version(requirement.name)
            minimum = SpecifierSet(
                ",".join(str(bound) for bound in requirement.specifier if ">" in bound.operator)
            )
            if not minimum.contains(installed, prereleases=True):
                raise NotInstallable(
                    f"This release needs {requirement.name}{minimum}, and this environment has {installed}."
                )
