"""Judges cells. Holds what they share: models, workers, generated inputs and the ledger."""

import errno
import time
import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import Any

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.adapters.registry import FILES, installed_adapters
from llm_conformance.fixtures.errors import ModelError, Unreachable
from llm_conformance.fixtures.facts import has_facts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.case import Case
from llm_conformance.harness.check import Check, Pin
from llm_conformance.harness.errors import CannotJudge, Missing
from llm_conformance.harness.findings import findings_of, load_failure
from llm_conformance.harness.ledger import BUILT_IN, read_ledger
from llm_conformance.harness.memory import Memory
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.plan import Cell
from llm_conformance.harness.rules import rule_text, subject_named
from llm_conformance.harness.runtime import LoadFailed, Runtime
from llm_conformance.harness.spool import Spool, out_of_room, require_room
from llm_conformance.reports.bundle import write_bundle
from llm_conformance.reports.results import Result, Status

# A model that a runtime cannot load is one finding. Its other cells there are `unsupported`.
REPORTS_LOADING = "roundtrip.text"


class Session(AbstractContextManager["Session"]):
    def __init__(self, options: Options, adapters: Mapping[str, ModuleType] | None = None) -> None:
        self.options = options
        self._adapters = adapters or installed_adapters()
        self._ledger = [] if options.no_known else read_ledger([*BUILT_IN, *options.known])
        self._models: dict[str, Model | ModelError] = {}
        self._runtimes: dict[str, Runtime] = {}
        self.spool = Spool()

    def __exit__(self, *_: object) -> None:
        self.keep_only()
        self.spool.close()

    def model(self, name: str) -> Model:
        if name not in self._models:
            try:
                self._models[name] = resolve(name, self.options.gguf, self.options.real_weights)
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
            return runtime.call(runtime.providers["architectures"])
        except (Missing, CannotJudge, Unsupported):
            return ["all"]

    def judge(self, cell: Cell, only: Pin | None = None) -> Result:
        """With `only`, judge that one input, and write no bundle."""
        started = time.monotonic()
        result = Result(cell.model, cell.runtime_name(), None, cell.property, Status.ERROR)
        try:
            model, runtime = self.model(cell.model), self.runtime(cell.runtime)
            require_room()
            result.runtime_version = runtime.version
            self._judge(cell, model, runtime, only, result)
        except (Missing, Unreachable) as reason:
            result.status, result.reason = Status.MISSING, str(reason)
        except Exception as error:
            result.status, result.reason = Status.ERROR, _explain(error)
        return replace(result, seconds=round(time.monotonic() - started, 3))

    def _judge(self, cell: Cell, model: Model, runtime: Runtime, only: Pin | None, result: Result) -> None:
        remembers = self.options.effort is Effort.NIGHTLY and not self.options.no_known and not only
        memory = Memory(cell.model, result.runtime, cell.property) if remembers else None
        check = self._check(cell, model, runtime, memory.recall() if memory else [], only)
        errors = self._state_claims(cell, model, runtime, check)

        found, rule = findings_of(check, model), rule_text(cell.property, files=result.runtime == FILES)
        for finding, failure in found:
            if finding.status is not Status.WARN and not only:
                case = Case(model, runtime, cell.property, rule, finding, failure)
                finding.repro = write_bundle(case, self.options.out)
        result.findings = [finding for finding, _ in found]
        if memory:
            memory.replace(
                [Pin(f.claim, f.input, f.ways[0]) for f in result.findings if f.status is Status.FAIL]
            )

        result.cases = check.cases
        result.stale = [entry.id for entry in check.stale]
        statuses = [finding.status for finding in result.findings]
        statuses += [Status.ERROR] * bool(errors) + [Status.FIXED] * bool(result.stale)
        statuses += [Status.PASS if check.cases else Status.UNSUPPORTED]
        result.status = min(statuses, key=list(Status).index)
        reasons = errors or check.skipped + check.trials.declined
        if check.trials.exhausted:
            reasons.append("the search stopped early, after too many crashes")
        if not reasons and not check.cases:
            reasons = [f"nothing of this property applies to {result.runtime} with this model"]
        result.reason = "; ".join(dict.fromkeys(reasons))
        if check.cases:
            limits = [f"{limit.description} ({limit.source})" for limit in runtime.adapter.limits]
            result.notes = list(dict.fromkeys([*model.notes, *runtime.adapter.notes, *check.notes, *limits]))

    def _check(
        self, cell: Cell, model: Model, runtime: Runtime, remembered: list[Pin], only: Pin | None
    ) -> Check:
        entries = [
            replace(entry, signature=entry.signature.for_model(model))
            for entry in self._ledger
            if entry.applies(runtime.adapter.name, runtime.version, cell.property, model)
        ]
        pinned = [e for e in entries if e.property == cell.property and has_facts(model, e.pinned_on)]
        return Check(self.options, self.spool, entries, [] if only else pinned, remembered, only)

    def _state_claims(self, cell: Cell, model: Model, runtime: Runtime, check: Check) -> list[str]:
        """Run each function of the property. Returns what kept any from judging."""
        given: dict[str, Any] = {
            "check": lambda: check,
            "model": lambda: model,
            "runtime": lambda: runtime,
            "vocabulary": lambda: vocabulary_of(model),
            "oracle": lambda: oracle_of(model),
            "files": lambda: self.runtime(FILES).open(model, "files"),
        }

        def argument(name: str) -> Any:
            kind, parameters = subject_named(name)
            return given[name]() if name in given else runtime.open(model, kind, **parameters)

        errors = []
        for rule in cell.rules():
            try:
                rule.function(*map(argument, rule.needs))
            except Unsupported as reason:
                check.skip(str(reason))
            except LoadFailed as failed:
                if cell.property == REPORTS_LOADING:
                    check.cases += 1
                    check.triage.take(*load_failure(failed))
                else:
                    check.skip(str(failed))
            except Exception as error:
                errors.append(_explain(error))
        return errors


def _explain(error: Exception) -> str:
    if isinstance(error, CannotJudge | ModelError | Missing):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return str(out_of_room())
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"A bug in llm-conformance: {type(error).__name__}: {error} (in {frame.name}, {place})"
