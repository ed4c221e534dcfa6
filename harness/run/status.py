"""Derives a cell's status from the outcomes of its cases."""

from collections import Counter

from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.tally import OutcomeCounts
from llm_conformance.reports.results import Outcomes, Result, Status, worst

MAX_SKIP_REASONS_SHOWN = 3


def set_status_and_counts(result: Result, check: CellCheck) -> None:
    """Fills in the counts, the status and the reason for it. `result` must already have its findings."""
    tally = check.tally
    counts_by_reason = Counter[str]()
    for outcome, count in tally.not_judged.items():
        counts_by_reason[outcome.reason] += count
    left_out = list(dict.fromkeys(outcome.reason for outcome in check.left_out))
    result.outcomes = Outcomes(tally.passed, tally.failed, dict(counts_by_reason), left_out)
    result.cases, result.protocols = tally.judged, sorted(check.protocols)
    result.measurements = check.measurements
    result.stale = [entry.id for entry in check.stale]

    errors = list(check.errors)
    if check.trials.unreachable_reason:
        errors.append(check.trials.unreachable_reason)
    elif tally.not_judged.total() > tally.judged:
        errors.append(f"Most inputs could not be checked. {_describe_skipped_inputs(tally)}")

    statuses = [finding.status for finding in result.findings]
    statuses.append(Status.PASS if tally.judged else Status.UNSUPPORTED)
    if errors:
        statuses.append(Status.ERROR)
    if result.stale:
        statuses.append(Status.FIXED)
    result.status = worst(statuses)

    # It is normal for the oracle to have no answer for some cases, so those are only counted. Any other
    # omission is named in the reason, which marks the cell as partly checked.
    omitted = [*check.left_out, *(outcome for outcome in tally.not_judged if outcome.cause != "oracle")]
    reasons = errors or [outcome.text for outcome in omitted]
    if not reasons and not tally.judged:
        reasons = [f"{result.runtime} has nothing that this test can check for this model, so it is skipped"]
    result.reason = "; ".join(dict.fromkeys(reasons))


def _describe_skipped_inputs(tally: OutcomeCounts) -> str:
    count = tally.not_judged.total()
    reasons = "; ".join(
        f"{outcome.text} ({cases:,})"
        for outcome, cases in tally.not_judged.most_common(MAX_SKIP_REASONS_SHOWN)
    )
    return f"{count:,} of {count + tally.judged:,} inputs were skipped: {reasons}."
