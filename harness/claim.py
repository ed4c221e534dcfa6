"""One statement that a property makes about a runtime, and an input on which it does not hold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.outcomes import CasePassed, NotJudged
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.differences import (
    describe_first_difference,
    describe_nested_difference,
    format_value_briefly,
    is_token_id_list,
)
from llm_conformance.reports.faults import error_magnitude
from llm_conformance.reports.results import Status


def equals_expected(actual: Any, expected: Any) -> bool:
    return actual == expected


def returns_without_raising(actual: Any, expected: Any) -> bool:
    return True  # an exception fails every claim


def expect_any_result(_: Any) -> str:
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
    # Returns a reason if a mismatch proves nothing. For checks that are too costly to make on every input.
    excuse: Callable[["Failure"], NotJudged | None]
    # Strips the parts of an input that an `expected` pipeline ignores, so that its results can be reused.
    oracle_input: Callable[[Any], Any] | None
    stop_at_first: bool  # for claims that are costly once they fail

    # The finding's summary. Called only on what is reported, so it may run further calls.
    explain: Callable[["Failure"], str]
    # (expected, actual) as small JSON values, for outputs that are not. Never called on an exception.
    show: Callable[["Failure"], tuple[Any, Any]]
    # Every valid output, if `show` gives only the closest. A known fault may start from any of them.
    valid_outputs: Callable[["Failure"], list[Any]]
    # What a repro script prints for (actual, expected), if the raw values are not readable.
    printed: Callable[[Any, Any], str]
    # Names the symptom of a wrong output that is not a text, in a few words. Never called on an exception.
    kind: Callable[["Failure"], str]
    # The edits that correct a fault in the model's files, if there is exactly one right correction.
    fix: Callable[["Failure"], dict[str, Any] | None] | None


@dataclass(frozen=True)
class Claim:
    """For every input x: `relation(pipeline(x), expected(x))`. ClaimOptions describes the optional fields."""

    label: str  # names the claim within its property, for the ledger and for stored cases
    pipeline: Pipeline
    expected: Pipeline | Callable[[Any], Any]
    relation: Callable[[Any, Any], Any] = equals_expected
    allows: Callable[[Any, Any, Any], bool] | None = None
    warn: bool | Callable[["Failure"], Any] = False
    excuse: Callable[["Failure"], NotJudged | None] | None = None
    oracle_input: Callable[[Any], Any] | None = None
    stop_at_first: bool = False
    explain: Callable[["Failure"], str] | None = None
    show: Callable[["Failure"], tuple[Any, Any]] | None = None
    valid_outputs: Callable[["Failure"], list[Any]] | None = None
    printed: Callable[[Any, Any], str] | None = None
    kind: Callable[["Failure"], str] | None = None
    fix: Callable[["Failure"], dict[str, Any] | None] | None = None
    derived_from_claim: "Claim | None" = None  # set by reference_does_not_raise_claim

    def holds(self, input: Any, actual: Any, expected: Any) -> bool:
        if isinstance(actual, Raised):
            return False
        return bool(self.relation(actual, expected) or (self.allows and self.allows(input, actual, expected)))

    @property
    def original_claim(self) -> "Claim":
        """The claim as the property stated it."""
        return self.derived_from_claim or self

    @cached_property
    def reference_does_not_raise_claim(self) -> "Claim":
        """If the runtime also computes the expected value: the claim that doing so does not raise."""
        assert isinstance(self.expected, Pipeline)
        return Claim(
            self.label,
            self.expected,
            expect_any_result,
            returns_without_raising,
            warn=self.warn,
            excuse=self.excuse,
            derived_from_claim=self,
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
        return error_magnitude(self.reported_values[1])

    @cached_property
    def kind(self) -> str:
        """Failures of one kind are reported together, and shrinking keeps the kind."""
        if self.raised:
            return (
                self.raised.type
                if self.raised.type in Raised.CRASH_AND_HANG_TYPES
                else f"raises {self.raised.type}"
            )
        if self.claim.kind:
            return self.claim.kind(self)
        texts = isinstance(self.actual, str) and isinstance(self.expected, str)
        return classify_text_change(self.expected, self.actual) if texts else "differs"

    @cached_property
    def reported_values(self) -> tuple[Any, Any]:
        """(expected, actual), as reports and ledger signatures see them."""
        if self.raised:
            computed = isinstance(self.claim.expected, Pipeline) and self.claim.show
            return "a result" if computed else self.expected, str(self.raised)
        values = self.claim.show(self) if self.claim.show else (self.expected, self.actual)
        expected, actual = (each.tolist() if hasattr(each, "tolist") else each for each in values)
        return expected, actual

    @property
    def valid_outputs(self) -> list[Any]:
        """What a ledger signature may compare the actual output with."""
        if self.claim.valid_outputs and not self.raised:
            return self.claim.valid_outputs(self)
        return [self.reported_values[0]]


CaseOutcome = CasePassed | Failure | NotJudged


def classify_text_change(expected: str, actual: str) -> str:
    if is_subsequence(actual, expected):
        return "drops text"
    return "adds text" if is_subsequence(expected, actual) else "changes text"


def is_subsequence(part: Iterable[Any], whole: Iterable[Any]) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)


def token_texts_by_id(failure: Failure, values: list[Any]) -> dict[str, str]:
    """The text of each token id, for the values that are id lists."""
    loaded = failure.claim.pipeline.loaded
    ids = (
        [id for value in values if is_token_id_list(value) for id in value]
        if loaded.kind.has_vocabulary
        else []
    )
    try:
        return {str(id): vocabulary_of(loaded.model).token_text(id) for id in ids}
    except (Unsupported, ModelError):
        return {}


def default_failure_summary(failure: Failure) -> str:
    """The default summary: the call, its input, and how its result differs from the expected one."""
    input, (expected, actual) = failure.input, failure.reported_values
    pieces = token_texts_by_id(failure, [input, expected, actual])
    call = failure.claim.pipeline.call
    if ", then " in call:
        call += ","
    on_input = "" if input is None else f" on {format_value_briefly(input, pieces)}"
    if raised := failure.raised:
        verb = {"crash": "kills the process", "hang": "does not return"}.get(raised.type, failure.kind)
        message = raised.message.partition("\n")[0][:200].rstrip(".")
        summary = f"{call} {verb}{on_input}: {message}." if message else f"{call} {verb}{on_input}."
        if expected not in (None, expect_any_result(input)):
            summary += f" It should return {format_value_briefly(expected, pieces)}."
        return summary
    if difference := describe_first_difference(expected, actual, pieces):
        verb = "returns the wrong ids" if failure.kind == "differs" else failure.kind
        return f"{call} {verb}{on_input}. {difference}"
    if not is_token_id_list(expected) and (difference := describe_nested_difference(expected, actual)):
        return f"{call} returns a wrong result{on_input}. {difference}"
    got, wanted = format_value_briefly(actual, pieces), format_value_briefly(expected, pieces)
    return f"{call} returns {got}{on_input}, but should return {wanted}."
