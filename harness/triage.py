"""Turns a cell's failing inputs into findings: shrinks them, and sets apart what the ledger knows."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.harness.claim import Failure
from llm_conformance.harness.ledger import Entry
from llm_conformance.harness.options import Options
from llm_conformance.harness.sources import Given, Sequences, Source, Sweep, unique
from llm_conformance.harness.trial import Trials, tally
from llm_conformance.reports.results import Status

CRASHES_PER_SHRINK = 4


@dataclass
class Fault:
    """Failures that are reported as one finding."""

    example: Failure
    entry: Entry | None = None
    counts: dict[str, int] = field(default_factory=dict)  # failing inputs, by way

    def count(self, failure: Failure) -> None:
        way = failure.claim.route.name
        self.counts[way] = self.counts.get(way, 0) + 1


class Triage:
    def __init__(self, entries: list[Entry], trials: Trials, options: Options) -> None:
        self._entries = entries
        self._trials = trials
        self._options = options
        self.known: dict[Entry, Fault] = {}
        self.new: list[Fault] = []
        self._marked: dict[Hashable, Fault] = {}
        self._shrunk: dict[Hashable, list[Fault]] = defaultdict(list)

    def take(self, failures: list[Failure], source: Source) -> bool:
        """Sort one batch of one claim's failures. Returns whether any is a new FAIL."""
        failed = False
        pending = self._without_known(failures, source)
        if not isinstance(source, Sweep | Given):
            pending.sort(key=lambda failure: len(repr(failure.input)))
        pending.reverse()
        while pending:
            failure = pending.pop()
            shrunk = self._shrunk[
                failure.claim.label, failure.claim.route, source, failure.kind, failure.status
            ]
            if len(shrunk) >= source.reports:
                shrunk[0].count(failure)
                continue
            small = self._as_pinned(failure) or self._shrink(failure, source)
            entry = next((entry for entry in self._entries if _matches(entry, small)), None)
            if entry is None:
                fault = self._fault_like(small, source)
                fault.count(failure)
                shrunk.append(fault)
                failed |= failure.status is Status.FAIL
            elif entry in self.known:
                self.known[entry].count(failure)
            else:
                self.known[entry] = Fault(small, entry)
                # The failure goes back in: it may hold a second fault besides the one it shrank to.
                pending = self._without_known([*pending, failure], source)
                self.known[entry].counts.setdefault(failure.claim.route.name, 1)
        return failed

    def _as_pinned(self, failure: Failure) -> Failure | None:
        """Shrinking on a twin is slow. What looks like a listed fault is tried on that entry's own input."""
        claim = failure.claim
        for entry in self._entries if claim.route.subject.kind == "twin" else []:
            if entry.claim == claim.label and entry not in self.known and _triggers(entry, failure):
                for pinned in tally(self._trials.judge(claim, [entry.input]))[1]:
                    if _matches(entry, pinned):
                        return pinned
        return None

    def _fault_like(self, small: Failure, source: Source) -> Fault:
        marks = _marks(small, source)
        fault = next((self._marked[mark] for mark in marks if mark in self._marked), None)
        if fault is None:
            self.new.append(fault := Fault(small))
        self._marked |= dict.fromkeys(marks, fault)
        return fault

    def _without_known(self, failures: list[Failure], source: Source) -> list[Failure]:
        """Take each known trigger out and run again. What still fails is returned, in that form."""
        rest: list[Failure] = []
        while failures:
            cleaned = []
            for failure in failures:
                fault, input = self._explain(failure, source)
                if fault is None:
                    rest.append(failure)
                elif input == failure.input:
                    fault.count(failure)
                else:
                    fault.count(failure)
                    cleaned.append(input)
            failures = tally(self._trials.judge(failures[0].claim, unique(cleaned)))[1]
        return rest

    def _explain(self, failure: Failure, source: Source) -> tuple[Fault | None, Any]:
        """A fault already met that may be behind this failure, and the input without its trigger."""
        way, input = failure.claim.route.name, failure.input
        cleaned = {entry: entry.signature.without(input) for entry in self._entries if entry.covers(way)}
        # An input that may mix faults matches no signature, so holding a trigger is enough to run it again.
        mixed = isinstance(source, Sequences) or sum(each != input for each in cleaned.values()) > 1
        for entry, fault in self.known.items():
            if entry in cleaned and failure.status is Status.FAIL:
                alike = _exception(failure) == _exception(fault.example)
                if _matches(entry, failure) or (mixed and alike and cleaned[entry] != input):
                    return fault, cleaned[entry]
        return None, input

    def _shrink(self, failure: Failure, source: Source) -> Failure:
        smallest, limit = failure, self._trials.restarts + CRASHES_PER_SHRINK
        # Deleting can create a known trigger, and the new fault must not shrink into the old one.
        absent = [entry for entry in self._entries if entry.signature.without(failure.input) == failure.input]

        def first_failing(candidates: list[Any]) -> Any:
            nonlocal smallest
            candidates = [c for c in candidates if all(entry.signature.without(c) == c for entry in absent)]
            # One at a time where each failure costs a restart.
            for batch in [[each] for each in candidates] if failure.kind == "crash" else [candidates]:
                if self._trials.restarts >= limit:
                    break
                for found in tally(self._trials.judge(failure.claim, batch))[1]:
                    alike = (found.kind, found.status) == (failure.kind, failure.status)
                    if alike and not any(_triggers(entry, found) for entry in self.known):
                        smallest = found
                        return found.input
            return None

        if failure.kind == "hang":
            return failure
        value = source.shrink(failure.input, first_failing, self._options)
        if value == smallest.input:
            return smallest
        return next(iter(tally(self._trials.judge(failure.claim, [value]))[1]), smallest)


def _matches(entry: Entry, failure: Failure) -> bool:
    return (
        failure.status is Status.FAIL
        and entry.covers(failure.claim.route.name)
        and entry.signature.matches(failure.input, *failure.shown)
    )


def _triggers(entry: Entry, failure: Failure) -> bool:
    """Had the failure being shrunk been just this fault, taking the trigger out would have settled it."""
    return entry.signature.without(failure.input) != failure.input and _matches(entry, failure)


def _exception(failure: Failure) -> str | None:
    return failure.raised.type if failure.raised else None


def _marks(failure: Failure, source: Source) -> list[Hashable]:
    """Minimal failures that share a mark look like one fault, though other calls or sources found them."""
    input, shape = failure.input, list[Hashable]([failure.claim.route.name])
    if isinstance(source, Given):
        shape.append(json.dumps(input))
    elif isinstance(input, str):
        shape.append(frozenset((c.isascii(), c.isspace() or unicodedata.category(c)[0]) for c in input))
    elif isinstance(input, list) and all(isinstance(item, int) for item in input):
        shape.append(min(len(input), 3))
    manner = (failure.claim.label, failure.kind, failure.status)
    return [(failure.status, repr((input, failure.shown))), (manner, json.dumps(input)), (manner, *shape)]
