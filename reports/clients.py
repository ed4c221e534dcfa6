"""Whether each kind of client works on a server: a chat client with tools, Responses, and Messages."""

from collections import defaultdict
from dataclasses import dataclass

from llm_conformance.reports.results import Finding, Result, Severity, Status, runtime_label

CLIENT_BY_PROTOCOL = {"chat": "Chat with tools", "responses": "Responses", "messages": "Messages"}
# What every session of an agent depends on, in the order in which a request meets it. A medium fault in
# these breaks the client, as does a high one in the properties after them.
ESSENTIAL_CLAIMS = (
    *("chat", "chat length", "prompt's length with tools", "prompt's length with a call"),
    *("accepted by the SDK", "plain answer", "plain call"),
)
OTHER_PROPERTIES = ("serve.prompt", "tools.prompt", "serve.text", "tools.parse")
SETUP_NOTE_MARKER = "for tool calls, "  # a note that has these words names what the server needed


@dataclass(frozen=True)
class ClientVerdict:
    runtime: str
    model: str
    client: str
    status: str  # "works", "breaks", "no route", "no tool calls" or "not judged"
    detail: str = ""  # the first thing that breaks, or why there is no verdict


def client_verdicts(results: list[Result]) -> list[ClientVerdict]:
    """For each model on each server on which both serve.text and tools.parse were run."""
    by_server: dict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for result in results:
        by_server[runtime_label(result), result.model][result.property] = result
    return [
        ClientVerdict(runtime, model, client, *_verdict(cells, protocol))
        for (runtime, model), cells in by_server.items()
        if "tools.parse" in cells and "serve.text" in cells and cells["serve.text"].protocols
        for protocol, client in CLIENT_BY_PROTOCOL.items()
        if protocol in cells["serve.text"].protocols or _lacks_route(cells, protocol)
    ]


def _lacks_route(cells: dict[str, Result], protocol: str) -> bool:
    outcomes = cells["serve.text"].outcomes
    return bool(outcomes and f"{protocol}-route" in outcomes.left_out)


def _verdict(cells: dict[str, Result], protocol: str) -> tuple[str, str]:
    if _lacks_route(cells, protocol):
        return "no route", ""
    parsing = cells["tools.parse"]
    setup = [note.partition(": ")[2] for note in parsing.notes if SETUP_NOTE_MARKER in note]
    faults = [
        (rank, finding)
        for property in OTHER_PROPERTIES
        for finding in (cells[property].findings if property in cells else [])
        if _goes_through(finding, protocol)
        and finding.claim != "unusable tools"
        and (rank := _breaking_rank(finding)) is not None
    ]
    if faults:
        return "breaks", min(faults, key=lambda pair: pair[0])[1].headline
    if protocol not in parsing.protocols:
        return "no tool calls" if parsing.status is Status.UNSUPPORTED else "not judged", parsing.reason
    if errors := [
        cells[id].reason for id in OTHER_PROPERTIES if id in cells and cells[id].status is Status.ERROR
    ]:
        return "not judged", errors[0]
    return "works", " ".join(setup)


def _goes_through(finding: Finding, protocol: str) -> bool:
    return any(way.partition("(")[0] == protocol for way in finding.ways)


def _breaking_rank(finding: Finding) -> int | None:
    if finding.status is Status.WARN or finding.severity is Severity.LOW:
        return None
    if finding.claim in ESSENTIAL_CLAIMS:
        return ESSENTIAL_CLAIMS.index(finding.claim)
    return len(ESSENTIAL_CLAIMS) if finding.severity is Severity.HIGH else None
