"""The content of results.json."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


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


@dataclass
class Finding:
    summary: str
    input: Any
    expected: Any
    actual: Any
    repro: str | None = None  # the bundle's folder, relative to the folder of results.json
    status: Status = Status.FAIL  # fail, known or warn
    kind: str = ""
    claim: str = ""  # which part of the property
    ways: list[str] = field(default_factory=list)  # the calls that show it; the repro makes the first
    count: int = 1  # how many inputs failed in this manner
    known: dict[str, Any] | None = None  # the ledger entry's id, reason and upstream
    pieces: dict[str, str] = field(default_factory=dict)  # the text of each token id above
    reproduced: bool | None = None  # whether repro.py exited 1; None: it was not run
    repro_arguments: list[str] = field(default_factory=list)  # for repro.py, on the machine of the run
    repro_note: str = ""  # why there is no bundle, or why its script did not reproduce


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

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Result":
        findings = [Finding(**found | {"status": Status(found["status"])}) for found in data["findings"]]
        return cls(**data | {"status": Status(data["status"]), "findings": findings})


@dataclass
class Run:
    results: list[Result] = field(default_factory=list)
    rules: dict[str, str] = field(default_factory=dict)  # each property's rule
    settings: dict[str, Any] = field(default_factory=dict)  # effort, seed, platform and the like
    partial: bool = False
