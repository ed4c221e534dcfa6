"""Groups the findings that one fault gives across properties, operations and models."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from llm_conformance.reports.parting import comparable, is_ids, middles
from llm_conformance.reports.results import FILES, Finding, Result, Status

ONE_CACHE = ("cache.prefix", "cache.history")  # which feed a cache in the same manner


@dataclass(frozen=True, eq=False)
class Sighting:
    result: Result
    finding: Finding
    anchor: str  # the same in the next run's page


@dataclass(frozen=True)
class Cause:
    sightings: list[Sighting]  # the plainest first

    @property
    def result(self) -> Result:
        return self.sightings[0].result

    @property
    def finding(self) -> Finding:
        return self.sightings[0].finding

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(each.result.property for each in self.sightings))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(each.result.model for each in self.sightings))


def cell_anchor(result: Result) -> str:
    """It has no version, so that a link outlasts an upgrade."""
    return f"{re.sub(r'[^A-Za-z0-9.]', '-', f'{result.runtime}-{result.property}')}-{_digest(result.model)}"


def causes(results: list[Result]) -> list[Cause]:
    """New faults first, then warnings, then known faults."""
    groups: list[tuple[set[Hashable], list[Sighting]]] = []
    for sighting in _sightings(results):
        result, finding = sighting.result, sighting.finding
        place = result.runtime, result.runtime_version, finding.status
        signs: set[Hashable] = {(place, sign) for sign in _signs(result, finding)}
        first, *others = [group for group in groups if group[0] & signs] or [(set(), [])]
        if not first[1]:
            groups.append(first)
        for other in others:
            groups.remove(other)
            first[0].update(other[0])
            first[1].extend(other[1])
        first[0].update(signs)
        first[1].append(sighting)
    found = [Cause(sorted(members, key=_plainness)) for _, members in groups]
    return sorted(found, key=lambda each: [Status.FAIL, Status.WARN, Status.KNOWN].index(each.finding.status))


def _plainness(sighting: Sighting) -> tuple[bool, int]:
    return sighting.finding.reproduced is False, len(json.dumps(sighting.finding.input))


def _sightings(results: list[Result]) -> Iterator[Sighting]:
    taken: Counter[str] = Counter()
    for result in results:
        for finding in result.findings:
            anchor = f"{cell_anchor(result)}~{_digest(finding.claim, finding.kind)}"
            taken[anchor] += 1
            yield Sighting(result, finding, anchor + f"-{taken[anchor]}" * (taken[anchor] > 1))


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:6]


def _signs(result: Result, finding: Finding) -> Iterator[Hashable]:
    """Findings of one runtime that share any of these are taken for one fault."""
    if finding.known:
        yield "listed", finding.known["id"]
        return
    if result.runtime == FILES:  # each model has its own files to mend
        yield "words", result.model, finding.summary
        yield from [("fix", result.model, json.dumps(finding.fix["edits"]))] if finding.fix else []
        return
    yield "case", result.property, finding.claim, finding.kind, *finding.ways[:1], json.dumps(finding.input)
    if finding.kind.startswith("raises"):
        yield from (("raised", mark) for mark in finding.marks[:1])
    elif finding.kind not in ("crash", "hang") and comparable(finding.expected, finding.actual):
        if change := _change(finding):
            yield "change", change
    elif result.property in ONE_CACHE and finding.ways:
        yield "cache", result.model, finding.kind, re.sub(r"\w+(?=\(|$)", "", finding.ways[0])


def _change(finding: Finding) -> tuple[str, str] | None:
    """The characters that are lost and gained, be it in a text or in ids."""
    _, *parts = middles(finding.expected, finding.actual)
    if is_ids(finding.expected):
        if not all(str(id) in finding.pieces for part in parts for id in part):
            return None
        parts = ["".join(finding.pieces[str(id)] for id in part) for part in parts]
    # A token's text has its bad bytes as escapes.
    right, wrong = (Counter(re.sub(r"\\x[0-9a-f]{2}", "\ufffd", part)) for part in parts)
    lost, gained = "".join(sorted(right - wrong)), "".join(sorted(wrong - right))
    return (lost, gained) if lost or gained else (parts[0], parts[1])
