"""Turns a cell's failing inputs into findings: shrinks them, and sets apart what the ledger knows."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.inputs import foreign_option
from llm_conformance.harness.ledger import Entry, Listed
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.evidence import finding_of
from llm_conformance.harness.search.sources import Given, Source, Sweep, unique
from llm_conformance.harness.search.trial import Trials
from llm_conformance.reports.faults import Symptom, symptom_of
from llm_conformance.reports.results import Result, Status

CRASHES_PER_SHRINK = 4
MOST_EXAMPLES = 2000
# An entry that states no size takes errors up to this, or up to so many times that of its first match.
# Unrelated logits are some 5 deviations apart.
USUAL_ERROR, MOST_GROWTH = 20, 10


@dataclass
class Fault:
    """Failures that are reported as one finding."""

    example: Failure
    entry: Entry | None = None
    counts: dict[str, int] = field(default_factory=dict)  # failing inputs, by pipeline
    examples: list[Failure] = field(default_factory=list)  # of a new fault: those that are minimal
    failures: list[Failure] = field(default_factory=list)  # and all of them, as they were found

    def count(self, failure: Failure) -> None:
        name = failure.claim.pipeline.name
        self.counts[name] = self.counts.get(name, 0) + 1
        if not self.entry:
            self.failures.append(failure)


class Triage:
    def __init__(self, listed: Listed, trials: Trials, options: Options, cell: Result) -> None:
        self._cell = cell
        self._listed = listed
        self._withdrawn: set[Entry] = set()
        self._trials = trials
        self._options = options
        self.known: dict[Entry, Fault] = {}
        self.new: list[Fault] = []
        self._symptoms: list[tuple[Symptom, Fault]] = []  # of each minimal failure of a new fault
        self._shrunk: dict[Hashable, list[Fault]] = defaultdict(list)

    def withdraw(self, entry: Entry) -> None:
        self._withdrawn.add(entry)

    def _entries(self, claim: Claim) -> list[Entry]:
        """Those whose signature is written for this claim's inputs, and that cover its calls."""
        entries = self._listed.reading(claim.label)
        return [each for each in entries if each not in self._withdrawn and each.covers(claim.pipeline.name)]

    def _matches(self, entry: Entry, failure: Failure) -> bool:
        stated = None if self._options.real_weights else entry.max_error  # a twin's
        most = stated or math.inf
        if not stated and entry in self.known and (first := self.known[entry].example.size):
            most = max(USUAL_ERROR, MOST_GROWTH * first)
        return failure.status is Status.FAIL and entry.matches(failure) and failure.size <= most

    def _triggers(self, entry: Entry, failure: Failure) -> bool:
        """Had the failure being shrunk been just this fault, taking the trigger out would have settled it."""
        settled = entry.signature.exact or entry.signature.without(failure.input) != failure.input
        return settled and self._matches(entry, failure)

    def take(self, failures: list[Failure], source: Source) -> bool:
        """Sort one batch of one claim's failures. Returns whether any is a new FAIL."""
        failed = False
        pending = self._without_known(failures)
        if not isinstance(source, Sweep | Given):
            pending.sort(key=lambda failure: len(repr(failure.input)))
        pending.reverse()
        while pending:
            failure = pending.pop()
            shrunk = self._shrunk[
                failure.claim.label, failure.claim.pipeline, source, failure.kind, failure.status
            ]
            if len(shrunk) >= source.reports:
                shrunk[0].count(failure)
                if isinstance(source, Sweep | Given) and len(shrunk[0].examples) < MOST_EXAMPLES:
                    shrunk[0].examples.append(failure)
                continue
            small = self._as_pinned(failure) or self._shrink(failure, source)
            entry = next((each for each in self._entries(small.claim) if self._matches(each, small)), None)
            if entry is None:
                fault = self._fault_like(small)
                fault.count(failure)
                fault.examples.append(small)
                shrunk.append(fault)
                failed |= failure.status is Status.FAIL
            elif entry in self.known:
                self.known[entry].count(failure)
            else:
                self.known[entry] = Fault(small, entry)
                # The failure goes back in: it may hold a second fault besides the one it shrank to.
                pending = self._without_known([*pending, failure])
                self.known[entry].counts.setdefault(failure.claim.pipeline.name, 1)
        return failed

    def _as_pinned(self, failure: Failure) -> Failure | None:
        """Where calls are slow, what looks like a listed fault is tried on that entry's own input."""
        claim = failure.claim
        for entry in self._entries(claim) if claim.pipeline.loaded.load.memoize else []:
            fits = entry.claim == claim.label and not foreign_option(entry.input, claim.pipeline.functions)
            if fits and entry not in self.known and self._triggers(entry, failure):
                for pinned in self._trials.failures(claim, [entry.input]):
                    if self._matches(entry, pinned):
                        return pinned
        return None

    def _fault_like(self, small: Failure) -> Fault:
        """Each claim has its own findings, since a ledger entry names its claims. Reports join them."""
        symptom = symptom_of(self._cell, finding_of(small, self._cell))
        alike = (
            fault
            for other, fault in self._symptoms
            if symptom.same_fault(other)
            and fault.example.status is small.status
            and (fault.example.claim.label == small.claim.label or fault.example.input == small.input)
        )
        fault = next(alike, None)
        if fault is None:
            self.new.append(fault := Fault(small))
        self._symptoms.append((symptom, fault))
        return fault

    def _without_known(self, failures: list[Failure]) -> list[Failure]:
        """Take each known trigger out and run again. What still fails is returned, in that form."""
        rest: list[Failure] = []
        while failures:
            cleaned = []
            for failure in failures:
                fault, input = self._explain(failure)
                if fault is None:
                    rest.append(failure)
                elif input == failure.input:
                    fault.count(failure)
                else:
                    fault.count(failure)
                    cleaned.append(input)
            failures = self._trials.failures(failures[0].claim.stated, unique(cleaned)) if cleaned else []
        return rest

    def _explain(self, failure: Failure) -> tuple[Fault | None, Any]:
        """A fault already met that may be behind this failure, and the input without its trigger."""
        input = failure.input
        cleaned = {entry: entry.signature.without(input) for entry in self._entries(failure.claim)}
        met = [entry for entry in self.known if entry in cleaned and failure.status is Status.FAIL]
        for entry in met:
            if self._matches(entry, failure):
                return self.known[entry], cleaned[entry]
        # Two faults at once fit neither signature. With one trigger out, the other's must fit.
        if sum(each != input for each in cleaned.values()) > 1:
            for entry in met:
                if cleaned[entry] != input and _exception(failure) == _exception(self.known[entry].example):
                    return self.known[entry], cleaned[entry]
        return None, input

    def _shrink(self, failure: Failure, source: Source) -> Failure:
        smallest, limit = failure, self._trials.restarts + CRASHES_PER_SHRINK
        # Deleting can create a known trigger, and the new fault must not shrink into the old one.
        entries = self._entries(failure.claim)
        absent = [entry for entry in entries if entry.signature.without(failure.input) == failure.input]

        def first_failing(candidates: list[Any]) -> Any:
            nonlocal smallest
            candidates = [c for c in candidates if all(entry.signature.without(c) == c for entry in absent)]
            # One at a time where each failure costs a restart.
            for batch in [[each] for each in candidates] if failure.kind == "crash" else [candidates]:
                if self._trials.restarts >= limit:
                    break
                for found in self._trials.failures(failure.claim, batch):
                    alike = (found.kind, found.status) == (failure.kind, failure.status)
                    if alike and not any(
                        self._triggers(each, found) for each in entries if each in self.known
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


def _exception(failure: Failure) -> str | None:
    return failure.raised.type if failure.raised else None
