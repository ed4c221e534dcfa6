"""An earlier run whose findings are accepted. docs/ci.md defines when two findings are the same."""

from pathlib import Path

from llm_conformance.reports.merge import read_result_files
from llm_conformance.reports.redaction import anonymized_path_name
from llm_conformance.reports.results import Result


class Baseline:
    def __init__(self, results: list[Result], models: tuple[str, ...] = ()) -> None:
        self._results = results
        names = {result.model for result in results}
        # When each run has exactly one model, the new one is taken to be the next checkpoint of the old one,
        # even if its folder has another name.
        self._baseline_names = {models[0]: names.pop()} if len(names) == len(models) == 1 else {}

    def results_with_findings(self, model: str, runtime: str) -> list[Result]:
        model_path = Path(anonymized_path_name(self._baseline_names.get(model, model)))
        return [
            result
            for result in self._results
            if result.findings and Path(result.model) == model_path and result.runtime == runtime
        ]


def read_baseline(file: Path | None, models: tuple[str, ...]) -> Baseline:
    if file is None:
        return Baseline([])
    runs = read_result_files([file]).values()
    return Baseline(
        [result for run in runs for result in run.results], () if "tiny:all" in models else models
    )
