"""A request that leaves a server stuck is reported once, and the next one gets a restarted server."""

import threading

import pytest
from fakes.openai_server import json_response, serve_locally

from llm_conformance.adapters.http_protocols import transport


def test_a_stuck_server_is_restarted_without_waiting_as_long_as_for_its_start(monkeypatch):
    monkeypatch.setattr(transport, "LOADED_TEST_MODEL_PROBE_SECONDS", 0.1)
    restarted = threading.Event()

    def respond(path, body, *_):
        return json_response({}, 500) if "breaks" in body else json_response(restarted.wait(20))

    with serve_locally(respond) as url:
        server = {"url": url, "model": "a", "probe_seconds": 60, "worked_at_start": True}
        server["restart"] = restarted.set
        with (
            pytest.raises(transport.ServerError, match="then it answers nothing"),
            transport.health_checks(server),
        ):
            transport.fetch(server, "/completions", {"breaks": True})
        with transport.health_checks(server):
            assert transport.fetch(server, "/completions", {"prompt": "a"})[1] == b"true"
