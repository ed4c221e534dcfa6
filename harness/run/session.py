"""Judges cells. Holds what they share: models, workers, generated inputs and the ledger."""

import contextlib
import errno
import time
import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Missing, Unsupported
from llm_conformance.adapters.registry import FILES, installed_adapters
from llm_conformance.adapters.roles import Architectures, Files
from llm_conformance.fixtures.errors import ModelError, Unreachable
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.settings import wrong_setting
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.baseline import read_baseline
from llm_conformance.harness.destinations import working_folder
from llm_conformance.harness.inputs import flaw_in
from llm_conformance.harness.ledger import BUILT_IN, Listed, read_ledger
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.harness.repro.bundle import write_bundle
from llm_conformance.harness.repro.case import Case
from llm_conformance.harness.rules import LOADING, input_kind, properties, rule_text, to_load
from llm_conformance.harness.run.cell import EVERY_ARCHITECTURE, Cell
from llm_conformance.harness.run.findings import Findings, load_failure
from llm_conformance.harness.run.status import conclude
from llm_conformance.harness.run.verdict import withhold_fixed
from llm_conformance.harness.search.check import Block, CellCheck, Pin
from llm_conformance.harness.search.database import FailureDatabase
from llm_conformance.harness.search.run_cache import RunCache, out_of_room, require_room
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.results import Outcomes, Result, Status

BLOCKED_BY = "blocked-by-"  # and a property, as a reason id


class Session(AbstractContextManager["Session"]):
    def __init__(self, options: Options, adapters: Mapping[str, ModuleType] | None = None) -> None:
        self.options = options
        self._adapters = adapters or installed_adapters()
        self.warnings: list[str] = []
        ledgers = [] if options.no_known else [*BUILT_IN, *options.known]
        self._ledger = read_ledger(ledgers, self._adapters, self.warnings.append)
        self._baseline = read_baseline(options.baseline, options.models)
        self._models: dict[str, Model | ModelError] = {}
        self._runtimes: dict[str, Runtime] = {}
        self._judged: dict[Cell, Result] = {}  # for the cells that these block
        self.run_cache = RunCache()

    def __exit__(self, *_: object) -> None:
        self.keep_only()
        self.run_cache.close()

    def model(self, name: str) -> Model:
        if name not in self._models:
            try:
                self._models[name] = resolve(
                    name,
                    self.options.gguf,
                    self.options.real_weights,
                    self.options.revision,
                    self.options.base,
                )
            except ModelError as error:
                self._models[name] = error
        model = self._models[name]
        if isinstance(model, ModelError):
            raise model
        return model

    def runtime(self, spec: str) -> Runtime:
        if spec not in self._runtimes:
            name, _, version = spec.partition("==")
            self._runtimes[spec] = Runtime(self._adapters[name], version or None, self.options)
        return self._runtimes[spec]

    def keep_only(self, *specs: str) -> None:
        """End the workers of all other runtimes."""
        for spec, runtime in self._runtimes.items():
            if spec not in specs:
                runtime.close()

    def architectures(self, spec: str) -> list[str]:
        """The model types that a runtime implements, or just "all" for a cell that says why not."""
        runtime = self.runtime(spec)
        try:
            return _architectures(runtime)
        except (Missing, CannotJudge, Unsupported):
            return ["all"]

    def judge(self, cell: Cell, only: Pin | None = None, bundles: bool = True) -> Result:
        """With `only`, judge that one input, and write no bundle."""
        started = time.monotonic()
        self._judged[cell] = result = Result(
            cell.model, cell.runtime_name(), None, cell.property, Status.ERROR
        )
        try:
            model, runtime = self.model(cell.model), self.runtime(cell.runtime)
            require_room()
            result.runtime_version, result.model_revision = runtime.version, model.revision
            if cell.model == EVERY_ARCHITECTURE:
                raise CannotJudge(f"{result.runtime} did not list its architectures: {_why_none(runtime)}")
            self._judge(cell, model, runtime, only, bundles and not only, result)
        except (Missing, Unreachable) as reason:
            result.status, result.reason = Status.MISSING, str(reason)
        except Exception as error:
            result.status, result.reason = Status.ERROR, _explain(error)
        return replace(result, seconds=round(time.monotonic() - started, 3))

    def _judge(
        self, cell: Cell, model: Model, runtime: Runtime, only: Pin | None, bundles: bool, result: Result
    ) -> None:
        database = None
        if self.options.effort is Effort.NIGHTLY and not self.options.no_known and bundles:
            folder = working_folder([*self.options.models, self.options.base])
            database = FailureDatabase(folder, cell.model, result.runtime, cell.property)
        remembered = [pin for pin in (database.recall() if database else []) if _is_sound(pin, cell, runtime)]
        result.outcomes = Outcomes()
        listed = Listed(self._ledger, runtime, model, cell.property)
        check = CellCheck(
            result, self.options, self.run_cache, lambda: runtime.release, listed, remembered, only
        )
        self._state_claims(cell, model, runtime, check)

        findings = Findings(check, model, runtime, result, self._baseline.of(cell.model, result.runtime))
        found, result.held_inputs = findings.all(), findings.held_inputs()
        rule = rule_text(cell.property, files=result.runtime == FILES)
        for finding, failure in found:
            if finding.status is not Status.WARN and bundles:
                case = Case(model, runtime, cell.property, rule, finding, failure)
                finding.repro = write_bundle(case, self.options.out)
        result.findings = [finding for finding, _ in found]
        for block in dict.fromkeys(check.blocks):
            reason = f"{block.reason} (see {block.property})"
            if not only and self._is_known(block, cell):
                check.left_out.append(NotJudged(BLOCKED_BY + block.property, reason))
            else:
                check.errors.append(reason)
        if database:
            failing = [
                Pin(finding.claim, finding.input, failure.claim.stated.pipeline.name)
                for finding, failure in found
                if finding.status is Status.FAIL
            ]
            # After an error, an input that failed again may have no finding.
            database.update(failing, retried=[] if check.errors else check.retried)

        conclude(result, check)
        if result.cases:
            limits = [f"{limit.description} ({limit.source})" for limit in runtime.adapter.limits]
            result.notes = list(dict.fromkeys([*model.notes, *runtime.adapter.notes, *check.notes, *limits]))
        withhold_fixed([result])

    def _is_known(self, block: Block, blocked: Cell) -> bool:
        """Whether the property that is in the way has only known faults, or is blocked by those itself."""
        cell = replace(blocked, property=block.property)
        result = self._judged.get(cell) or self.judge(cell, bundles=False)
        if result.status in (Status.FAIL, Status.ERROR) or not result.outcomes:
            return False
        known = [each.claim for each in result.findings if each.status is Status.KNOWN]
        if block.claim:
            return block.claim in known
        return bool(known) or any(each.startswith(BLOCKED_BY) for each in result.outcomes.left_out)

    def _state_claims(self, cell: Cell, model: Model, runtime: Runtime, check: CellCheck) -> None:
        """Run each function of the property."""
        given: dict[str, Any] = {
            "check": lambda: check,
            "model": lambda: model,
            "runtime": lambda: runtime,
            "vocabulary": lambda: vocabulary_of(model),
            "oracle": lambda: oracle_of(model),
            "files": lambda: self.runtime(FILES).open(model, Files),
        }

        def argument(name: str) -> Any:
            if name in given:
                return given[name]()
            kind, parameters = to_load(name)
            return runtime.open(model, kind, **parameters)

        for rule in cell.rules():
            try:
                with check.part():
                    rule.function(*map(argument, rule.needs))
            except Missing:  # a part of the runtime, such as an extra
                raise
            except LoadFailed as failed:
                home = _reports_loading(failed, cell, model, runtime)
                if cell.property == home:
                    check.report(load_failure(failed))
                else:
                    check.blocked_by(home, str(failed), LOADING)
            except Exception as error:
                check.errors.append(_explain(error, model))


def _reports_loading(failed: LoadFailed, cell: Cell, model: Model, runtime: Runtime) -> str:
    """Where only a variant does not load, that is for the property which asks for it."""
    try:
        runtime.open(model, failed.handle.kind)
    except LoadFailed:
        rules = (each for rules in properties().values() for each in rules)
        return next((each.id for each in rules if each.reports_loading is failed.handle.kind), cell.property)
    return cell.property


def _architectures(runtime: Runtime) -> list[str]:
    """With those of the tested release, so that one which has gone is missed."""
    own = runtime.call(runtime.providers[Architectures])
    return list(dict.fromkeys(own + runtime.gaps.architectures * (not runtime.environment.old)))


def _why_none(runtime: Runtime) -> str:
    try:
        _architectures(runtime)
    except (CannotJudge, Unsupported) as error:
        return str(error)
    return "it failed once, and then did not"


def _is_sound(pin: Pin, cell: Cell, runtime: Runtime) -> bool:
    kind = input_kind(cell.property, pin.claim, cell.runtime_name())
    return kind is not None and not flaw_in(pin.input, kind, runtime.module)


def _explain(error: Exception, model: Model | None = None) -> str:
    if isinstance(error, CannotJudge | ModelError | Missing):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return str(out_of_room())
    with contextlib.suppress(ModelError):
        if model and isinstance(error, TypeError) and (wrong := wrong_setting(model)):
            return f"This was not judged, since {wrong}."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"A bug in llm-conformance: {type(error).__name__}: {error} (in {frame.name}, {place})"
