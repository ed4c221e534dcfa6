"""Gathers results from pytest's reports, in the process that started the run, and publishes them."""

import contextlib
import hashlib
import json
import platform
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import pytest

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.options import Options
from llm_conformance.harness.privacy import local_path_replacements
from llm_conformance.harness.rules import properties, property_description, select_property_ids
from llm_conformance.harness.run.verdict import (
    exit_code_and_reason,
    models_without_tokenizer_checks,
    undo_fixed_status_if_runtime_fails,
)
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.publish import save_results_json, write_all_reports
from llm_conformance.reports.redaction import redact_local_paths
from llm_conformance.reports.results import Result, Run

RESULTS_SAVE_INTERVAL_SECONDS = 3


def _shard_settings(options: Options) -> dict[str, str]:
    """`shard_of` is the same in all shards of one run, so that `report` can tell which are missing."""
    if options.shard[1] == 1:
        return {}
    models = [Path(model).name for model in options.models]  # each machine may keep them elsewhere
    whole = [models, options.runtimes, options.properties, options.effort, options.device, options.dtype]
    digest = hashlib.sha256(json.dumps([*whole, options.real_weights]).encode()).hexdigest()[:8]
    return {"shard": "{}/{}".format(*options.shard), "shard_of": digest}


class ResultRecorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.on_result: Callable[[Result, int], None] = lambda result, total: None
        self.on_plan: Callable[[Iterable[str]], None] = lambda runtimes: None
        self.status, self.reason = exit_code_and_reason([], options)
        self.run = Run(
            rules={id: property_description(id) for id in select_property_ids(options.properties)},
            settings={
                "llm_conformance": version("llm-conformance"),
                "started": datetime.now(UTC).isoformat(timespec="seconds"),
                "platform": platform.platform(),
                "python": platform.python_version(),
                **{
                    name: getattr(options, name)
                    for name in ("effort", "seed", "no_known", "real_weights", "device", "dtype", "strict")
                },
                **_shard_settings(options),
            },
            partial=True,
        )
        self.fixes: list[str] = []  # the lines that --fix prints
        self._session: pytest.Session | None = None
        self._saved = time.monotonic()
        self._begun = False

    def write_initial_results_file(self) -> None:
        """Replaces the previous report at once, so that it is never mistaken for this run's."""
        save_results_json(self._run_without_local_paths(), self.options.out)
        self._begun = True

    def _run_without_local_paths(self) -> Run:
        """The run without local paths, for the report files that users share. The terminal keeps them."""
        return redact_local_paths(self.run, local_path_replacements(self.options))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.on_plan(id.rpartition("::")[0].rpartition(" on ")[2].partition("==")[0] for id in ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._session and (data := getattr(report, "conformance", None)):
            self.run.results.append(Result.from_json(json.loads(data)))
            self.on_result(self.run.results[-1], self._session.testscollected)
            if time.monotonic() - self._saved > RESULTS_SAVE_INTERVAL_SECONDS or len(self.run.results) == 1:
                with contextlib.suppress(UsageError):  # a lasting error is reported at the end
                    save_results_json(self._run_without_local_paths(), self.options.out)
                self._saved = time.monotonic()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        results = self.run.results
        if not (results or self._begun):
            return
        # However the cells were spread over processes, the file has one order.
        runtimes, ids = list(installed_adapters()), list(properties())
        results.sort(
            key=lambda r: (r.model, runtimes.index(r.runtime), r.runtime_version or "", ids.index(r.property))
        )
        undo_fixed_status_if_runtime_fails(results)
        self.run.partial = (
            len(results) < session.testscollected or session.exitstatus == pytest.ExitCode.INTERRUPTED
        )
        self.run.unread = models_without_tokenizer_checks(results)
        self.status, self.reason = exit_code_and_reason(results, self.options)
        if self.run.partial:
            self.status, self.reason = self.status or 2, "The run was cut short: these results are partial."
        try:
            write_all_reports(self._run_without_local_paths(), self.options.out)
        except UsageError as error:  # the terminal still shows the results
            self.status, self.reason = self.status or 2, str(error)
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = self.status
