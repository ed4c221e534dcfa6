"""Which releases a runtime has, and getting one: from PyPI, or a program from conda-forge."""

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


def has_releases(adapter: Adapter) -> bool:
    return bool(adapter.program or adapter.requirements) and not adapter.url


def tested(adapter: Adapter) -> str | None:
    """The release that the adapter and the ledger are tested against."""
    return _pins().get(adapter.requirements[0] if adapter.requirements else adapter.name)


@cache
def _pins() -> dict[str, str]:
    constraints = Path(__file__).with_name("tested.txt").read_text(encoding="utf-8")
    return dict(re.findall(r"^(?:# )?([\w.-]+)==(\S+)$", constraints, re.MULTILINE))


def parse(version: str) -> Version | None:
    try:
        return Version(version.removeprefix("b"))  # llama.cpp's tags are b9222 and the like
    except InvalidVersion:
        return None


def same(asked: str, present: str) -> bool:
    """As pip reads `==`: 0.17 is 0.17.0, and 0.3.2+cu128 is a build of 0.3.2."""
    wanted = parse(asked)
    return wanted is not None and wanted in (parse(present), parse(present.partition("+")[0]))


def _counts_builds(adapter: Adapter) -> bool:
    """As llama.cpp does, which later took up semantic versions beside its build numbers."""
    return bool(adapter.program) and (tested(adapter) or "").isdecimal()


def order(adapter: Adapter, version: str) -> Version:
    """The key that sorts releases. Where builds are counted, a semantic version comes after them."""
    parsed = parse(version) or Version("0")
    if not _counts_builds(adapter):
        return parsed
    if len(parsed.release) > 1:
        return Version(f"1!{parsed}")
    return parsed if parsed.major > 1 else Version(tested(adapter) or "")  # built with no git history


def is_old(adapter: Adapter, version: str) -> bool:
    """Whether it comes before the tested release. A development build of that release does not."""
    pinned = tested(adapter)
    known = pinned is not None and parse(version) is not None
    return known and Version(order(adapter, version).base_version) < Version(pinned or "")


def within(adapter: Adapter, versions: Sequence[str], bounds: SpecifierSet) -> bool:
    """Whether a release is in a range. Each bound is held against the release's number of its own kind."""
    if not _counts_builds(adapter):
        return not bounds or bounds.contains(versions[0], prereleases=True)
    numbers = {number.epoch: number for number in (order(adapter, each) for each in versions)}

    def holds(bound: Specifier) -> bool:
        semantic = "." in bound.version
        number = numbers.get(semantic) or numbers[not semantic]
        return Specifier(f"{bound.operator}{'1!' * semantic}{bound.version}").contains(
            number, prereleases=True
        )

    return all(holds(Specifier(str(bound))) for bound in bounds)


def published(adapter: Adapter, every: bool = False) -> list[str]:
    """From old to new. With `every`, also pre-releases and those that were withdrawn."""
    if adapter.program:
        versions = conda.versions(adapter.name)
    elif adapter.requirements:
        found = pypi.releases(adapter.requirements[0])
        versions = [version for version, release in found.items() if every or not release.yanked]
    else:
        raise CannotJudge(f"{adapter.name} has no releases to install: {adapter.install}")
    wanted = (each for each in versions if every or not Version(each).is_prerelease)
    return sorted(wanted, key=partial(order, adapter))


def latest(adapter: Adapter) -> str:
    if versions := published(adapter):
        return versions[-1]
    raise CannotJudge(f"{adapter.name} has no release for this machine.")


def meant_by(adapter: Adapter, version: str) -> str:
    """The version that `latest` or `tested` stands for. Any other stands for itself."""
    if version == TESTED:
        return tested(adapter) or latest(adapter)
    return latest(adapter) if version == LATEST else version


def find(adapter: Adapter, version: str) -> str:
    """The version as its index spells it."""
    version = meant_by(adapter, version)
    for each in published(adapter, every=True):
        if same(version, each):
            return each
    versions, key = published(adapter), partial(order, adapter)
    place = bisect.bisect(versions, key(version), key=key) if parse(version) else len(versions)
    where = "conda-forge" if adapter.program else "the package index"
    nearest = ", ".join(versions[max(0, place - 3) : place + 3]) or "none"
    raise CannotJudge(f"There is no {adapter.name} {version} on {where}. The nearest releases: {nearest}.")


def provisioned(adapter: Adapter) -> list[store.Entry]:
    """The installed releases that this environment can use, from old to new."""
    own = [entry for entry in store.entries() if entry.runtime == adapter.name]
    usable = [entry for entry in own if entry.host == _host(adapter)]
    return sorted(usable, key=lambda entry: order(adapter, entry.version))


def provision(adapter: Adapter, version: str) -> store.Entry:
    """Needs the network only for a release that is not there yet, and for `latest`."""
    version = meant_by(adapter, version)
    for entry in provisioned(adapter):
        if same(version, entry.version):
            return entry
    version = find(adapter, version)
    if adapter.program:
        install = partial(conda.install, adapter.name, version)
    else:
        sharing.require(adapter)
        install = partial(pypi.install, adapter, version)
    return store.ensure(adapter.name, version, _host(adapter), install)


def _host(adapter: Adapter) -> str:
    return "" if adapter.program else sharing.fingerprint(adapter)
