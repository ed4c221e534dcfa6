"""A run as one self-contained HTML page."""

import base64
import hashlib
import json
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from llm_conformance.reports import coverage, legend
from llm_conformance.reports.causes import causes, cell_anchor
from llm_conformance.reports.merge import MADE, bundle_folder
from llm_conformance.reports.page import plot, tokens
from llm_conformance.reports.results import Finding, Result, Run, Status, runtime_label, stance_of
from llm_conformance.reports.text import printable, shortened, web_link

HERE = Path(__file__).parent
# Each status has a sign and its word, so that none is told by colour alone.
SIGNS = dict(zip(Status, "✕!◆↑△✓?–", strict=True))
MOST_MATRICES = 6  # with more models than this, the tiny ones become the rows of one table
LONGEST_FILE = 100_000
NOT_NEEDED = ("repro.py", "evidence.txt", "case.json", "request.sh", "serve.sh", "__pycache__", MADE)


@dataclass
class Matrix:
    title: str
    # Each column is a runtime, or in a table of many models a property of a runtime.
    groups: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    rows: dict[str, dict[tuple[str, str], Result]] = field(default_factory=lambda: defaultdict(dict))
    of_models: bool = False

    def add(self, result: Result) -> None:
        runtime, column = runtime_label(result), result.property if self.of_models else ""
        if column not in self.groups[runtime]:
            self.groups[runtime].append(column)
        self.rows[result.model if self.of_models else result.property][runtime, column] = result


def page(run: Run, out: Path) -> str:
    """`out` is where the run's bundles are."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "visible": tokens.visible,
        "shortened": shortened,
        "web_link": web_link,
        "label": runtime_label,
    }
    found = causes(run.results)
    # A cell leads to the first of its findings, which is one of the worst.
    anchors = {id(each.result): each.anchor for cause in reversed(found) for each in cause.sightings}
    style, script = ((HERE / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return environment.get_template("page.jinja").render(
        run=run,
        signs=SIGNS,
        counts=Counter(result.status for result in run.results),
        nothing=coverage.judged_nothing(run.results),
        matrices=_matrices(run.results),
        causes=found,
        link_of=lambda result: anchors.get(id(result)),
        remarks=[result for result in run.results if result.stale or result.status is Status.ERROR],
        legend=legend,
        cell_anchor=cell_anchor,
        facts_of=lambda cause: _facts(cause.result, cause.finding, run),
        notes=list(dict.fromkeys(note for result in run.results for note in result.notes)),
        coverage=coverage.judged(run.results),
        omissions=coverage.omissions(run.results)[::-1],
        stance_of=stance_of,
        rows_of=tokens.rows_of,
        plot_of=plot.plot_of,
        bundle_of=lambda finding: _bundle(finding, out),
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _matrices(results: list[Result]) -> list[Matrix]:
    many = len({result.model for result in results}) > MOST_MATRICES
    by_model: dict[str, Matrix] = {}
    twins = Matrix("Architectures", of_models=True)
    for result in results:
        if many and result.model.startswith("tiny:"):
            twins.add(result)
        else:
            by_model.setdefault(result.model, Matrix(result.model)).add(result)
    return [matrix for matrix in [*by_model.values(), twins] if matrix.rows]


def _facts(result: Result, finding: Finding, run: Run) -> str:
    """To paste into a report that a person writes."""
    rows = {
        "runtime": runtime_label(result),
        "model": " at ".join(filter(None, [result.model, result.model_revision])),
        **{name: run.settings.get(name) for name in ("platform", "python", "device", "dtype")},
        "call": finding.call,
        **{name: json.dumps(getattr(finding, name)) for name in ("input", "expected", "actual")},
        "found by": f"llm-conformance {run.settings.get('llm_conformance', '')}, {result.property}",
    }
    return "".join(f"{name}: {shortened(str(value), 5000)}\n" for name, value in rows.items() if value)


def _bundle(finding: Finding, out: Path) -> dict[str, Any] | None:
    """The script is in the page itself, which may be sent on without the folders beside it."""
    if (folder := bundle_folder(out, finding.repro)) is None:
        return None
    return {
        "link": "./" + quote(str(finding.repro)),
        "needs": sorted(
            each.name + "/" * each.is_dir() for each in folder.iterdir() if each.name not in NOT_NEEDED
        ),
        "command": shlex.join(["python", f"{finding.repro}/repro.py", *finding.repro_arguments]),
        "script": shortened(
            (folder / "repro.py").read_text(encoding="utf-8", errors="replace"), LONGEST_FILE
        ),
    }
