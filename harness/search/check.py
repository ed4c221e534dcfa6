"""Implements Check for one cell: runs its claims, counts the outcomes, and passes failures to triage."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from llm_conformance.adapters.errors import CannotJudge, DeclaredAbsent, Lacks, Unsupported
from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.harness.claim import Claim, ClaimOptions, Failure
from llm_conformance.harness.inputs import undeclared_option_error
from llm_conformance.harness.ledger import CellLedger, Entry
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.outcomes import CASE_PASSED, NotJudged
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Given, Source
from llm_conformance.harness.search.tally import OutcomeCounts
from llm_conformance.harness.search.triage import Triage
from llm_conformance.harness.search.trial import InputOutcome, Trials, failures_in
from llm_conformance.harness.workers.gaps import RuntimeRelease
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.results import Result

NOT_APPLICABLE_REASON_ID = (
    "not-applicable"  # the reason id of a check that does not apply to this model or adapter
)


@dataclass(frozen=True)
class StoredInput:
    """One stored input of one claim."""

    claim: str
    input: Any
    pipeline: str | None = None  # the pipeline's name; None means every pipeline of the claim


class BlockingFault(NamedTuple):
    """A fault in another property that prevents checking a part of this one."""

    property: str
    reason: str
    claim: str | None


class CellCheck:
    """`harness/check.py` documents the methods that properties call."""

    def __init__(
        self,
        cell: Result,
        options: Options,
        run_cache: RunCache,
        release: Callable[[], RuntimeRelease],
        cell_ledger: CellLedger,
        earlier_failures: list[StoredInput],
        only: StoredInput | None = None,
    ) -> None:
        """The ledger's inputs and `earlier_failures` run before the search.

        With `only`, nothing else runs.
        """
        self.options = options
        self.trials = Trials(options, run_cache)
        self.triage = Triage(cell_ledger, self.trials, options, cell)
        self.tally = OutcomeCounts()
        self.sample: list[tuple[Claim, InputOutcome]] = []  # stored for a later run to compare with
        # Claims or sources that were skipped entirely; their cases are not counted.
        self.left_out: list[NotJudged] = []
        self.blockers: list[BlockingFault] = []
        self.notes: list[str] = []
        self.measurements: list[str] = []
        self.protocols: set[str] = set()  # those of a server through which cases were judged
        self.errors: list[str] = []
        self.retried: list[StoredInput] = []  # the earlier failures that were run again
        self._claims: list[Claim] = []
        self._release = release
        self._cell_ledger = cell_ledger
        self._earlier_failures = earlier_failures
        self._only = only
        self._entry_input_failed: dict[Entry, bool] = {}

    @property
    def effort(self) -> Effort:
        return self.options.effort

    def that(
        self,
        label: str,
        pipelines: Pipeline | Iterable[Pipeline],
        expected: Pipeline | Callable[[Any], Any],
        *sources: Source,
        **options: Unpack[ClaimOptions],
    ) -> bool:
        held = True
        for pipeline in [pipelines] if isinstance(pipelines, Pipeline) else pipelines:
            claim = Claim(label, pipeline, expected, **options)
            self._run_stored_inputs(claim)
            held &= self._search_for_failing_inputs(claim, [] if self._only else sources)
        return held

    def control(
        self,
        label: str,
        pipeline: Pipeline,
        expected: Pipeline | Callable[[Any], Any],
        input: Any,
        *,
        capability: str | None = None,
        **options: Unpack[ClaimOptions],
    ) -> bool:
        claim = Claim(label, pipeline, expected, **options)
        self._run_stored_inputs(claim)
        [outcome] = self.trials.judge(claim, [input])
        self.sample.append((claim, InputOutcome(input, outcome)))
        if isinstance(outcome, NotJudged):
            self.left_out.append(outcome)
        elif isinstance(outcome, Failure):
            self._note_protocol(claim)
            if capability and not outcome.raised and self.is_declared_gap(capability):
                self.lacks(capability)
            else:
                self.record_failure_found_outside_search(outcome)
        return outcome == CASE_PASSED

    def blocked_by(self, property: str, reason: str, claim: str | None = None) -> None:
        self.blockers.append(BlockingFault(property, reason, claim))

    def lacks(self, capability: str) -> None:
        with self.part():
            raise Lacks(capability)

    def is_declared_gap(self, capability: str) -> bool:
        return bool(self._release().declared_gap_error(capability))

    def may_lack(self, capability: str) -> bool:
        return isinstance(self._release().missing_capability_error(capability), DeclaredAbsent)

    def skip(self, reason: str) -> None:
        self.left_out.append(NotJudged(NOT_APPLICABLE_REASON_ID, reason))

    @contextmanager
    def part(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except (Unsupported, CannotJudge) as raised:
            error = (
                self._release().missing_capability_error(raised.capability, raised.detail)
                if isinstance(raised, Lacks)
                else raised
            )
            text = f"{name}: {error}" if name else str(error)
            if isinstance(error, DeclaredAbsent):
                self.left_out.append(NotJudged(error.capability, text, "capability"))
            elif isinstance(error, Unsupported):
                self.skip(text)
            else:
                self.errors.append(text)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def measured(self, text: str) -> None:
        self.measurements.append(text)

    def record_failure_found_outside_search(self, failure: Failure) -> None:
        """Record a failure that was found outside a search."""
        self.tally.count(failure)
        self.triage.add_failures([failure], Given([]))

    def claims_with_same_label(self, failure: Failure) -> list[Claim]:
        """The claims with this failure's label whose pipelines accept its input."""
        return [
            claim
            for claim in self._claims
            if claim.label == failure.claim.label and _claim_accepts_input_options(claim, failure.input)
        ]

    @property
    def stale(self) -> list[Entry]:
        """The ledger entries whose input now passes, and whose fault did not show through any symptom."""
        occurring = {entry.id for entry in self.triage.known}
        return [
            entry
            for entry, failed in self._entry_input_failed.items()
            if not failed and entry.id not in occurring
        ]

    def _search_for_failing_inputs(self, claim: Claim, sources: Iterable[Source]) -> bool:
        failed_before = self.tally.failed
        for source in sources:
            tally, stop = OutcomeCounts(), False
            for trials in self.trials.search(claim, source):
                for trial in trials:
                    tally.count(trial.outcome, trial.cases)
                self.sample += [(claim, trial) for trial in trials if trial.is_recorded_in_results]
                is_new = self.triage.add_failures(failures_in(trial.outcome for trial in trials), source)
                if stop := is_new and claim.stop_at_first:
                    break
            # Skip a source entirely if the oracle has no answer for any of its inputs, or if it needs a
            # capability that is declared absent.
            if not tally.judged and all(reason.cause != "runtime" for reason in tally.not_judged):
                self.left_out += tally.not_judged
            else:
                self.tally.add(tally)
                self._note_protocol(claim)
            if stop:
                break
        return self.tally.failed == failed_before

    def _note_protocol(self, claim: Claim) -> None:
        if claim.pipeline.loaded.kind.is_server:
            self.protocols |= PROTOCOLS.keys() & {claim.pipeline.function.operation.role.name}

    def _run_stored_inputs(self, claim: Claim) -> None:
        """Runs the inputs of ledger entries and of earlier nightly failures, or the input being replayed."""
        self._claims.append(claim)
        self.notes += claim.pipeline.loaded.load.notes
        for entry in [] if self._only else self._cell_ledger.pinned:
            same_claim = entry.claim == claim.label and entry.applies_to_pipeline(claim.pipeline.name)
            if (
                same_claim
                and _claim_accepts_input_options(claim, entry.input)
                and entry not in self.triage.known
            ):
                self._run_ledger_entry_example(claim, entry)
        for stored_input in [self._only] if self._only else self._earlier_failures:
            same_claim = stored_input.claim == claim.label and stored_input.pipeline in (
                None,
                claim.pipeline.name,
            )
            if same_claim and _claim_accepts_input_options(claim, stored_input.input):
                before = self.tally.judged
                self._search_for_failing_inputs(claim, [Given([stored_input.input])])
                if self.tally.judged > before:
                    self.retried.append(stored_input)

    def _run_ledger_entry_example(self, claim: Claim, entry: Entry) -> None:
        [outcome] = self.trials.judge(claim, [entry.input])
        if isinstance(outcome, Failure):
            self._entry_input_failed[entry] = True
            # A twin is seeded, so a fault always gives the same error. Another value means a second fault.
            if mismatch := self._cell_ledger.note_if_logit_error_changed(entry, outcome):
                self.triage.exclude_ledger_entry(entry)
                self.note(mismatch)
            self.record_failure_found_outside_search(outcome)
        elif outcome == CASE_PASSED:
            self._entry_input_failed.setdefault(entry, False)
            self.tally.count(outcome)


def _claim_accepts_input_options(claim: Claim, input: Any) -> bool:
    """False if the input has options that belong to a different operation."""
    return not undeclared_option_error(input, claim.pipeline.functions)
