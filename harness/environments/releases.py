"""Lists, compares and installs the releases of a runtime, from PyPI or conda-forge."""

import bisect
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.harness.environments import conda, pypi, sharing, store

LATEST, TESTED = "latest", "tested"


def has_installable_releases(adapter: Adapter) -> bool:
    return bool(adapter.program or adapter.requirements) and not adapter.url


def tested_version(adapter: Adapter) -> str | None:
    """The release that the adapter and the ledger are tested against."""
    return _tested_versions().get(adapter.requirements[0] if adapter.requirements else adapter.name)


@cache
def _tested_versions() -> dict[str, str]:
    constraints = Path(__file__).with_name("tested.txt").read_text(encoding="utf-8")
    return dict(re.findall(r"^(?:# )?([\w.-]+)==(\S+)$", constraints, re.MULTILINE))


def parse_version(version: str) -> Version | None:
    try:
        return Version(version.removeprefix("b"))  # llama.cpp's tags are b9222 and the like
    except InvalidVersion:
        return None


def is_same_version(requested: str, installed: str) -> bool:
    """Compares as pip's `==` does: 0.17 matches 0.17.0, and 0.3.2 matches 0.3.2+cu128."""
    parsed = parse_version(requested)
    return parsed is not None and parsed in (
        parse_version(installed),
        parse_version(installed.partition("+")[0]),
    )


def _uses_build_numbers(adapter: Adapter) -> bool:
    """True for llama.cpp, whose later releases have a semantic version as well as a build number."""
    return bool(adapter.program) and (tested_version(adapter) or "").isdecimal()


def version_sort_key(adapter: Adapter, version: str) -> Version:
    """The key that sorts releases from old to new. Semantic versions sort after all build numbers."""
    parsed = parse_version(version) or Version("0")
    if not _uses_build_numbers(adapter):
        return parsed
    if len(parsed.release) > 1:
        return Version(f"1!{parsed}")
    return parsed if parsed.major > 1 else Version(tested_version(adapter) or "")  # built without git history


def is_older_than_tested(adapter: Adapter, version: str) -> bool:
    """A development build of the tested release does not count as older."""
    pinned = tested_version(adapter)
    known = pinned is not None and parse_version(version) is not None
    return known and Version(version_sort_key(adapter, version).base_version) < Version(pinned or "")


def version_is_in_range(adapter: Adapter, versions: Sequence[str], bounds: SpecifierSet) -> bool:
    """Whether a release, given by all of its version numbers, is within the bounds.

    If it has both a build number and a semantic version, each bound is compared with the one of its type.
    """
    if not _uses_build_numbers(adapter):
        return not bounds or bounds.contains(versions[0], prereleases=True)
    by_epoch = {key.epoch: key for key in (version_sort_key(adapter, version) for version in versions)}

    def is_satisfied(bound: Specifier) -> bool:
        epoch = 1 if "." in bound.version else 0  # as in `version_sort_key`: 1 for a semantic version
        version = by_epoch.get(epoch) or by_epoch[1 - epoch]
        return Specifier(f"{bound.operator}{epoch}!{bound.version}").contains(version, prereleases=True)

    return all(is_satisfied(Specifier(str(bound))) for bound in bounds)


def published_versions(adapter: Adapter, include_all: bool = False) -> list[str]:
    """From old to new. `include_all` adds pre-releases and yanked releases."""
    if adapter.program:
        versions = conda.available_versions(adapter.name)
    elif adapter.requirements:
        found = pypi.releases(adapter.requirements[0])
        versions = [version for version, release in found.items() if include_all or not release.yanked]
    else:
        raise CannotJudge(f"{adapter.name} has no releases to install: {adapter.install}")
    selected = (version for version in versions if include_all or not Version(version).is_prerelease)
    return sorted(selected, key=partial(version_sort_key, adapter))


def latest_version(adapter: Adapter) -> str:
    if versions := published_versions(adapter):
        return versions[-1]
    raise CannotJudge(f"{adapter.name} has no release for this platform.")


def resolve_version_alias(adapter: Adapter, version: str) -> str:
    """The version that `latest` or `tested` refers to. Any other version is returned unchanged."""
    if version == TESTED:
        return tested_version(adapter) or latest_version(adapter)
    return latest_version(adapter) if version == LATEST else version


def find_published_version(adapter: Adapter, version: str) -> str:
    """The matching version, written as the package index writes it. Raises CannotJudge if there is none."""
    version = resolve_version_alias(adapter, version)
    for candidate in published_versions(adapter, include_all=True):
        if is_same_version(version, candidate):
            return candidate
    versions, key = published_versions(adapter), partial(version_sort_key, adapter)
    index = bisect.bisect(versions, key(version), key=key) if parse_version(version) else len(versions)
    registry = "conda-forge" if adapter.program else "the package index"
    nearest = ", ".join(versions[max(0, index - 3) : index + 3]) or "none"
    raise CannotJudge(f"There is no {adapter.name} {version} on {registry}. The nearest releases: {nearest}.")


def installed_releases(adapter: Adapter) -> list[store.InstalledRelease]:
    """The installed releases that this environment can use, from old to new."""
    of_runtime = [entry for entry in store.list_installed_releases() if entry.runtime == adapter.name]
    usable = [entry for entry in of_runtime if entry.host_environment_hash == _host_environment_hash(adapter)]
    return sorted(usable, key=lambda entry: version_sort_key(adapter, entry.version))


def ensure_installed(adapter: Adapter, version: str) -> store.InstalledRelease:
    """Uses the network only to install a missing release, or to look up `latest`."""
    version = resolve_version_alias(adapter, version)
    for entry in installed_releases(adapter):
        if is_same_version(version, entry.version):
            return entry
    version = find_published_version(adapter, version)
    if adapter.program:
        install = partial(conda.install, adapter.name, version)
    else:
        sharing.raise_if_shared_packages_missing(adapter)
        install = partial(pypi.install, adapter, version)
    return store.install_release_unless_present(
        adapter.name, version, _host_environment_hash(adapter), install
    )


def _host_environment_hash(adapter: Adapter) -> str:
    return "" if adapter.program else sharing.host_environment_hash(adapter)
