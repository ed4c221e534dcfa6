"""What a property states its claims to. Counting, shrinking and the ledger happen behind it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.harness.claim import NO_CLAIM, Claim, Failure
from llm_conformance.harness.inputs import foreign_option
from llm_conformance.harness.ledger import Entry, Listed
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Given, Source
from llm_conformance.harness.search.triage import Triage
from llm_conformance.harness.search.trial import Trials, tally
from llm_conformance.harness.workers.pipeline import Pipeline


@dataclass(frozen=True)
class Pin:
    """One stored input of one claim."""

    claim: str
    input: Any
    pipeline: str | None = None  # its name. None: every one of the claim


class Check:
    def __init__(
        self,
        options: Options,
        run_cache: RunCache,
        listed: Listed,
        remembered: list[Pin],
        only: Pin | None = None,
    ) -> None:
        """Pinned and `remembered` inputs run before the search. With `only`, nothing else runs."""
        self.options = options
        self.trials = Trials(options, run_cache)
        self.triage = Triage(listed, self.trials, options)
        self.cases = 0
        self.notes: list[str] = []
        self.skipped: list[str] = []
        self.errors: list[str] = []
        self.accepted: Collection[str] = ()  # the properties that fail in the baseline
        self._claims: list[Claim] = []
        self._listed = listed
        self._remembered = remembered
        self._only = only
        self._pin_failed: dict[Entry, bool] = {}

    @property
    def effort(self) -> Effort:
        return self.options.effort

    def that(
        self,
        label: str,
        pipelines: Pipeline | Iterable[Pipeline],
        expected: Pipeline | Callable[[Any], Any],
        *sources: Source,
        **details: Any,
    ) -> bool:
        """Claim that each pipeline gives `expected(x)` for every x of the sources. Returns whether it held.

        `details` are the further fields of Claim.
        """
        pipelines = [pipelines] if isinstance(pipelines, Pipeline) else pipelines
        if "essence" in details:  # its released name
            details["oracle_input"] = details.pop("essence")
        held = [self._search(Claim(label, pipeline, expected, **details), sources) for pipeline in pipelines]
        return all(held)

    def control(
        self,
        label: str,
        pipeline: Pipeline,
        expected: Pipeline | Callable[[Any], Any],
        input: Any,
        **details: Any,
    ) -> bool:
        """A claim on one input, on which others rest. Holding, it is no case: it alone makes no `pass`.

        Its failure is a finding, unless the adapter lists that as a gap of the tested release.
        """
        claim = Claim(label, pipeline, expected, **details)
        self._search(claim, [])
        [verdict] = self.trials.judge(claim, [input])
        if verdict is None or verdict is NO_CLAIM:
            return verdict is None
        try:
            if claim.explain and not verdict.raised:
                pipeline.loaded.runtime.release.raise_if_listed(claim.explain(verdict))
        except Unsupported as reason:
            self.skip(str(reason))
        else:
            self.cases += 1
            self.triage.take([verdict], Given([]))
        return False

    def blocked_by(self, property: str, reason: str, claim: str | None = None) -> None:
        """A fault that another property reports is in the way. That is green only if it is a known one."""
        if self._listed.has(property, claim) or property in self.accepted:
            self.skip(f"{reason} (see {property})")
        else:
            self.errors.append(f"{reason} (see {property})")

    def is_listed(self, property: str) -> bool:
        """Whether the ledger has a fault of that property, for this model and runtime."""
        return self._listed.has(property)

    def note(self, text: str) -> None:
        """Tell the reader something about how the cell was judged."""
        self.notes.append(text)

    def skip(self, reason: str) -> None:
        """Say why a part of the property is not judged. If no part is, the cell is `unsupported`."""
        self.skipped.append(reason)

    def siblings(self, failure: Failure) -> list[Claim]:
        """The same claim, as it was stated of the pipelines that take this failure's input."""
        return [c for c in self._claims if c.label == failure.claim.label and _takes(c, failure.input)]

    @property
    def stale(self) -> list[Entry]:
        return [e for e, failed in self._pin_failed.items() if not failed and e not in self.triage.known]

    def _search(self, claim: Claim, sources: Iterable[Source]) -> bool:
        self._claims.append(claim)
        self.notes += claim.pipeline.loaded.load.notes
        pins = [self._only] if self._only else self._remembered
        inputs = [
            pin.input
            for pin in pins
            if pin.claim == claim.label and pin.pipeline in (None, claim.pipeline.name)
        ]
        stored = Given([each for each in inputs if _takes(claim, each)])
        if self._only:
            sources = []
        held = self._try_pinned(claim)
        for source in [stored, *sources] if stored.inputs else sources:
            for cases, failures in self.trials.search(claim, source):
                self.cases += cases
                held &= not failures
                if self.triage.take(failures, source) and claim.stop_at_first:
                    return False
        return held

    def _try_pinned(self, claim: Claim) -> bool:
        held = True
        for entry in [] if self._only else self._listed.pinned:
            own = (
                entry.claim == claim.label
                and entry.covers(claim.pipeline.name)
                and _takes(claim, entry.input)
            )
            if own and entry not in self.triage.known:
                cases, failures = tally(self.trials.judge(claim, [entry.input]))
                if cases:
                    self.cases += cases
                    self._pin_failed[entry] = self._pin_failed.get(entry, False) or bool(failures)
                    self._weigh(entry, failures)
                    self.triage.take(failures, Given([]))
                    held &= not failures
        return held

    def _weigh(self, entry: Entry, failures: list[Failure]) -> None:
        """On a seeded twin a fault has one size. With another, something else has gone wrong in its place."""
        for failure in failures:
            if change := self._listed.change_in(entry, failure):
                self.triage.withdraw(entry)
                self.note(change)


def _takes(claim: Claim, input: Any) -> bool:
    """The options of a stored input may be those of another operation."""
    return not foreign_option(input, claim.pipeline.functions)
