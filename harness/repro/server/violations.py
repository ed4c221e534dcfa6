"""How a script shows each violation of the protocol that the shared client reports."""

from typing import Any

from llm_conformance.adapters.http_protocols import protocol_name_of
from llm_conformance.adapters.values import Body

# By the client's wording: a label, an expression over the variables in reading.py, and its correct value.
Check = tuple[str, str, Any]
CALL_IDS = '{piece.get("id") for piece in pieces} - {None, ""}'
CALL_INDEXES = 'dict.fromkeys(piece.get("index") for piece in pieces)'
RESPONSE_VIOLATION_CHECKS: dict[str, Check] = {
    "its role is not assistant": ("role", 'choice["message"].get("role")', "assistant"),
    "its choice's index is not 0": ("index", 'choice.get("index")', 0),
    "a call has no id of its own": ("calls without their own id", f"len(pieces) - len({CALL_IDS})", 0),
    "a call's type is not function": (
        "wrong types",
        '[piece.get("type") for piece in pieces if piece.get("type") != "function"]',
        [],
    ),
}
STREAM_VIOLATION_CHECKS: dict[str, Check] = {
    "it does not end with one [DONE]": (
        "events from [DONE] on",
        'events[events.index("[DONE]"):] if "[DONE]" in events else []',
        ["[DONE]"],
    ),
    "its chunks have different ids": ("different ids", 'len({str(chunk.get("id")) for chunk in chunks})', 1),
    "a choice has no text": (
        "choices without text",
        '[choice for choice in choices if "text" not in choice]',
        [],
    ),
    "finish_reason does not come once": ("finish reasons", "len(reasons)", 1),
    "a choice's index is not 0": ("indexes", 'list({choice.get("index") for choice in choices})', [0]),
    "a chunk has no list of choices": (
        "chunks without choices",
        '[chunk for chunk in chunks if not isinstance(chunk.get("choices"), list)]',
        [],
    ),
    "its role is not assistant": (
        "wrong roles",
        'list({choice["delta"].get("role") for choice in choices} - {"assistant", None, ""})',
        [],
    ),
    "a call has no id of its own": (
        "calls without their own id",
        f"max(len({CALL_INDEXES}) - len({CALL_IDS}), 0)",
        0,
    ),
    "a call's id changes between chunks": ("extra ids", f"max(len({CALL_IDS}) - len({CALL_INDEXES}), 0)", 0),
    "the calls' indexes do not count from 0": (
        "wrong indexes",
        f"[index for position, index in enumerate({CALL_INDEXES}) if index != position]",
        [],
    ),
    "a call's type is not function": (
        "wrong types",
        'list({piece.get("type") for piece in pieces} - {"function", None, ""})',
        [],
    ),
}


ADDED_INDEXES = (
    '[event.get("output_index") for event in events if event["type"] == "response.output_item.added"]'
)
BLOCK_INDEXES = '[event["index"] for event in events if event["type"] == "content_block_{}"]'
# For Responses and Messages, streamed or not.
EVENT_VIOLATION_CHECKS: dict[str, Check] = {
    "an item's event has no output_index": ("items without output_index", f"{ADDED_INDEXES}.count(None)", 0),
    "an event has no sequence_number": (
        "events without sequence_number",
        'sum("sequence_number" not in event for event in events)',
        0,
    ),
    "its sequence numbers do not rise": (
        "sequence numbers out of order",
        '[b["sequence_number"] for a, b in zip(events, events[1:]) if b["sequence_number"] <= '
        'a["sequence_number"]]',
        [],
    ),
    "the items' indexes do not count from 0": (
        "wrong indexes",
        f"[index for position, index in enumerate({ADDED_INDEXES}) if index != position]",
        [],
    ),
    "an event belongs to an item that was not added": (
        "indexes that were never added",
        f'sorted({{event["output_index"] for event in events if "output_index" in event}} - '
        f"set({ADDED_INDEXES}))",
        [],
    ),
    "the blocks' indexes do not count from 0": (
        "wrong indexes",
        f"[index for position, index in enumerate({BLOCK_INDEXES.format('start')}) if index != position]",
        [],
    ),
    "a block is never stopped": (
        "blocks without a stop",
        f"sorted(set({BLOCK_INDEXES.format('start')}) - set({BLOCK_INDEXES.format('stop')}))",
        [],
    ),
    "its final content is not a list": ("type of output", 'type(response["output"]).__name__', "list"),
    "its content is not a list": ("type of content", 'type(message["content"]).__name__', "list"),
}


def first_check(violations: list[str], request: Body) -> Check | None:
    checks = STREAM_VIOLATION_CHECKS if request.get("stream") else RESPONSE_VIOLATION_CHECKS
    if protocol_name_of(request) in ("responses", "messages"):
        checks = EVENT_VIOLATION_CHECKS
    return next((checks[violation] for violation in violations if violation in checks), None)
