"""`llm-conformance bisect`: the release in which a stored case began or ceased to fail."""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.commands.replay import add_case_arguments, read_case_arguments
from llm_conformance.harness.environments import releases
from llm_conformance.harness.options import check_runtime_name
from llm_conformance.harness.run.replay import Replay, Verdict, replay
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.text import printable

WORDS = {Verdict.FAILING: "fails", Verdict.FIXED: "passes", Verdict.COULD_NOT_RUN: "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument(
        "--good", required=True, metavar="VERSION", help="a release on which the case passes, older or newer"
    )
    parser.add_argument("--bad", metavar="VERSION", help="one on which it fails; default: the case's own")


def run(arguments: argparse.Namespace) -> int:
    case, places = read_case_arguments(arguments)
    check_runtime_name(case.runtime)
    adapter = installed_adapters()[case.runtime].ADAPTER
    if adapter.name in {*places.pythons, *places.programs, *places.urls}:
        raise UsageError(f"bisect installs each release of {adapter.name} itself, so it cannot be given one.")
    bad, good = (releases.find(adapter, v) for v in (arguments.bad or case.runtime_version, arguments.good))
    if bad == good:
        raise UsageError(f"--good and --bad are both {good}.")

    @cache
    def replay_on(version: str) -> Replay:
        done = replay(case, f"{adapter.name}=={version}", places)
        why = f": {done.reason}" if done.reason else ""
        print(printable(f"{adapter.name} {version} {WORDS[done.verdict]}{why}"), flush=True)
        return done

    for flag, version, wanted in [("--bad", bad, Verdict.FAILING), ("--good", good, Verdict.FIXED)]:
        if (verdict := replay_on(version).verdict) is Verdict.COULD_NOT_RUN:
            raise CannotJudge(f"The case cannot be run on {version}: give another {flag}.")
        if verdict is not wanted:
            raise UsageError(f"The case {WORDS[verdict]} on {version}, which was given as {flag}.")

    order = partial(releases.order, adapter)
    old, new = sorted([bad, good], key=order)
    between = [each for each in releases.published(adapter) if order(old) < order(each) < order(new)]
    before, *skipped, after = narrow([old, *between, new], lambda version: replay_on(version).verdict)
    change = "Fixed" if old == bad else "Broken"
    print(f"\n{change} in {adapter.name} {after}.", end=" ")
    print(f"The case {WORDS[replay_on(before).verdict]} on {before}.")
    if skipped:
        print(f"It may have changed earlier, in a release that could not be run: {', '.join(skipped)}.")
    return 0


def narrow(versions: Sequence[str], verdict_on: Callable[[str], Verdict]) -> Sequence[str]:
    """The stretch whose ends differ as the ends of `versions` do, with nothing inside that can be run."""
    first, skipped = verdict_on(versions[0]), set()
    while inside := [version for version in versions[1:-1] if version not in skipped]:
        middle = inside[len(inside) // 2]
        verdict, place = verdict_on(middle), versions.index(middle)
        if verdict is Verdict.COULD_NOT_RUN:
            skipped.add(middle)
        else:
            versions = versions[place:] if verdict is first else versions[: place + 1]
    return versions
