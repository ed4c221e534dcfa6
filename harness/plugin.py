"""The pytest plugin: one test for each model, runtime and property.

It has no entry point, so that installing this package changes no one else's pytest run.
"""

import gc
import re
import sys
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from json import dumps
from pathlib import Path
from typing import Any

import pytest

from llm_conformance.adapters.errors import BadAdapter
from llm_conformance.adapters.registry import FILES_RUNTIME, installed_adapters
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.fix import validate_fix_folder, write_fixes
from llm_conformance.harness.options import Options, add_arguments, read_options
from llm_conformance.harness.privacy import api_keys_in_use
from llm_conformance.harness.rules import properties, suite_of_property, suites, suites_folder
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.recorder import ResultRecorder
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.run.verdict import result_fails_run
from llm_conformance.reports import terminal
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.publish import check_output_folder
from llm_conformance.reports.redaction import redact_api_keys
from llm_conformance.reports.results import Result, Status
from llm_conformance.reports.text import escape_unprintable

SUITES_FOLDER = suites_folder()
RECORDER_PLUGIN_NAME = "llm-conformance-recorder"


class CellsOfRun:
    """The cells of this run, and the session that judges those given to this process."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.session = Session(options)

    @cached_property
    def cells(self) -> dict[Cell, int]:
        return {cell: place for place, cell in enumerate(plan_cells(self.options))}

    def judge(self, cell: Cell) -> Result:
        self.session.close_runtimes_except(cell.runtime, FILES_RUNTIME)
        return redact_api_keys(self.session.judge(cell), api_keys_in_use(self.options))


MATRIX_STASH_KEY = pytest.StashKey[CellsOfRun]()


def marker_name_for(runtime: str) -> str:
    return re.sub(r"\W", "_", runtime)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("llm-conformance")
    group.addoption("--model", action="append", default=[], help="a model to judge; default: every profile")
    try:
        add_arguments(group.addoption)
    except BadAdapter as error:
        raise pytest.UsageError(escape_unprintable(str(error))) from None


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(50_000)  # a sweep allocates millions of lists, none of them in a reference cycle
    for kind, names in {"profile": PROFILES, "suite": suites(), "runtime": installed_adapters()}.items():
        for name in names:
            config.addinivalue_line("markers", f"{marker_name_for(name)}: the {kind} {name}")
    try:
        options = read_options(config.option, strict=bool(config.getini("strict")))
        if hasattr(config, "workerinput"):
            options = replace(options, seed=config.workerinput["llm_conformance_seed"])
        config.stash[MATRIX_STASH_KEY] = matrix = CellsOfRun(options)
        config.add_cleanup(matrix.session.__exit__)
        if not hasattr(config, "workerinput"):
            check_output_folder(options.out)
            if options.fix:
                validate_fix_folder(options)
            config.pluginmanager.register(recorder := ResultRecorder(options), RECORDER_PLUGIN_NAME)
            if _pytest_will_run_suites(config):
                recorder.write_initial_results_file()
                if "url" in options.urls:
                    print(_budget_notice(options), file=sys.stderr)
            for warning in matrix.session.warnings:
                print(f"llm-conformance: warning: {escape_unprintable(warning)}", file=sys.stderr)
    except UsageError as error:
        raise pytest.UsageError(escape_unprintable(str(error))) from None
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadfile"  # to xdist, a model in a runtime is a "file": see CellPytestItem
        config.option.loadscopereorder = False  # the plan has the slow runtimes first


def _budget_notice(options: Options) -> str:
    longest = f"{options.longest_prompt:,} tokens" if options.longest_prompt else "the model's context length"
    return (
        f"If the server runs the real model, this run uses at most {options.budget['requests']:,} requests "
        f"and {options.budget['tokens']:,} tokens, four requests at a time. serve.context also sends ever "
        f"longer prompts, of up to {longest}."
    )


def _pytest_will_run_suites(config: pytest.Config) -> bool:
    """False if pytest only lists the suites, or runs this project's own tests."""
    if any(getattr(config.option, name, False) for name in ("help", "collectonly", "markers", "version")):
        return False
    paths = [(config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args]
    return any(SUITES_FOLDER.is_relative_to(path) or path.is_relative_to(SUITES_FOLDER) for path in paths)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["llm_conformance_seed"] = node.config.stash[MATRIX_STASH_KEY].options.seed


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if module_path.resolve().is_relative_to(SUITES_FOLDER):
        return SuiteFileCollector.from_parent(parent, path=module_path)
    return None


class SuiteFileCollector(pytest.File):
    def collect(self) -> Iterator["CellPytestItem"]:
        file = self.path.resolve()
        for cell in self.config.stash[MATRIX_STASH_KEY].cells:
            if (cell.rules() or properties()[cell.property])[0].file == file:
                group = f"{cell.model} on {cell.runtime}".replace("::", ":")
                yield CellPytestItem.from_parent(
                    self, name=f"{cell.property}[{group}]", nodeid=f"{group}::{cell.property}", cell=cell
                )


class CellPytestItem(pytest.Item):
    """Its id begins with the model and the runtime, by which pytest groups progress and xdist work."""

    def __init__(self, *, cell: Cell, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell = cell
        self.result: Result | None = None
        self.add_marker(suite_of_property(cell.property))
        self.add_marker(marker_name_for(cell.runtime_name()))
        if cell.model in PROFILES:
            self.add_marker(cell.model)

    def runtest(self) -> None:
        matrix = self.config.stash[MATRIX_STASH_KEY]
        self.result = result = matrix.judge(self.cell)
        if result.status is Status.ERROR or result_fails_run(result, matrix.options.strict):
            pytest.fail(terminal.one_line_status(result), pytrace=False)
        if result.status is Status.KNOWN:
            pytest.xfail(terminal.one_line_status(result))
        if not result.status.judged:
            pytest.skip(terminal.one_line_status(result))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    matrix = config.stash[MATRIX_STASH_KEY]
    items.sort(key=lambda item: matrix.cells[item.cell] if isinstance(item, CellPytestItem) else -1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and isinstance(item, CellPytestItem) and item.result:
        # As text: xdist cannot carry enums, or a model's lone surrogates.
        report.conformance = dumps(asdict(item.result))
    return report


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """The results and the exit status describe the model as it was given, so --fix comes after them."""
    recorder, matrix = (
        session.config.pluginmanager.get_plugin(RECORDER_PLUGIN_NAME),
        session.config.stash[MATRIX_STASH_KEY],
    )
    if recorder and matrix.options.fix and not recorder.run.partial:
        try:
            folder = matrix.session.model(matrix.options.models[0]).folder
            recorder.fixes = list(
                write_fixes(matrix.options, folder.path if folder else None).terminal_lines()
            )
        except (UsageError, ModelError) as error:
            recorder.fixes = [f"--fix wrote nothing. {error}"]
            session.exitstatus = recorder.status = recorder.status or 2


def terminal_summary_text(recorder: ResultRecorder, colour: bool, verbose: bool) -> str:
    text = terminal.render_terminal_report(
        recorder.run, recorder.options.out, recorder.reason, colour, verbose
    )
    if recorder.fixes:
        text += "\n" + "".join(f"{escape_unprintable(line)}\n" for line in recorder.fixes)
    return text


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    recorder = config.pluginmanager.get_plugin(RECORDER_PLUGIN_NAME)
    if recorder and recorder.run.results:
        terminalreporter.section("conformance")
        text = terminal_summary_text(recorder, terminalreporter.hasmarkup, config.get_verbosity() > 0)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # or pytest escapes the line breaks too
        terminalreporter.write(text.encode(encoding, "backslashreplace").decode(encoding))
