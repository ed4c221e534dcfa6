"""One statement that a property makes about a runtime, and an input on which it does not hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.results import Status

NO_CLAIM = ...  # from `expected`: the claim says nothing about this input, which is then not counted


def same(actual: Any, expected: Any) -> bool:
    return actual == expected


def returns(actual: Any, expected: Any) -> bool:
    return True  # an exception fails every claim


def a_result(_: Any) -> str:
    return "a result"


@dataclass(frozen=True)
class Claim:
    """For every input x: `relation(pipeline(x), expected(x))`."""

    label: str  # names the claim within its property, for the ledger and for stored cases
    pipeline: Pipeline
    expected: Pipeline | Callable[[Any], Any]
    # A plain function, or a functools.partial of one with keywords: a repro script holds its source.
    relation: Callable[[Any, Any], Any] = same
    # Decides whether a breach is a FAIL, a WARN, or after all a PASS.
    grade: Callable[["Failure"], Status] | None = None
    # The finding's summary. Called only on what is reported, so it may run further calls.
    explain: Callable[["Failure"], str] | None = None
    # (expected, actual) as small JSON values, for outputs that are not. Never called on a Raised.
    show: Callable[["Failure"], tuple[Any, Any]] | None = None
    # Tells apart wrong outputs that are no texts, in a few words. Never called on a Raised.
    kind: Callable[["Failure"], str] | None = None
    # Whether a breach, looked at again, is outside the claim: for what is too costly to know of every input.
    void: Callable[["Failure"], bool] | None = None
    stop_at_first: bool = False  # for claims that are costly once they fail
    # Takes from an input what makes no difference to an `expected` pipeline, which then runs less often.
    oracle_input: Callable[[Any], Any] | None = None
    serves: "Claim | None" = None  # the claim whose oracle this one is about

    @property
    def stated(self) -> "Claim":
        """The claim as the property stated it."""
        return self.serves or self

    @cached_property
    def oracle_runs(self) -> "Claim":
        """Where the oracle is the runtime too, its failing is a fault like any other."""
        assert isinstance(self.expected, Pipeline)
        return Claim(self.label, self.expected, a_result, returns, self.grade, serves=self)


@dataclass(frozen=True)
class Failure:
    claim: Claim
    input: Any
    expected: Any
    actual: Any

    @property
    def raised(self) -> Raised | None:
        return self.actual if isinstance(self.actual, Raised) else None

    @cached_property
    def status(self) -> Status:
        return self.claim.grade(self) if self.claim.grade else Status.FAIL

    @cached_property
    def kind(self) -> str:
        """Failures of one kind are reported together, and shrinking keeps the kind."""
        if self.raised:
            return self.raised.type if self.raised.type in Raised.FATAL else f"raises {self.raised.type}"
        if self.claim.kind:
            return self.claim.kind(self)
        texts = isinstance(self.actual, str) and isinstance(self.expected, str)
        return kind_of_change(self.expected, self.actual) if texts else "differs"

    @cached_property
    def shown(self) -> tuple[Any, Any]:
        """(expected, actual), as reports and ledger signatures see them."""
        if self.raised:
            computed = isinstance(self.claim.expected, Pipeline) and self.claim.show
            return "a result" if computed else self.expected, str(self.raised)
        return self.claim.show(self) if self.claim.show else (self.expected, self.actual)


def kind_of_change(expected: str, actual: str) -> str:
    if is_within(actual, expected):
        return "drops text"
    return "adds text" if is_within(expected, actual) else "changes text"


def is_within(part: str, whole: str) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)


def plain_summary(failure: Failure) -> str:
    what = {
        "crash": "kills the process",
        "hang": "does not return",
        "differs": "gives another result than expected",
    }.get(failure.kind, failure.kind)
    return f"{failure.claim.label.capitalize()}: {failure.claim.pipeline.name} {what}."
