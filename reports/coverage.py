"""What a run judged, what it could not, and why. Every view shows this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llm_conformance.reports.results import Result, Run, Status, runtime_label

MOST_NAMES = 12
CONFIGS = "agreement.config"  # any config.json can pass it, so alone it makes no run green


@dataclass(frozen=True)
class Omission:
    """Cells that were not judged, or not wholly, for one reason."""

    label: str  # their status, or "in part"
    reason: str
    cells: list[Result]

    @property
    def where(self) -> str:
        properties, runtimes = _names(c.property for c in self.cells), _names(c.runtime for c in self.cells)
        return f"{properties} on {runtimes}"

    @property
    def models(self) -> str:
        return _names(cell.model for cell in self.cells)


def judged_nothing(results: list[Result]) -> str | None:
    """Says so, if that is how it is."""
    judged = {result.property for result in results if result.status.judged}
    if judged == {CONFIGS} and any(result.property != CONFIGS for result in results):
        return f"Nothing was judged but {CONFIGS}."
    return None if judged else "Nothing was judged."


def alerts(run: Run) -> Iterator[str]:
    """Why a run with no failure is no green one."""
    if run.partial:
        yield "The run was cut short: these results are partial."
    if nothing := judged_nothing(run.results):
        yield nothing
    elif run.unread:
        yield f"No tokenizer property was judged for {', '.join(run.unread)}."


def judged(results: list[Result]) -> str:
    by_runtime = defaultdict(list)
    for result in results:
        by_runtime[runtime_label(result)].append(result.status.judged)
    each = ", ".join(f"{name} {sum(cells)}/{len(cells)}" for name, cells in by_runtime.items())
    return f"Judged {sum(result.status.judged for result in results)} of {len(results)} cells: {each}."


def omissions(results: list[Result]) -> list[Omission]:
    """From the harmless to the worst, and within each kind from the fewest cells to the most."""
    groups = defaultdict(list)
    for result in results:
        if result.reason or not result.status.judged:
            # Runtimes that lack the same thing share a line.
            reason = result.reason if result.status is not Status.UNSUPPORTED else _of_any_runtime(result)
            groups["in part" if result.status.judged else result.status.value, reason].append(result)
    order = ["unsupported", "in part", "missing", "error"]
    found = [Omission(label, reason, cells) for (label, reason), cells in groups.items()]
    return sorted(found, key=lambda each: (order.index(each.label), len(each.cells)))


def _of_any_runtime(result: Result) -> str:
    reason = result.reason.replace(f"applies to {result.runtime} ", "applies to the runtime ")
    return reason.replace(f"{result.runtime} has no ", "the runtime has no ").replace(
        f"{result.runtime} runs no ", "the runtime runs no "
    )


def _names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MOST_NAMES
    return ", ".join(distinct[:MOST_NAMES]) + f" and {more} more" * (more > 0)
