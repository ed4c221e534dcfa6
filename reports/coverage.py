"""What a run judged, what it could not judge, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llm_conformance.reports.results import Result, Run, Status, runtime_label
from llm_conformance.reports.text import count_with_plural_noun

MAX_NAMES_LISTED = 12
CONFIG_PROPERTY_ID = "agreement.config"  # any config.json can pass it, so it cannot make a run pass alone


@dataclass(frozen=True)
class UnjudgedCellGroup:
    """Cells that were not judged, or only partly judged, for the same reason."""

    label: str  # their status, or "in part"
    reason: str
    cells: list[Result]

    @property
    def where(self) -> str:
        properties, runtimes = (
            _list_distinct_names(c.property for c in self.cells),
            _list_distinct_names(c.runtime for c in self.cells),
        )
        return f"{properties} on {runtimes}"

    @property
    def models(self) -> str:
        return _list_distinct_names(cell.model for cell in self.cells)


def message_if_nothing_judged(results: list[Result]) -> str | None:
    """A message if the run judged nothing of substance, and otherwise None."""
    properties = {result.property for result in results if result.status.judged}
    if properties == {CONFIG_PROPERTY_ID} and any(
        result.property != CONFIG_PROPERTY_ID for result in results
    ):
        return f"Nothing was judged but {CONFIG_PROPERTY_ID}."
    return None if properties else "Nothing was judged."


def incomplete_run_alerts(run: Run) -> Iterator[str]:
    """Reasons why a run does not pass even if it has no failure."""
    if run.partial:
        yield "The run was cut short: these results are partial."
    if nothing := message_if_nothing_judged(run.results):
        yield nothing
    elif run.unread:
        yield f"No tokenizer property was judged for {', '.join(run.unread)}."


def judged_counts_by_runtime_line(results: list[Result]) -> str:
    by_runtime = defaultdict(list)
    for result in results:
        by_runtime[runtime_label(result)].append(result.status.judged)
    each = ", ".join(f"{name} {sum(cells)}/{len(cells)}" for name, cells in by_runtime.items())
    return f"Judged {sum(result.status.judged for result in results)} of {len(results)} cells: {each}."


def coverage_summary_line(results: list[Result]) -> str:
    cells = [result for result in results if result.status.judged]
    line = f"Judged {len(cells):,} of {count_with_plural_noun(len(results), 'cell')}"
    if partly := sum(bool(result.reason) for result in cells):
        line += f" ({partly:,} only in part)"
    line += f" on {count_with_plural_noun(sum(result.cases for result in results), 'case')}"
    if skipped := sum(sum(result.outcomes.not_judged.values()) for result in results if result.outcomes):
        line += f"; {skipped:,} more had no verdict"
    return f"{line}."


def group_unjudged_cells_by_reason(results: list[Result]) -> list[UnjudgedCellGroup]:
    """Sorted from harmless to serious, and then by the number of cells."""
    groups = defaultdict(list)
    for result in results:
        if result.reason or not result.status.judged:
            label = "in part" if result.status.judged else result.status.value
            reason = result.reason
            if result.status is Status.UNSUPPORTED:  # runtimes that lack the same thing share one line
                name = re.escape(result.runtime)
                reason = re.sub(rf"(^|; |applies? to ){name}(?= )", r"\1the runtime", reason)
            groups[label, reason].append(result)
    order = ["unsupported", "in part", "missing", "error"]
    found = [UnjudgedCellGroup(label, reason, cells) for (label, reason), cells in groups.items()]
    return sorted(found, key=lambda omission: (order.index(omission.label), len(omission.cells)))


def _list_distinct_names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(distinct[:MAX_NAMES_LISTED])
    more = len(distinct) - MAX_NAMES_LISTED
    return f"{listed} and {more} more" if more > 0 else listed
