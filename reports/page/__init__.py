"""Renders a run as one self-contained HTML page."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import jinja2
from markupsafe import Markup

from llm_conformance.reports import coverage, legend
from llm_conformance.reports.causes import group_findings_by_fault, url_safe
from llm_conformance.reports.clients import client_verdicts
from llm_conformance.reports.measurements import measurement_lines
from llm_conformance.reports.page.areas import area_of
from llm_conformance.reports.page.cards import Card, FaultCard, NoticeCard, fault_cards, notice_cards
from llm_conformance.reports.page.matrix import UNTESTED, build_sections
from llm_conformance.reports.page.next_steps import Explainer
from llm_conformance.reports.page.overview import build_overview
from llm_conformance.reports.page.tokens import escape_invisible
from llm_conformance.reports.results import FILES, Result, Run, Status, runtime_label
from llm_conformance.reports.text import count_with_plural_noun, escape_unprintable, truncate_with_ellipsis

HERE = Path(__file__).parent
SCRIPTS = ("filters.js", "matrix.js", "page.js")  # joined into one script, in this order
# A status is shown as a symbol and a word, so that nobody has to tell them apart by colour.
STATUS_SYMBOLS = dict(zip(Status, "✕!◆↑△✓?–", strict=True))


def page(run: Run, out: Path) -> str:
    """`out` is the run's output folder, which holds its repro bundles."""
    faults = group_findings_by_fault(run.results)
    cards, notices = fault_cards(faults, run, out), notice_cards(run.results)
    explainer = Explainer(run)
    script = "\n".join((HERE / name).read_text(encoding="utf-8") for name in SCRIPTS)
    environment = _template_environment()
    environment.globals |= {
        "run": run,
        "FILES": FILES,
        "UNTESTED": UNTESTED,
        "STATUS_SYMBOLS": STATUS_SYMBOLS,
        "STATUS_MEANINGS": legend.STATUS_MEANINGS,
        "SEVERITY_MEANINGS": legend.SEVERITY_MEANINGS,
        "explain": explainer.explain,
        "cards_of": _card_lookup(cards, notices),
    }
    return environment.get_template("page.jinja").render(
        alerts=list(coverage.incomplete_run_alerts(run)),
        coverage_line=coverage.judged_counts_by_runtime_line(run.results),
        verdicts=client_verdicts(run.results),
        measurements=measurement_lines(run.results),
        overview=build_overview(run.results, faults, cards),
        cards=cards,
        notices=notices,
        sections=build_sections(run, explainer),
        status_counts=Counter(cell.status for cell in run.results),
        severity_counts=Counter(card.severity for card in cards),
        runtime_choices=_runtime_choices(run.results),
        notes=list(dict.fromkeys(note for cell in run.results for note in cell.notes)),
        style=Markup((HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "area": area_of,
        "escape_invisible": escape_invisible,
        "label": runtime_label,
        "counted": count_with_plural_noun,
        "printable": escape_unprintable,
        "shortened": truncate_with_ellipsis,
        "url_safe": url_safe,
    }
    environment.tests["result"] = lambda value: isinstance(value, Result)
    return environment


def _card_lookup(cards: list[FaultCard], notices: list[NoticeCard]) -> Callable[[Result], list[Card]]:
    """The function returns a cell's cards: its faults, the most severe first, and then its notices."""
    by_cell: dict[int, dict[str, Card]] = defaultdict(dict)
    for card in sorted(cards, key=lambda card: card.severity.rank):
        for occurrence in card.occurrences:
            by_cell[id(occurrence.cell)][card.anchor] = card
    for notice in notices:
        by_cell[id(notice.cell)][notice.anchor] = notice
    return lambda cell: list(by_cell[id(cell)].values())


def _runtime_choices(results: list[Result]) -> list[str]:
    """Names without versions, so that a saved URL survives an upgrade. Several versions are also listed."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in results:
        labels[cell.runtime][runtime_label(cell)] = None
    choices = []
    for runtime, versions in labels.items():
        choices += [runtime, *versions] if len(versions) > 1 else [runtime]
    return choices
