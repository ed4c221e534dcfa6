"""Gives a cell its status, from the outcomes of its cases."""

from collections import Counter

from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.tally import Tally
from llm_conformance.reports.results import Outcomes, Result, Status, worst

MOST_REASONS = 3


def conclude(result: Result, check: CellCheck) -> None:
    """Fills in the counts, the status and its reason. `result` already has its findings."""
    tally = check.tally
    by_id = Counter[str]()
    for outcome, count in tally.not_judged.items():
        by_id[outcome.reason] += count
    left_out = list(dict.fromkeys(each.reason for each in check.left_out))
    result.outcomes = Outcomes(tally.held, tally.failed, dict(by_id), left_out)
    result.cases = tally.judged
    result.stale = [entry.id for entry in check.stale]

    errors = list(check.errors)
    if check.trials.unreachable:
        errors.append(check.trials.unreachable)
    elif tally.not_judged.total() > tally.judged:
        errors.append(f"Most cases were not judged. {_not_judged(tally)}")

    statuses = [finding.status for finding in result.findings]
    statuses.append(Status.PASS if tally.judged else Status.UNSUPPORTED)
    if errors:
        statuses.append(Status.ERROR)
    if result.stale:
        statuses.append(Status.FIXED)
    result.status = worst(statuses)

    # Cases that the oracle has no answer for are normal, and only counted. The rest make a cell partial.
    omitted = [*check.left_out, *(each for each in tally.not_judged if each.cause != "oracle")]
    reasons = errors or [each.text for each in omitted]
    if not reasons and not tally.judged:
        reasons = [f"nothing of this property applies to {result.runtime} with this model"]
    result.reason = "; ".join(dict.fromkeys(reasons))


def _not_judged(tally: Tally) -> str:
    count = tally.not_judged.total()
    reasons = "; ".join(f"{each.text} ({n:,})" for each, n in tally.not_judged.most_common(MOST_REASONS))
    return f"{count:,} of {count + tally.judged:,} cases have no verdict: {reasons}."
