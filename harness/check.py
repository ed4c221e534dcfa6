"""What a property states its claims to. Counting, shrinking and the ledger happen behind it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llm_conformance.harness.claim import Claim
from llm_conformance.harness.ledger import Entry
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.routes import Route
from llm_conformance.harness.sources import Given, Source
from llm_conformance.harness.spool import Spool
from llm_conformance.harness.triage import Triage
from llm_conformance.harness.trial import Trials, tally


@dataclass(frozen=True)
class Pin:
    """One stored input of one claim."""

    claim: str
    input: Any
    way: str | None = None  # None: every way


class Check:
    def __init__(
        self,
        options: Options,
        spool: Spool,
        entries: list[Entry],
        pinned: list[Entry],
        remembered: list[Pin],
        only: Pin | None = None,
    ) -> None:
        """`pinned` and `remembered` inputs run before the search. With `only`, nothing else runs."""
        self.options = options
        self.trials = Trials(options, spool)
        self.triage = Triage(entries, self.trials, options)
        self.cases = 0
        self.notes: list[str] = []
        self.skipped: list[str] = []
        self._pinned = pinned
        self._remembered = remembered
        self._only = only
        self._pin_failed: dict[Entry, bool] = {}

    @property
    def effort(self) -> Effort:
        return self.options.effort

    def that(
        self,
        label: str,
        ways: Route | Iterable[Route],
        expected: Route | Callable[[Any], Any],
        *sources: Source,
        **details: Any,
    ) -> bool:
        """Claim that each way gives `expected(x)` for every x of the sources. Returns whether it held.

        `details` are the further fields of Claim.
        """
        routes = [ways] if isinstance(ways, Route) else ways
        held = [self._search(Claim(label, route, expected, **details), sources) for route in routes]
        return all(held)

    def note(self, text: str) -> None:
        """Tell the reader something about how the cell was judged."""
        self.notes.append(text)

    def skip(self, reason: str) -> None:
        """Say why a part of the property is not judged. If no part is, the cell is `unsupported`."""
        self.skipped.append(reason)

    @property
    def stale(self) -> list[Entry]:
        return [e for e, failed in self._pin_failed.items() if not failed and e not in self.triage.known]

    def _search(self, claim: Claim, sources: Iterable[Source]) -> bool:
        self.notes += claim.route.subject.load.notes
        pins = [self._only] if self._only else self._remembered
        way = claim.route.name
        stored = Given([pin.input for pin in pins if pin.claim == claim.label and pin.way in (None, way)])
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
        for entry in self._pinned:
            if (
                entry.claim == claim.label
                and entry.covers(claim.route.name)
                and entry not in self.triage.known
            ):
                cases, failures = tally(self.trials.judge(claim, [entry.input]))
                if cases:
                    self.cases += cases
                    self._pin_failed[entry] = self._pin_failed.get(entry, False) or bool(failures)
                    self.triage.take(failures, Given([]))
                    held &= not failures
        return held
