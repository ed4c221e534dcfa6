"""The search for the release in which a case's result changed."""

import itertools

import pytest

from llm_conformance.harness.commands.bisect import bisect_versions
from llm_conformance.harness.run.replay import ReplayVerdict

VERSIONS = list("abcdefg")


@pytest.mark.parametrize(
    ("early", "late"),
    [(ReplayVerdict.FAILING, ReplayVerdict.FIXED), (ReplayVerdict.FIXED, ReplayVerdict.FAILING)],
)
def test_every_change_is_found_whichever_releases_cannot_run(early, late):
    for change in range(1, len(VERSIONS)):
        for broken in itertools.product([False, True], repeat=len(VERSIONS) - 2):
            verdicts = {version: late if index >= change else early for index, version in enumerate(VERSIONS)}
            verdicts |= dict.fromkeys(itertools.compress(VERSIONS[1:], broken), ReplayVerdict.COULD_NOT_RUN)
            before, *skipped, after = found = bisect_versions(VERSIONS, verdicts.get)
            assert (verdicts[before], verdicts[after]) == (early, late)
            assert {verdicts[version] for version in skipped} <= {ReplayVerdict.COULD_NOT_RUN}
            assert "".join(found) in "".join(VERSIONS)


def test_a_hundred_releases_take_at_most_eight_runs():
    tried = []

    def verdict_on(version):
        tried.append(version)
        return ReplayVerdict.FAILING if int(version) < 37 else ReplayVerdict.FIXED

    assert bisect_versions([str(number) for number in range(100)], verdict_on) == ["36", "37"]
    assert len(tried) <= 8
