"""One statement that a property makes about a runtime, and an input on which it does not hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.parting import is_ids, parting, spelled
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
    # What a repro script prints of (actual, expected), where the two cannot be read side by side.
    printed: Callable[[Any, Any], str] | None = field(default=None, kw_only=True)
    # Tells apart wrong outputs that are no texts, in a few words. Never called on a Raised.
    kind: Callable[["Failure"], str] | None = None
    # Whether a breach, looked at again, is outside the claim: for what is too costly to know of every input.
    void: Callable[["Failure"], bool] | None = None
    # The edits that mend a fault of the files, where it has one right answer.
    fix: Callable[["Failure"], dict[str, Any] | None] | None = None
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
        values = self.claim.show(self) if self.claim.show else (self.expected, self.actual)
        expected, actual = (each.tolist() if hasattr(each, "tolist") else each for each in values)
        return expected, actual


def kind_of_change(expected: str, actual: str) -> str:
    if is_within(actual, expected):
        return "drops text"
    return "adds text" if is_within(expected, actual) else "changes text"


def is_within(part: str, whole: str) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)


def pieces_of(failure: Failure, values: list[Any]) -> dict[str, str]:
    """The text of each id in those of the values that are id lists."""
    loaded = failure.claim.pipeline.loaded
    ids = [id for value in values if is_ids(value) for id in value] if loaded.kind.has_vocabulary else []
    try:
        return {str(id): vocabulary_of(loaded.model).show(id) for id in ids}
    except (Unsupported, ModelError):
        return {}


def plain_summary(failure: Failure) -> str:
    """What was called, on what, what came back, and what was right."""
    input, (expected, actual) = failure.input, failure.shown
    pieces = pieces_of(failure, [input, expected, actual])
    call, on = failure.claim.pipeline.call, f" on {spelled(input, pieces)}" * (input is not None)
    call += "," * (", then " in call)
    right = spelled(expected, pieces)
    if raised := failure.raised:
        what = {"crash": "kills the process", "hang": "does not return"}.get(raised.type, failure.kind)
        should = f" It should give {right}." * (expected not in (None, a_result(input)))
        message = raised.message.partition("\n")[0][:200].rstrip(".")
        return f"{call} {what}{on}{f': {message}' * bool(message)}.{should}"
    if parts := parting(expected, actual, pieces):
        what = "gives other ids than it should" if failure.kind == "differs" else failure.kind
        return f"{call} {what}{on}. {parts}"
    return f"{call} gives {spelled(actual, pieces)}{on}, and should give {right}."
