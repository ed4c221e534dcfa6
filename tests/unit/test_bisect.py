"""The search for the release in which a case changed."""

import itertools

import pytest

from llm_conformance.harness.commands.bisect import narrow
from llm_conformance.harness.run.replay import Verdict

VERSIONS = list("abcdefg")


@pytest.mark.parametrize(
    ("early", "late"), [(Verdict.FAILING, Verdict.FIXED), (Verdict.FIXED, Verdict.FAILING)]
)
def test_every_change_is_found_whichever_releases_cannot_run(early, late):
    for change in range(1, len(VERSIONS)):
        for broken in itertools.product([False, True], repeat=len(VERSIONS) - 2):
            verdicts = {version: late if place >= change else early for place, version in enumerate(VERSIONS)}
            verdicts |= dict.fromkeys(itertools.compress(VERSIONS[1:], broken), Verdict.COULD_NOT_RUN)
            before, *skipped, after = found = narrow(VERSIONS, verdicts.get)
            assert (verdicts[before], verdicts[after]) == (early, late)
            assert {verdicts[version] for version in skipped} <= {Verdict.COULD_NOT_RUN}
            assert "".join(found) in "".join(VERSIONS)


def test_a_hundred_releases_take_a_few_runs():
    asked = []

    def verdict_on(version):
        asked.append(version)
        return Verdict.FAILING if int(version) < 37 else Verdict.FIXED

    assert narrow([str(number) for number in range(100)], verdict_on) == ["36", "37"]
    assert len(asked) <= 8
