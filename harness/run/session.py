"""Judges cells, and owns what they share: models, workers, generated inputs and the ledger."""

import contextlib
import errno
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Missing, Unsupported
from llm_conformance.adapters.registry import FILES_RUNTIME, installed_adapters
from llm_conformance.adapters.roles import Architectures, Files
from llm_conformance.fixtures.errors import ModelError, Unreachable
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.settings import describe_mistyped_setting
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.baseline import read_baseline
from llm_conformance.harness.destinations import working_folder_outside_models
from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS, CellLedger, read_ledger
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.harness.repro.bundle import write_bundle
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.rules import (
    MODEL_LOADING_CLAIM_LABEL,
    Rule,
    claim_input_type,
    loadable_kind_for_parameter,
    properties,
    property_description,
)
from llm_conformance.harness.run.cell import ALL_TINY_MODELS_NAME, Cell
from llm_conformance.harness.run.external import SpendingMeter, external_server, rules_and_reason
from llm_conformance.harness.run.findings import FindingBuilder, failure_from_load_error
from llm_conformance.harness.run.status import set_status_and_counts
from llm_conformance.harness.run.verdict import undo_fixed_status_if_runtime_fails
from llm_conformance.harness.search.check import BlockingFault, CellCheck, StoredInput
from llm_conformance.harness.search.database import FailureDatabase
from llm_conformance.harness.search.run_cache import (
    RunCache,
    raise_if_temp_folder_full,
    temp_folder_full_error,
)
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.formats import read_json
from llm_conformance.reports.results import Outcomes, Result, Status

BLOCKED_BY_PREFIX = "blocked-by-"  # followed by a property id, this is a reason id


class Session(AbstractContextManager["Session"]):
    def __init__(self, options: Options, adapters: Mapping[str, ModuleType] | None = None) -> None:
        self.options = options
        self._adapters = adapters or installed_adapters()
        self.warnings: list[str] = []
        ledgers = [] if options.no_known else [*BUILT_IN_LEDGERS, *options.known]
        self._ledger = read_ledger(ledgers, self._adapters, self.warnings.append)
        self._baseline = read_baseline(options.baseline, options.models)
        self._models: dict[str, Model | ModelError] = {}
        self._runtimes: dict[str, Runtime] = {}
        self._results: dict[Cell, Result] = {}  # kept for looking up the status of a blocking cell
        self._reference = read_json(options.reference, "reference")["cases"] if options.reference else None
        self._meter = SpendingMeter()
        self._helpers: dict[str, set[str]] = defaultdict(
            set
        )  # the other runtimes that each one's rules opened
        self.run_cache = RunCache()

    def __exit__(self, *_: object) -> None:
        self.close_runtimes_except()
        self.run_cache.close()

    def model(self, name: str) -> Model:
        if name not in self._models:
            try:
                self._models[name] = resolve_model_argument(
                    name,
                    self.options.gguf,
                    self.options.real_weights,
                    self.options.revision,
                    self.options.base,
                    self.options.source,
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

    def close_runtimes_except(self, *specs: str) -> None:
        """Stop the workers of all runtimes except these, and those that their rules use."""
        for spec, runtime in self._runtimes.items():
            if spec not in specs and not any(spec in self._helpers[kept] for kept in specs):
                runtime.close()

    def architectures(self, spec: str) -> list[str]:
        """The model types that a runtime implements.

        On failure ["all"], whose cells then report the error.
        """
        runtime = self.runtime(spec)
        try:
            return _list_architectures(runtime)
        except (Missing, CannotJudge, Unsupported):
            return ["all"]

    def judge(self, cell: Cell, only: StoredInput | None = None, bundles: bool = True) -> Result:
        """With `only`, run just that stored input, and write no bundle."""
        started = time.monotonic()
        self._results[cell] = result = Result(
            cell.model, cell.runtime_name(), None, cell.property, Status.ERROR
        )
        try:
            model, runtime = self.model(cell.model), self.runtime(cell.runtime)
            raise_if_temp_folder_full()
            result.runtime_version, result.model_revision = runtime.version, model.revision
            if cell.model == ALL_TINY_MODELS_NAME:
                raise CannotJudge(
                    f"{result.runtime} could not list its architectures: {_listing_error(runtime)}"
                )
            self._judge(cell, model, runtime, only, bundles and not only, result)
        except (Missing, Unreachable) as reason:
            result.status, result.reason = Status.MISSING, str(reason)
        except Exception as error:
            result.status, result.reason = Status.ERROR, _error_reason(error)
        return replace(result, seconds=round(time.monotonic() - started, 3))

    def _judge(
        self,
        cell: Cell,
        model: Model,
        runtime: Runtime,
        only: StoredInput | None,
        bundles: bool,
        result: Result,
    ) -> None:
        database = None
        if self.options.effort is Effort.NIGHTLY and not self.options.no_known and bundles:
            folder = working_folder_outside_models(
                [*self.options.models, self.options.base, self.options.source]
            )
            database = FailureDatabase(folder, cell.model, result.runtime, cell.property)
        earlier_failures = [
            stored_input
            for stored_input in (database.load_earlier_failing_inputs() if database else [])
            if _is_valid_input(stored_input, cell, runtime)
        ]
        result.outcomes = Outcomes()
        server = external_server(runtime, model)
        cell_ledger = CellLedger(
            self._ledger, runtime, model, cell.property, server.load.behind if server else ""
        )
        check = CellCheck(
            result, self.options, self.run_cache, lambda: runtime.release, cell_ledger, earlier_failures, only
        )
        rules, why_none = rules_and_reason(cell.rules(), server)
        if why_none:
            check.skip(why_none)
        self._run_rules(rules, cell, model, runtime, check)

        findings = FindingBuilder(
            check, model, runtime, result, self._baseline.results_with_findings(cell.model, result.runtime)
        )
        found, result.held_inputs = findings.all(), findings.held_inputs()
        rule = property_description(cell.property, files=result.runtime == FILES_RUNTIME)
        for finding, failure in found:
            if bundles:
                case = ReproCase(model, runtime, cell.property, rule, finding, failure)
                finding.repro = write_bundle(case, self.options.out)
        result.findings = [finding for finding, _ in found]
        if server and server.load.deployment:
            result.usage = self._meter.since_last_reading(server)
        for blocker in dict.fromkeys(check.blockers):
            reason = f"{blocker.reason} (see {blocker.property})"
            if not only and self._blocker_is_known(blocker, cell):
                check.left_out.append(NotJudged(BLOCKED_BY_PREFIX + blocker.property, reason))
            else:
                check.errors.append(reason)
        if database:
            failing = [
                StoredInput(finding.claim, finding.input, failure.claim.original_claim.pipeline.name)
                for finding, failure in found
                if finding.status is Status.FAIL
            ]
            # After an error, an input may have failed again without producing a finding, so keep them all.
            database.update(failing, retried=[] if check.errors else check.retried)

        set_status_and_counts(result, check)
        if result.cases:
            limits = [f"{limit.description} ({limit.source})" for limit in runtime.adapter.limits]
            result.notes = list(dict.fromkeys([*model.notes, *runtime.adapter.notes, *check.notes, *limits]))
        undo_fixed_status_if_runtime_fails([result])

    def _blocker_is_known(self, blocker: BlockingFault, blocked: Cell) -> bool:
        """Whether the blocking property has only known faults, or is itself blocked by known faults."""
        cell = replace(blocked, property=blocker.property)
        result = self._results.get(cell) or self.judge(cell, bundles=False)
        if result.status in (Status.FAIL, Status.ERROR) or not result.outcomes:
            return False
        known = [finding.claim for finding in result.findings if finding.status is Status.KNOWN]
        if blocker.claim:
            return blocker.claim in known
        return bool(known) or any(reason.startswith(BLOCKED_BY_PREFIX) for reason in result.outcomes.left_out)

    def _run_rules(
        self, rules: list[Rule], cell: Cell, model: Model, runtime: Runtime, check: CellCheck
    ) -> None:
        """Call each of the property's functions with the arguments that it names."""

        def open_runtime(name: str) -> Runtime:
            self._helpers[cell.runtime].add(name)
            return self.runtime(name)

        providers: dict[str, Any] = {
            "check": lambda: check,
            "model": lambda: model,
            "runtime": lambda: runtime,
            "vocabulary": lambda: vocabulary_of(model),
            "oracle": lambda: oracle_of(model),
            "files": lambda: self.runtime(FILES_RUNTIME).open(model, Files),
            "reference": lambda: self._reference,
            "open_runtime": lambda: open_runtime,
        }

        def argument_for(name: str) -> Any:
            if name in providers:
                return providers[name]()
            kind, parameters = loadable_kind_for_parameter(name)
            return runtime.open(model, kind, **parameters)

        for rule in rules:
            try:
                with check.part():
                    rule.function(*map(argument_for, rule.parameter_names))
            except Missing:  # a part of the runtime is not installed, such as an extra
                raise
            except LoadFailed as failed:
                reporter = _property_reporting_load_failure(failed, cell, model, runtime)
                if cell.property == reporter:
                    check.record_failure_found_outside_search(failure_from_load_error(failed))
                else:
                    check.blocked_by(reporter, str(failed), MODEL_LOADING_CLAIM_LABEL)
            except Exception as error:
                check.errors.append(_error_reason(error, model))


def _property_reporting_load_failure(failed: LoadFailed, cell: Cell, model: Model, runtime: Runtime) -> str:
    """A load failure is reported by one fixed property.

    If only a variant fails, the cell itself reports it.
    """
    try:
        runtime.open(model, failed.handle.kind)
    except LoadFailed:
        rules = (rule for rules in properties().values() for rule in rules)
        return next((rule.id for rule in rules if rule.reports_loading is failed.handle.kind), cell.property)
    return cell.property


def _list_architectures(runtime: Runtime) -> list[str]:
    """Includes the tested release's architectures, so that a newer release cannot drop one unnoticed."""
    names = runtime.call(runtime.provider_function_by_kind[Architectures])
    if not runtime.environment.old:
        names = names + runtime.gaps.architectures
    return list(dict.fromkeys(names))


def _listing_error(runtime: Runtime) -> str:
    try:
        _list_architectures(runtime)
    except (CannotJudge, Unsupported) as error:
        return str(error)
    return "the first attempt failed, but a second one succeeded"


def _is_valid_input(stored_input: StoredInput, cell: Cell, runtime: Runtime) -> bool:
    kind = claim_input_type(cell.property, stored_input.claim, cell.runtime_name())
    return kind is not None and not input_validation_error(stored_input.input, kind, runtime.module)


def _error_reason(error: Exception, model: Model | None = None) -> str:
    if isinstance(error, CannotJudge | ModelError | Missing):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return str(temp_folder_full_error())
    with contextlib.suppress(ModelError):
        if model and isinstance(error, TypeError) and (wrong := describe_mistyped_setting(model)):
            return f"This property could not be checked, because {wrong}."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"A bug in llm-conformance: {type(error).__name__}: {error} (in {frame.name}, {location})"
