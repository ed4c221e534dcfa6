"""Servers that start at the same time must not get the same port."""

import socket

import pytest

from llm_conformance.adapters.shared import launcher


@pytest.fixture
def only_port(monkeypatch):
    with launcher.lock_free_port() as lock:
        port = lock.getsockname()[1]
    monkeypatch.setattr(launcher, "SERVER_PORTS", range(port, port + 1))
    return port


def test_a_port_is_taken_before_its_server_listens(only_port):
    with launcher.lock_free_port():
        with pytest.raises(RuntimeError, match="no port"):
            launcher.lock_free_port()
        socket.create_server(("127.0.0.1", only_port)).close()  # the lock does not hinder the server
    with launcher.lock_free_port() as lock:
        assert lock.getsockname()[1] == only_port


def test_a_port_that_another_program_listens_on_is_not_chosen(only_port):
    with socket.create_server(("127.0.0.1", only_port)), pytest.raises(RuntimeError, match="no port"):
        launcher.lock_free_port()
