"""The Check of one cell: runs its claims, counts their outcomes, and hands their failures to triage."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from llm_conformance.adapters.errors import CannotJudge, DeclaredAbsent, Lacks, Unsupported
from llm_conformance.harness.claim import Claim, ClaimOptions, Failure
from llm_conformance.harness.inputs import foreign_option
from llm_conformance.harness.ledger import Entry, Listed
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.outcomes import HELD, NotJudged
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Given, Source
from llm_conformance.harness.search.tally import Tally
from llm_conformance.harness.search.triage import Triage
from llm_conformance.harness.search.trial import Trial, Trials, failures_in
from llm_conformance.harness.workers.gaps import Release
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.results import Result

NOT_APPLICABLE = "not-applicable"  # the reason id of a part that the model or the adapter has no use for


@dataclass(frozen=True)
class Pin:
    """One stored input of one claim."""

    claim: str
    input: Any
    pipeline: str | None = None  # its name. None: every one of the claim


class Block(NamedTuple):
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
        release: Callable[[], Release],
        listed: Listed,
        remembered: list[Pin],
        only: Pin | None = None,
    ) -> None:
        """Pinned and `remembered` inputs run before the search. With `only`, nothing else runs."""
        self.options = options
        self.trials = Trials(options, run_cache)
        self.triage = Triage(listed, self.trials, options, cell)
        self.tally = Tally()
        self.sample: list[tuple[Claim, Trial]] = []  # for a later run to compare with
        self.left_out: list[NotJudged] = []  # whole claims or sources, whose cases are not counted
        self.blocks: list[Block] = []
        self.notes: list[str] = []
        self.errors: list[str] = []
        self.retried: list[Pin] = []  # the remembered inputs that were judged again
        self._claims: list[Claim] = []
        self._release = release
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
        **options: Unpack[ClaimOptions],
    ) -> bool:
        held = True
        for pipeline in [pipelines] if isinstance(pipelines, Pipeline) else pipelines:
            claim = Claim(label, pipeline, expected, **options)
            self._try_stored(claim)
            held &= self._search(claim, [] if self._only else sources)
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
        self._try_stored(claim)
        [outcome] = self.trials.judge(claim, [input])
        self.sample.append((claim, Trial(input, outcome)))
        if isinstance(outcome, NotJudged):
            self.left_out.append(outcome)
        elif isinstance(outcome, Failure):
            if capability and not outcome.raised and self._release().declared(capability):
                self.lacks(capability)
            else:
                self.report(outcome)
        return outcome == HELD

    def blocked_by(self, property: str, reason: str, claim: str | None = None) -> None:
        self.blocks.append(Block(property, reason, claim))

    def lacks(self, capability: str) -> None:
        with self.part():
            raise Lacks(capability)

    def skip(self, reason: str) -> None:
        self.left_out.append(NotJudged(NOT_APPLICABLE, reason))

    @contextmanager
    def part(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except (Unsupported, CannotJudge) as raised:
            error = (
                self._release().lacking(raised.capability, raised.detail)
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

    def report(self, failure: Failure) -> None:
        """A failure that no search found."""
        self.tally.count(failure)
        self.triage.take([failure], Given([]))

    def siblings(self, failure: Failure) -> list[Claim]:
        """The same claim, as it was stated of the pipelines that take this failure's input."""
        return [c for c in self._claims if c.label == failure.claim.label and _takes(c, failure.input)]

    @property
    def stale(self) -> list[Entry]:
        return [e for e, failed in self._pin_failed.items() if not failed and e not in self.triage.known]

    def _search(self, claim: Claim, sources: Iterable[Source]) -> bool:
        failed_before = self.tally.failed
        for source in sources:
            tally, stop = Tally(), False
            for trials in self.trials.search(claim, source):
                for trial in trials:
                    tally.count(trial.outcome, trial.cases)
                self.sample += [(claim, trial) for trial in trials if trial.sampled]
                is_new = self.triage.take(failures_in(trial.outcome for trial in trials), source)
                if stop := is_new and claim.stop_at_first:
                    break
            # A source that has no oracle for this model, or needs an absent capability, is left out whole.
            if not tally.judged and all(reason.cause != "runtime" for reason in tally.not_judged):
                self.left_out += tally.not_judged
            else:
                self.tally.add(tally)
            if stop:
                break
        return self.tally.failed == failed_before

    def _try_stored(self, claim: Claim) -> None:
        """Runs the inputs of ledger entries and of earlier nights, or the one that is replayed."""
        self._claims.append(claim)
        self.notes += claim.pipeline.loaded.load.notes
        for entry in [] if self._only else self._listed.pinned:
            own = entry.claim == claim.label and entry.covers(claim.pipeline.name)
            if own and _takes(claim, entry.input) and entry not in self.triage.known:
                self._try_pinned(claim, entry)
        for pin in [self._only] if self._only else self._remembered:
            own = pin.claim == claim.label and pin.pipeline in (None, claim.pipeline.name)
            if own and _takes(claim, pin.input):
                before = self.tally.judged
                self._search(claim, [Given([pin.input])])
                if self.tally.judged > before:
                    self.retried.append(pin)

    def _try_pinned(self, claim: Claim, entry: Entry) -> None:
        [outcome] = self.trials.judge(claim, [entry.input])
        if isinstance(outcome, Failure):
            self._pin_failed[entry] = True
            # On a seeded twin a fault has one size. With another, something else has gone wrong too.
            if change := self._listed.change_in(entry, outcome):
                self.triage.withdraw(entry)
                self.note(change)
            self.report(outcome)
        elif outcome == HELD:
            self._pin_failed.setdefault(entry, False)
            self.tally.count(outcome)


def _takes(claim: Claim, input: Any) -> bool:
    """The options of a stored input may be those of another operation."""
    return not foreign_option(input, claim.pipeline.functions)
