"""Our client assembles a Messages stream as the official SDK does."""

import json

from llm_conformance.adapters.http_protocols import messages


def test_a_block_that_starts_twice_keeps_its_text_and_violates_the_protocol():
    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    first, second = (
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for text in ("x ", "<")
    )
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}}
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in (start, first, start, second, end))
    reply = messages.parse_stream(stream, "text/event-stream")
    assert reply["text"] == "x <"
    assert "the blocks' indexes do not count from 0" in reply["flaws"]
