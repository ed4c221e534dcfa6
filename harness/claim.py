"""One statement that a property makes about a runtime, and an input on which it does not hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.outcomes import Held, NotJudged
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.faults import size_of
from llm_conformance.reports.parting import is_ids, parting, spelled
from llm_conformance.reports.results import Status


def same(actual: Any, expected: Any) -> bool:
    return actual == expected


def returns(actual: Any, expected: Any) -> bool:
    return True  # an exception fails every claim


def a_result(_: Any) -> str:
    return "a result"


class ClaimOptions(TypedDict, total=False):
    """What a claim can carry besides its calls and its oracle."""

    # Compares (actual, expected); by default for equality. A repro script holds its source, so it must be a
    # plain function, or a functools.partial of one with keywords.
    relation: Callable[[Any, Any], Any]
    # Whether (input, actual, expected) is right all the same, because the model's files permit the
    # difference. It runs only in the harness, where the relation is false, and never on an exception.
    allows: Callable[[Any, Any, Any], bool]
    # Whether a failure is only a warning: allowed, but hazardous.
    warn: bool | Callable[["Failure"], Any]
    # Why a mismatch proves nothing, if it does not. For what is too costly to find out for every input.
    excuse: Callable[["Failure"], NotJudged | None]
    # Removes from an input what makes no difference to an `expected` pipeline, which then runs less often.
    oracle_input: Callable[[Any], Any] | None
    stop_at_first: bool  # for claims that are costly once they fail

    # The finding's summary. Called only on what is reported, so it may run further calls.
    explain: Callable[["Failure"], str]
    # (expected, actual) as small JSON values, for outputs that are not. Never called on an exception.
    show: Callable[["Failure"], tuple[Any, Any]]
    # What a repro script prints of (actual, expected), where the two cannot be read side by side.
    printed: Callable[[Any, Any], str]
    # Names the symptom of a wrong output that is not a text, in a few words. Never called on an exception.
    kind: Callable[["Failure"], str]
    # The edits that correct a fault of the files, where it has one right answer.
    fix: Callable[["Failure"], dict[str, Any] | None] | None


@dataclass(frozen=True)
class Claim:
    """For every input x: `relation(pipeline(x), expected(x))`. ClaimOptions describes the optional fields."""

    label: str  # names the claim within its property, for the ledger and for stored cases
    pipeline: Pipeline
    expected: Pipeline | Callable[[Any], Any]
    relation: Callable[[Any, Any], Any] = same
    allows: Callable[[Any, Any, Any], bool] | None = None
    warn: bool | Callable[["Failure"], Any] = False
    excuse: Callable[["Failure"], NotJudged | None] | None = None
    oracle_input: Callable[[Any], Any] | None = None
    stop_at_first: bool = False
    explain: Callable[["Failure"], str] | None = None
    show: Callable[["Failure"], tuple[Any, Any]] | None = None
    printed: Callable[[Any, Any], str] | None = None
    kind: Callable[["Failure"], str] | None = None
    fix: Callable[["Failure"], dict[str, Any] | None] | None = None
    serves: "Claim | None" = None  # the claim whose oracle this one is about

    def holds(self, input: Any, actual: Any, expected: Any) -> bool:
        if isinstance(actual, Raised):
            return False
        return bool(self.relation(actual, expected) or (self.allows and self.allows(input, actual, expected)))

    @property
    def stated(self) -> "Claim":
        """The claim as the property stated it."""
        return self.serves or self

    @cached_property
    def oracle_runs(self) -> "Claim":
        """Where the oracle is the runtime too, its failing is a fault like any other."""
        assert isinstance(self.expected, Pipeline)
        return Claim(
            self.label, self.expected, a_result, returns, warn=self.warn, excuse=self.excuse, serves=self
        )


@dataclass(frozen=True)
class Failure:
    """A case on which a claim does not hold. `kind` is its symptom."""

    claim: Claim
    input: Any
    expected: Any
    actual: Any

    @property
    def raised(self) -> Raised | None:
        return self.actual if isinstance(self.actual, Raised) else None

    @cached_property
    def status(self) -> Status:
        warn = self.claim.warn
        return Status.WARN if (warn(self) if callable(warn) else warn) else Status.FAIL

    @cached_property
    def size(self) -> float:
        return size_of(self.shown[1])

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


Outcome = Held | Failure | NotJudged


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
