"""An earlier run, whose findings are accepted. docs/ci.md says when two findings are the same."""

from pathlib import Path

from llm_conformance.reports.merge import read_runs
from llm_conformance.reports.redaction import public_name
from llm_conformance.reports.results import Result


class Baseline:
    def __init__(self, results: list[Result], models: tuple[str, ...] = ()) -> None:
        self._results = results
        names = {result.model for result in results}
        # One model against one model is the next checkpoint, whatever its folder is called.
        self._renamed = {models[0]: names.pop()} if len(names) == len(models) == 1 else {}

    def of(self, model: str, runtime: str) -> list[Result]:
        """Its cells with findings."""
        place = Path(public_name(self._renamed.get(model, model))), runtime
        return [r for r in self._results if r.findings and (Path(r.model), r.runtime) == place]


def read_baseline(file: Path | None, models: tuple[str, ...]) -> Baseline:
    if file is None:
        return Baseline([])
    runs = read_runs([file]).values()
    return Baseline(
        [result for run in runs for result in run.results], () if "tiny:all" in models else models
    )
