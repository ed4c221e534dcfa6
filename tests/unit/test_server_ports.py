"""The ports of the servers that we start."""

import socket
import subprocess

import pytest

from llm_conformance.adapters.http_protocols.transport import fetch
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


def test_a_closed_port_is_explained_by_the_exit_status_of_its_server(only_port):
    with subprocess.Popen(["sh", "-c", "exit 3"]) as process:
        server = {"url": f"http://127.0.0.1:{only_port}", "process": process}
    with pytest.raises(ConnectionError, match="exited with status 3"):
        fetch(server, "/models")
