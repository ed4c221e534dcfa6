"""The content of results.json."""

import builtins
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

from llm_conformance.reports.text import first_sentence

FILES = "files"  # the runtime of the cells that judge a model's files alone
# The start of the note that replaces the status `fixed` while the runtime has other failures. It is stored.
FIX_WITHHELD_NOTE = "No fix is claimed"


class Status(StrEnum):
    """In order of precedence: a cell takes the first that applies."""

    FAIL = "fail"
    ERROR = "error"
    KNOWN = "known"
    FIXED = "fixed"
    WARN = "warn"
    PASS = "pass"
    MISSING = "missing"
    UNSUPPORTED = "unsupported"

    @property
    def judged(self) -> bool:
        return self not in (Status.ERROR, Status.MISSING, Status.UNSUPPORTED)


class Severity(StrEnum):
    """From the worst to the mildest. `severity.py` derives it from a finding."""

    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


@dataclass
class Finding:
    summary: str
    input: Any
    expected: Any
    actual: Any
    repro: str | None = None  # the bundle's folder, relative to the folder of results.json
    status: Status = Status.FAIL  # fail, known or warn
    severity: Severity = Severity.MEDIUM
    kind: str = ""  # the symptom, such as "drops text", "raises KeyError" or "crash"
    claim: str = ""  # the label of the property's check that failed
    ways: list[str] = field(default_factory=list)  # the pipelines that fail; the repro runs the first
    count: int = 1  # how many inputs failed in the same way
    known: dict[str, Any] | None = None  # the ledger entry's id, reason, upstream, stance and basis
    pieces: dict[str, str] = field(default_factory=dict)  # the text of each token id above
    reproduced: bool | None = None  # whether repro.py showed the fault; None: it was not run
    repro_arguments: list[str] = field(default_factory=list)  # for repro.py, on the machine of the run
    repro_note: str = ""  # why there is no bundle, or why its script did not reproduce
    call: str = ""  # the runtime's own function or route
    effect: str = ""  # why it matters, unless the summary says so
    narrowed: list[str] = field(default_factory=list)  # what experiments showed about its cause
    marks: list[str] = field(default_factory=list)  # its symptom, in terms that do not depend on the seed
    # The size of the failure on each of a sample of the cases, by their ids. Infinity is "inf" once stored.
    failing: dict[str, float | str] = field(default_factory=dict)
    in_baseline: bool = False
    entry: str = ""  # a suggested ledger entry for it, as TOML
    fix: dict[str, Any] | None = None  # the `edits` that --fix makes, and what that `assumes`

    @property
    def description(self) -> str:
        """The ledger entry's description, which names the cause, or else the summary."""
        return self.known["reason"] if self.known else self.summary

    @property
    def headline(self) -> str:
        return first_sentence(self.description)

    @property
    def is_exception(self) -> bool:
        """Whether the call raised, crashed or hung. `actual` is then the error message."""
        return self.kind.startswith(("raises", "crash", "hang"))


@dataclass
class Outcomes:
    """How the cases of a cell ended."""

    held: int = 0
    failed: int = 0
    not_judged: dict[str, int] = field(default_factory=dict)  # by the id of the reason
    left_out: list[str] = field(default_factory=list)  # the reason ids of claims that were not run at all

    def __add__(self, other: "Outcomes") -> "Outcomes":
        not_judged = Counter(self.not_judged) + Counter(other.not_judged)
        left_out = list(dict.fromkeys(self.left_out + other.left_out))
        return Outcomes(self.held + other.held, self.failed + other.failed, dict(not_judged), left_out)


@dataclass
class Result:
    """One cell of the matrix."""

    model: str
    runtime: str
    runtime_version: str | None
    property: str
    status: Status
    cases: int = 0
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""  # why the cell, or a part of it, was not judged
    notes: list[str] = field(default_factory=list)  # stand-ins and documented limits
    stale: list[str] = field(default_factory=list)  # ledger entries whose pinned input passed
    model_revision: str | None = None  # the commit of a hub model
    # The ids of the sampled cases that held. Stored only if the cell has a finding that is in no ledger.
    held_inputs: list[str] = field(default_factory=list)
    protocols: list[str] = field(default_factory=list)  # those of a server through which cases were judged
    measurements: list[str] = field(default_factory=list)  # figures that are shown even if the cell passes
    usage: dict[str, int] = field(default_factory=dict)  # the requests and tokens that a real model cost
    outcomes: Outcomes | None = None  # None: nothing ran, or the file is from a release that did not count

    @builtins.property  # the field `property` hides the decorator
    def main_finding(self) -> Finding | None:
        """The most severe of the findings that give the cell its status."""
        findings = [finding for finding in self.findings if finding.status is self.status]
        return next(iter(by_severity(findings)), None)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Result":
        status = Status(data["status"])
        default_status = status if status in (Status.KNOWN, Status.WARN) else Status.FAIL
        findings = [
            _build(
                Finding,
                found,
                status=Status(found.get("status", default_status)),
                severity=Severity(found.get("severity", Severity.MEDIUM)),
            )
            for found in data["findings"]
        ]
        outcomes = _build(Outcomes, data["outcomes"]) if data.get("outcomes") else None
        return _build(cls, data, status=status, findings=findings, outcomes=outcomes)


@dataclass
class Run:
    results: list[Result] = field(default_factory=list)
    rules: dict[str, str] = field(default_factory=dict)  # each property's rule
    settings: dict[str, Any] = field(default_factory=dict)  # effort, seed, platform and the like
    partial: bool = False
    unread: list[str] = field(default_factory=list)  # models whose tokenizer a whole run never judged

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Run":
        return _build(cls, data, results=[Result.from_json(each) for each in data["results"]])


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity.rank)


def runtime_label(result: Result) -> str:
    """The runtime's name and version. The pseudo-runtime `files` has no version."""
    return (
        result.runtime
        if result.runtime == FILES
        else f"{result.runtime} {result.runtime_version or ''}".strip()
    )


def stance_of(finding: Finding) -> str:
    """Whether upstream regards a known fault as a bug or as intended, with the evidence for that."""
    known = finding.known or {}
    return ": ".join(filter(None, [known.get("stance"), known.get("basis")]))


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index)


def totals(results: list[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in Status if counts[status]) or "no results"


def _build(cls: Any, data: dict[str, Any], **parsed: Any) -> Any:
    """Builds a dataclass from JSON, ignoring keys that a later release has added."""
    names = [declared.name for declared in fields(cls)]
    return cls(**{name: data[name] for name in names if name in data} | parsed)
