"""Lends this environment's torch and mlx to the environments of other releases.

torch is gigabytes, built for one accelerator, and old mlx has no Linux wheel. Nothing is lent but
these two and what they need, and it all comes last on the path, so it cannot shadow a release.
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

SHARED = ("torch", "mlx")


def _names(adapter: Adapter) -> list[str]:
    return [name for name in adapter.requirements[1:] if name in SHARED]


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def require(adapter: Adapter) -> None:
    for name in _names(adapter):
        if not _installed(name):
            raise Missing(
                f"Every release of {adapter.name} runs on this environment's {name}, "
                f"which is not installed: {adapter.install}"
            )


def fingerprint(adapter: Adapter) -> str:
    """Changes with the interpreter, and with the place or version of what is lent."""
    lent = [(str(each.locate_file("")), each.version) for each in map(_installed, _names(adapter)) if each]
    return hashlib.sha256(repr([str(Path(sys.executable).resolve()), lent]).encode()).hexdigest()[:8]


def share(adapter: Adapter, folder: Path, site_packages: Path) -> None:
    _check_new_enough(adapter, site_packages)
    own = {canonicalize_name(each.name) for each in metadata.distributions(path=[str(site_packages)])}
    links = folder / "shared"
    links.mkdir()
    for name, distribution in _with_dependencies(_names(adapter)).items():
        tops = {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}
        for top in tops if name not in own else ():
            if not (links / top).is_symlink():  # mlx and its backend share a folder
                (links / top).symlink_to(str(distribution.locate_file(top)))
    (site_packages / "shared.pth").write_text(f"{links}\n")


def _with_dependencies(names: list[str]) -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and (distribution := _installed(name)):
            found[name] = distribution
            for needed in map(Requirement, distribution.requires or []):
                # mlx's backends are extras, such as mlx-cpu, and so are some of torch's CUDA libraries.
                backend = needed.name.startswith((f"{name}-", "nvidia-"))
                if backend or not needed.marker or needed.marker.evaluate({"extra": ""}):
                    waiting.append(needed.name)
    return found


def _check_new_enough(adapter: Adapter, site_packages: Path) -> None:
    """An old release is tried on a newer torch or mlx whatever it declares, but not the other way round."""
    [release] = metadata.distributions(name=adapter.requirements[0], path=[str(site_packages)])
    for needed in map(Requirement, release.requires or []):
        if needed.name in _names(adapter) and "extra" not in str(needed.marker):
            have = metadata.version(needed.name)
            floor = SpecifierSet(",".join(str(each) for each in needed.specifier if ">" in each.operator))
            if not floor.contains(have, prereleases=True):
                raise NotInstallable(f"It needs {needed.name}{floor}, and this environment has {have}.")
