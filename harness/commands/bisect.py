"""`llm-conformance bisect`: find the release that introduced or fixed the failure of a stored case."""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.commands.replay import add_saved_case_arguments, read_saved_case_arguments
from llm_conformance.harness.environments import releases
from llm_conformance.harness.options import check_runtime_name
from llm_conformance.harness.run.replay import ReplayOutcome, ReplayVerdict, replay
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.text import escape_unprintable

WORD_BY_REPLAY_VERDICT = {
    ReplayVerdict.FAILING: "fails",
    ReplayVerdict.FIXED: "passes",
    ReplayVerdict.COULD_NOT_RUN: "skipped",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_case_arguments(parser)
    parser.add_argument(
        "--good",
        required=True,
        metavar="VERSION",
        help="a runtime release on which the saved test case passes; it may be older or newer than --bad",
    )
    parser.add_argument(
        "--bad",
        metavar="VERSION",
        help="a runtime release on which the saved test case fails; default: the one that it was found on",
    )


def run(arguments: argparse.Namespace) -> int:
    case, places = read_saved_case_arguments(arguments)
    check_runtime_name(case.runtime)
    adapter = installed_adapters()[case.runtime].ADAPTER
    if adapter.name in {*places.pythons, *places.programs, *places.urls}:
        raise UsageError(
            f"bisect installs each release of {adapter.name} itself. "
            "Remove the option that gives its interpreter, program or URL."
        )
    bad, good = (
        releases.find_published_version(adapter, version)
        for version in (arguments.bad or case.runtime_version, arguments.good)
    )
    if bad == good:
        raise UsageError(f"--good and --bad are both {good}. Pass two different releases.")

    @cache
    def replay_on(version: str) -> ReplayOutcome:
        outcome = replay(case, f"{adapter.name}=={version}", places)
        reason = f": {outcome.reason}" if outcome.reason else ""
        print(
            escape_unprintable(f"{adapter.name} {version} {WORD_BY_REPLAY_VERDICT[outcome.verdict]}{reason}"),
            flush=True,
        )
        return outcome

    for flag, version, expected in [
        ("--bad", bad, ReplayVerdict.FAILING),
        ("--good", good, ReplayVerdict.FIXED),
    ]:
        if (verdict := replay_on(version).verdict) is ReplayVerdict.COULD_NOT_RUN:
            raise CannotJudge(f"The case cannot be run on {version}. Pass a different release as {flag}.")
        if verdict is not expected:
            raise UsageError(
                f"The case {WORD_BY_REPLAY_VERDICT[verdict]} on {version}, so that release cannot be used as "
                f"{flag}."
            )

    order = partial(releases.version_sort_key, adapter)
    old, new = sorted([bad, good], key=order)
    between = [
        version
        for version in releases.published_versions(adapter)
        if order(old) < order(version) < order(new)
    ]
    before, *skipped, after = bisect_versions(
        [old, *between, new], lambda version: replay_on(version).verdict
    )
    change = "Fixed" if old == bad else "Broken"
    print(f"\n{change} in {adapter.name} {after}.", end=" ")
    print(f"The case {WORD_BY_REPLAY_VERDICT[replay_on(before).verdict]} on {before}.")
    if skipped:
        print(
            "The behaviour may have changed in one of these earlier releases, which could not be run: "
            f"{', '.join(skipped)}."
        )
    return 0


def bisect_versions(versions: Sequence[str], verdict_on: Callable[[str], ReplayVerdict]) -> Sequence[str]:
    """Narrows `versions` to the two between which the verdict changes.

    Any versions that remain between those two could not be run.
    """
    first, skipped = verdict_on(versions[0]), set()
    while untried := [version for version in versions[1:-1] if version not in skipped]:
        middle = untried[len(untried) // 2]
        verdict, index = verdict_on(middle), versions.index(middle)
        if verdict is ReplayVerdict.COULD_NOT_RUN:
            skipped.add(middle)
        else:
            versions = versions[index:] if verdict is first else versions[: index + 1]
    return versions
