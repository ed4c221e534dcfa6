"""The table at the top of the page, which compares the runtimes.

filters.js recounts it when a filter is set. The numbers here are for the page without its script.
"""

from collections import Counter
from dataclasses import dataclass

from llm_conformance.reports.causes import FindingGroup
from llm_conformance.reports.comparison import summarize_faults_by_runtime
from llm_conformance.reports.page.areas import Area, area_of
from llm_conformance.reports.page.cards import FaultCard
from llm_conformance.reports.results import FILES, Result, Severity, Status

SERVERS, LIBRARIES, MODEL_FILES, UNTESTED = "Servers", "Libraries", "The model's own files", "Not tested"


@dataclass(frozen=True)
class Score:
    """The faults and the coverage of one runtime, overall or in one area."""

    faults: Counter[Severity]
    tested: int
    testable: int  # the pairs of model and property that at least one runtime of the run was tested for


@dataclass(frozen=True)
class RuntimeRow:
    cell: Result  # any cell of the runtime, for its name and version
    total: Score
    by_area: dict[Area, Score]
    cards: list[FaultCard]  # the most severe first


@dataclass(frozen=True)
class Overview:
    areas: list[Area]
    groups: dict[str, list[RuntimeRow]]


def build_overview(results: list[Result], faults: list[FindingGroup], cards: list[FaultCard]) -> Overview:
    """`cards` has one card for each of `faults`, in the same order."""
    card_of = {id(fault): card for fault, card in zip(faults, cards, strict=True)}
    attempted = [cell for cell in results if cell.status.judged or cell.status is Status.ERROR]
    areas = [area for area in Area if any(area_of(cell.property) is area for cell in attempted)]
    # The files runtime alone has this area, and its totals already show it.
    areas = [area for area in areas if area is not Area.FILES]
    groups: dict[str, list[RuntimeRow]] = {SERVERS: [], LIBRARIES: [], MODEL_FILES: [], UNTESTED: []}
    for summary in summarize_faults_by_runtime(results, faults):
        cells = summary.cells
        own_cards = sorted((card_of[id(fault)] for fault in summary.faults), key=_worst_first)
        # The model's files are no alternative to a runtime, so neither is measured against the other.
        peers = [cell for cell in attempted if (cell.runtime == FILES) == (cells[0].runtime == FILES)]
        by_area = {area: _score(cells, own_cards, peers, {area}) for area in areas}
        row = RuntimeRow(cells[0], _score(cells, own_cards, peers, set(Area)), by_area, own_cards)
        groups[_group_of(cells)].append(row)
    return Overview(areas, {title: rows for title, rows in groups.items() if rows})


def _score(cells: list[Result], cards: list[FaultCard], peers: list[Result], areas: set[Area]) -> Score:
    def is_included(cell: Result) -> bool:
        return area_of(cell.property) in areas

    faults = [card for card in cards if any(is_included(place.cell) for place in card.occurrences)]
    return Score(
        faults=Counter(card.severity for card in faults),
        tested=sum(1 for cell in cells if cell.status.judged and is_included(cell)),
        testable=len({(cell.model, cell.property) for cell in peers if is_included(cell)}),
    )


def _worst_first(card: FaultCard) -> tuple[int, bool, bool]:
    """Within one severity, warnings come last, and faults that a server's clients meet come first."""
    shows_in_server = any(area_of(place.cell.property) is Area.SERVER for place in card.occurrences)
    return card.severity.rank, card.status is Status.WARN, not shows_in_server


def _group_of(cells: list[Result]) -> str:
    tested = [cell.property for cell in cells if cell.status.judged]
    if not tested:
        return UNTESTED
    if cells[0].runtime == FILES:
        return MODEL_FILES
    # tools.prompt is no sign of a server, since it also tests a library's chat templating.
    is_server = any(id.startswith("serve.") or id == "tools.parse" for id in tested)
    return SERVERS if is_server else LIBRARIES
