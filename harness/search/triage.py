"""Groups a cell's failing inputs into faults: shrinks them, and separates known faults from new ones."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.inputs import undeclared_option_error
from llm_conformance.harness.ledger import CellLedger, Entry
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.evidence import finding_from_failure
from llm_conformance.harness.search.sources import Given, Source, Sweep, without_duplicates
from llm_conformance.harness.search.trial import Trials
from llm_conformance.reports.faults import Symptom, symptom_of
from llm_conformance.reports.results import Result, Status

MAX_CRASHES_PER_SHRINK = 4
MAX_EXAMPLES_KEPT_PER_FAULT = 2000
# An entry without `max_error` covers logit errors up to the larger of this default and this factor times the
# error of its first match. Unrelated logits differ by about 5 standard deviations.
DEFAULT_MAX_KNOWN_LOGIT_ERROR = 20
MAX_LOGIT_ERROR_GROWTH_FACTOR = 10


@dataclass
class Fault:
    """Failures that are reported as one finding."""

    example: Failure
    entry: Entry | None = None
    failure_count_by_pipeline: dict[str, int] = field(default_factory=dict)  # failing inputs, by pipeline
    examples: list[Failure] = field(default_factory=list)  # for a new fault: its shrunk failures
    failures: list[Failure] = field(default_factory=list)  # for a new fault: all failures, before shrinking

    def count(self, failure: Failure) -> None:
        name = failure.claim.pipeline.name
        self.failure_count_by_pipeline[name] = self.failure_count_by_pipeline.get(name, 0) + 1
        if not self.entry:
            self.failures.append(failure)


class Triage:
    def __init__(self, cell_ledger: CellLedger, trials: Trials, options: Options, cell: Result) -> None:
        self._cell = cell
        self._cell_ledger = cell_ledger
        self._excluded: set[Entry] = set()
        self._trials = trials
        self._options = options
        self.known: dict[Entry, Fault] = {}
        self.new: list[Fault] = []
        self._symptoms: list[tuple[Symptom, Fault]] = []  # one for each shrunk failure of a new fault
        self._shrunk: dict[Hashable, list[Fault]] = defaultdict(list)

    def exclude_ledger_entry(self, entry: Entry) -> None:
        self._excluded.add(entry)

    def _ledger_entries_for_claim(self, claim: Claim) -> list[Entry]:
        """The ledger entries that apply to this claim's type of input and to its pipeline."""
        entries = self._cell_ledger.entries_for_claim(claim.label)
        return [
            entry
            for entry in entries
            if entry not in self._excluded and entry.applies_to_pipeline(claim.pipeline.name)
        ]

    def _entry_matches_failure(self, entry: Entry, failure: Failure) -> bool:
        # An entry's max_error was measured on a twin, so it does not apply to real weights.
        stated_limit = None if self._options.real_weights else entry.max_error
        limit = stated_limit or math.inf
        if not stated_limit and entry in self.known and (first_error := self.known[entry].example.size):
            limit = max(DEFAULT_MAX_KNOWN_LOGIT_ERROR, MAX_LOGIT_ERROR_GROWTH_FACTOR * first_error)
        return failure.status is Status.FAIL and entry.matches(failure) and failure.size <= limit

    def _entry_fully_explains_failure(self, entry: Entry, failure: Failure) -> bool:
        """Whether the entry matches, and its signature needs no shrinking or can remove its trigger.

        Such a signature would already have explained a failure that had no other cause. So a failure that is
        still being shrunk must not be reduced to this one.
        """
        conclusive = (
            entry.signature.matches_without_shrinking
            or entry.signature.without_trigger(failure.input) != failure.input
        )
        return conclusive and self._entry_matches_failure(entry, failure)

    def add_failures(self, failures: list[Failure], source: Source) -> bool:
        """Classify one batch of one claim's failures. Returns whether any of them is a new FAIL."""
        has_new_failure = False
        pending = self._failures_not_explained_by_ledger(failures)
        if not isinstance(source, Sweep | Given):
            pending.sort(key=lambda failure: len(repr(failure.input)))
        pending.reverse()
        while pending:
            failure = pending.pop()
            shrunk = self._shrunk[
                failure.claim.label, failure.claim.pipeline, source, failure.kind, failure.status
            ]
            if len(shrunk) >= source.max_failures_reported:
                shrunk[0].count(failure)
                if (
                    isinstance(source, Sweep | Given)
                    and len(shrunk[0].examples) < MAX_EXAMPLES_KEPT_PER_FAULT
                ):
                    shrunk[0].examples.append(failure)
                continue
            minimal = self._failure_on_ledger_example(failure) or self._shrink_failing_input(failure, source)
            matching = (
                entry
                for entry in self._ledger_entries_for_claim(minimal.claim)
                if self._entry_matches_failure(entry, minimal)
            )
            entry = next(matching, None)
            if entry is None:
                fault = self._find_or_add_fault(minimal)
                fault.count(failure)
                fault.examples.append(minimal)
                shrunk.append(fault)
                has_new_failure |= failure.status is Status.FAIL
            elif entry in self.known:
                self.known[entry].count(failure)
            else:
                self.known[entry] = Fault(minimal, entry)
                # Queue the failure again: it may contain a second fault besides the one it shrank to.
                pending = self._failures_not_explained_by_ledger([*pending, failure])
                self.known[entry].failure_count_by_pipeline.setdefault(failure.claim.pipeline.name, 1)
        return has_new_failure

    def _failure_on_ledger_example(self, failure: Failure) -> Failure | None:
        """Avoids shrinking where calls are slow: if a ledger entry matches, run that entry's own input."""
        claim = failure.claim
        for entry in self._ledger_entries_for_claim(claim) if claim.pipeline.loaded.load.memoize else []:
            if entry.claim != claim.label or undeclared_option_error(entry.input, claim.pipeline.functions):
                continue
            if entry not in self.known and self._entry_fully_explains_failure(entry, failure):
                for pinned in self._trials.failures(claim, [entry.input]):
                    if self._entry_matches_failure(entry, pinned):
                        return pinned
        return None

    def _find_or_add_fault(self, minimal: Failure) -> Fault:
        """Faults of different claims stay separate, since an entry names its claims. Reports merge them."""
        symptom = symptom_of(self._cell, finding_from_failure(minimal, self._cell))
        matching = (
            fault
            for other, fault in self._symptoms
            if symptom.is_same_fault(other)
            and fault.example.status is minimal.status
            and (fault.example.claim.label == minimal.claim.label or fault.example.input == minimal.input)
        )
        fault = next(matching, None)
        if fault is None:
            self.new.append(fault := Fault(minimal))
        self._symptoms.append((symptom, fault))
        return fault

    def _failures_not_explained_by_ledger(self, failures: list[Failure]) -> list[Failure]:
        """Remove each known fault's trigger and run the input again. Returns the failures that remain."""
        unexplained: list[Failure] = []
        while failures:
            cleaned = []
            for failure in failures:
                fault, input = self._match_known_fault(failure)
                if fault is None:
                    unexplained.append(failure)
                    continue
                fault.count(failure)
                if input != failure.input:
                    cleaned.append(input)
            failures = (
                self._trials.failures(failures[0].claim.original_claim, without_duplicates(cleaned))
                if cleaned
                else []
            )
        return unexplained

    def _match_known_fault(self, failure: Failure) -> tuple[Fault | None, Any]:
        """A known fault, already seen in this cell, that may cause this failure; and the input without it."""
        input = failure.input
        cleaned = {
            entry: entry.signature.without_trigger(input)
            for entry in self._ledger_entries_for_claim(failure.claim)
        }
        seen = [entry for entry in self.known if entry in cleaned and failure.status is Status.FAIL]
        for entry in seen:
            if self._entry_matches_failure(entry, failure):
                return self.known[entry], cleaned[entry]
        if any(entry.input == input and self._entry_matches_failure(entry, failure) for entry in cleaned):
            return None, input  # it is the example of an entry that has not been seen yet
        # An input that triggers two faults matches neither signature. Once one trigger is removed, the other
        # signature must match.
        if sum(variant != input for variant in cleaned.values()) > 1:
            for entry in seen:
                same_exception = _exception_type(failure) == _exception_type(self.known[entry].example)
                if cleaned[entry] != input and same_exception:
                    return self.known[entry], cleaned[entry]
        return None, input

    def _shrink_failing_input(self, failure: Failure, source: Source) -> Failure:
        smallest, max_restarts = failure, self._trials.restarts + MAX_CRASHES_PER_SHRINK
        # Deleting text can create a known fault's trigger, and a new fault must not shrink into that one.
        entries = self._ledger_entries_for_claim(failure.claim)
        untriggered = [
            entry for entry in entries if entry.signature.without_trigger(failure.input) == failure.input
        ]

        def first_failing(candidates: list[Any]) -> Any:
            nonlocal smallest
            candidates = [
                candidate
                for candidate in candidates
                if all(entry.signature.without_trigger(candidate) == candidate for entry in untriggered)
            ]
            # Try candidates one at a time if each failure costs a worker restart.
            batches = [[candidate] for candidate in candidates] if failure.kind == "crash" else [candidates]
            for batch in batches:
                if self._trials.restarts >= max_restarts:
                    break
                for found in self._trials.failures(failure.claim, batch):
                    same_kind = (found.kind, found.status) == (failure.kind, failure.status)
                    if same_kind and not any(
                        self._entry_fully_explains_failure(entry, found)
                        for entry in entries
                        if entry in self.known
                    ):
                        smallest = found
                        return found.input
            return None

        if failure.kind == "hang":
            return failure
        value = source.shrink(failure.input, first_failing, self._options)
        if value == smallest.input:
            return smallest
        return next(iter(self._trials.failures(failure.claim, [value])), smallest)


def _exception_type(failure: Failure) -> str | None:
    return failure.raised.type if failure.raised else None
