"""An earlier run, whose findings are accepted. docs/ci.md says when two findings are the same."""

from pathlib import Path

from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.merge import read_runs
from llm_conformance.reports.results import Finding, Result, Status

WIDE = 8  # a fault with more marks than this has others too, which another seed will meet


class Accepted:
    """What a baseline has for one cell."""

    def __init__(self, cells: list[Result], property: str) -> None:
        """`cells` are all those of the model and the runtime."""
        self._anywhere = [finding for cell in cells for finding in cell.findings]
        self._own = [finding for cell in cells if cell.property == property for finding in cell.findings]
        self.failing = {c.property for c in cells if any(f.status is not Status.WARN for f in c.findings)}

    def __bool__(self) -> bool:
        return bool(self._own)

    def has(self, status: Status, claim: str, kind: str, ways: list[str], marks: list[str]) -> bool:
        own, anywhere = (self._at_least(status, each) for each in (self._own, self._anywhere))
        met = {mark for finding in anywhere for mark in finding.marks}
        failed = {way for finding in own for way in finding.ways}
        if marks and set(marks) <= met:  # the same harm, by way of a call that did it before
            calls = {call for way in failed for call in way.split(" > ")}
            return all(calls & set(way.split(" > ")) for way in ways)
        if not set(ways) <= failed:
            return False
        alike = [finding for finding in own if (finding.claim, finding.kind) == (claim, kind)]
        return bool(alike) and (not marks or any(not 0 < len(each.marks) <= WIDE for each in alike))

    @staticmethod
    def _at_least(status: Status, findings: list[Finding]) -> list[Finding]:
        """A warning that has become a failure is new."""
        return [each for each in findings if status is Status.WARN or each.status is not Status.WARN]


class Baseline:
    def __init__(self, results: list[Result], models: tuple[str, ...] = ()) -> None:
        self._results = results
        names = {result.model for result in results}
        # One model against one model is the next checkpoint, whatever its folder is called.
        self._renamed = {models[0]: names.pop()} if len(names) == len(models) == 1 else {}

    def of(self, model: str, runtime: str, property: str) -> Accepted:
        place = Path(self._renamed.get(model, model)), runtime
        return Accepted(
            [r for r in self._results if r.findings and (Path(r.model), r.runtime) == place], property
        )


def read_baseline(file: Path | None, out: Path, models: tuple[str, ...]) -> Baseline:
    if file is None:
        return Baseline([])
    if out.resolve() in (file.resolve(), file.resolve().parent) and file.name in ("results.json", out.name):
        raise UsageError(
            f"This run would overwrite its baseline {file}. Copy that elsewhere, or give another --out."
        )
    runs = read_runs([file]).values()
    return Baseline(
        [result for run in runs for result in run.results], () if "tiny:all" in models else models
    )
