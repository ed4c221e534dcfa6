"""Tests a real server from startup to repro bundle, and the ledger signatures for server faults."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import support
from folders.quirks import write_sentencepiece_only_model

from llm_conformance.adapters.roles import Files
from llm_conformance.adapters.shared.launcher import is_responding
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.harness.ledger.signatures import signature_classes_by_name
from llm_conformance.suites.shared.server.echo import CANNOT_ECHO, MeasuredPromptEcho
from llm_conformance.suites.shared.server.endpoints import working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.responses import echoed_prompt


def llama_servers():
    children = psutil.Process().children(recursive=True)
    return [
        child for child in children if child.name() == "llama-server" and "scripted.gguf" in child.cmdline()
    ]


def test_llama_server_stop_faults_are_found_and_reproduced_by_the_shell_scripts(tmp_path):
    with support.session(no_known=True, protocols=("chat", "completions"), out=tmp_path) as session:
        result = support.judge(session, "phi3", "llama.cpp", "serve.stop")
        program = session.runtime("llama.cpp").environment.program
        [server] = llama_servers()
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        home = Path(server.cwd())
    support.wait_for(lambda: not home.exists())
    support.wait_for(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)

    found = {finding.ways[0]: finding for finding in result.findings if finding.status == "fail"}
    assert {pipeline: (finding.kind, finding.reproduced) for pipeline, finding in found.items()} == {
        "chat(stream=True)": ("drops text", True),
        "completions": ("adds text", True),
    }

    finding = found["completions"]
    bundle = tmp_path / finding.repro
    subprocess.run([sys.executable, bundle / "make_model.py", *finding.repro_arguments], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environ = os.environ | {
        "PORT": str(port),
        "PATH": f"{program.parent}:{os.defpath}",
        "TMPDIR": str(tmp_path),
    }
    with subprocess.Popen(["sh", bundle / "serve.sh"], env=environ) as process:
        try:
            support.wait_for(lambda: is_responding({"url": f"http://127.0.0.1:{port}/v1"}))
            curl = subprocess.run(["sh", bundle / "request.sh"], env=environ, capture_output=True, text=True)
        finally:
            process.kill()
    assert f'"text":"{finding.actual[0]}"' in curl.stdout


def test_the_scripted_command_overwrites_nothing(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    done = support.command("scripted", "llama32", "--out", tmp_path)
    assert (done.returncode, "already holds another config.json" in done.stderr) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.fixture(scope="module")
def llama32():
    return resolve_model_argument("llama32")


@pytest.mark.parametrize(
    ("name", "stop", "expected", "matching_output", "other_output"),
    [
        ("stop_kept", ["ttp"], "A online h", "A online https", "A online https others"),
        ("stop_as_tokens", ["ttp"], "A online h", "A online hs others", "A online"),
        ("stop_as_tokens", [" https"], "A online", None, "A online others"),
        ("stop_start_lost", ["rs#"], "A online https others", "A online https othe", "A online"),
        ("stop_start_lost", ["s#"], "A online https others", "A online", "A"),
        ("stop_as_string", " https", "A online", "A online https others", "A online https"),
        ("stop_as_string", [" https"], "A online", None, "A online https others"),
    ],
)
def test_a_stop_signature_matches_only_its_own_fault(
    llama32, name, stop, expected, matching_output, other_output
):
    signature = signature_classes_by_name()[name]().for_model(llama32)
    script = {"ids": [32, 2930, 3788, 3885, 128009], "stop": stop, "max_tokens": 7}
    assert not signature.matches(script, [[expected, "stop"]], [other_output, "stop"])
    assert not signature.matches(script, [[expected, "stop"]], "ServerError: HTTP 500")
    assert not matching_output or signature.matches(script, [[expected, "stop"]], [matching_output, "stop"])
    assert (signature.without_trigger(script) != script) == bool(matching_output)


@pytest.mark.parametrize(
    ("which", "ids", "expected", "matching_output", "other_output"),
    [
        ("last", [2930, 164], "A online\ufffd", "A online", "A"),
        ("last", [164, 2930], "A\ufffd online", None, "A"),
        ("any", [164, 2930, 3788], "A\ufffd online https", "A https", "A online"),
        ("any", [164, 27, 2930, 3788], "A\ufffd< online https", "A https", "A"),
    ],
)
def test_held_back_matches_only_the_loss_of_buffered_tokens(
    llama32, which, ids, expected, matching_output, other_output
):
    signature = signature_classes_by_name()["held_back"](which).for_model(llama32)
    assert not signature.matches(ids, expected, other_output)
    assert not matching_output or signature.matches(ids, expected, matching_output)


def test_a_run_of_byte_tokens_is_buffered_as_a_whole(tmp_path):
    """tokenizers decodes the whole run as U+FFFD if any byte in it is invalid."""
    write_sentencepiece_only_model(tmp_path / "model", "mistral")
    signature = signature_classes_by_name()["held_back"]().for_model(
        resolve_model_argument(str(tmp_path / "model"))
    )
    ids = [771 + byte for byte in b"A\xce\xc2\xa6"]
    assert signature.matches(ids, "A\ufffd\xa6", "A")
    assert not signature.matches(ids, "A\ufffd\xa6", "")


def test_a_prompt_is_not_echoed_if_a_server_would_stop_at_the_repeated_words(llama32):
    """Small ids have the same high bits, so their echo repeats one word."""
    words, low = control_words_of(llama32), list(range(1, 32))
    assert not words.can_echo(low)
    assert words.can_echo([*low[:15], 2930, *low[15:]])


def expected_and_echoed_prompt(session, name, chat):
    model = session.model(name)
    server = open_server(session.runtime("llama.cpp"), model, small=False)
    files = session.runtime("files").open(model, Files)
    [endpoint] = working_endpoints(server, files, mock.MagicMock(options=session.options), ["chat"])
    echo = MeasuredPromptEcho(endpoint, files)
    return echo.expected_prompts(chat), echo.pipeline(echoed_prompt)(chat)


def test_an_echo_has_room_for_whitespace_that_the_server_does_not_trim(session):
    """If it lost the prompt's start, llama.cpp's listed fault of `trim` would look like a new one."""
    chat = [{"role": "user", "content": "\u2004" * 8}]
    [expected, *_], actual = expected_and_echoed_prompt(session, "llama32", chat)
    assert len(actual) > len(expected) + 8
    assert actual[:4] == expected[:4]


def test_a_prompt_that_the_server_makes_too_long_to_echo_is_not_judged(session):
    """llama.cpp keeps the line breaks that Phi-3 strips, which adds four tokens to each message."""
    turn = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c d"}]
    [expected, *_], actual = expected_and_echoed_prompt(session, "phi3", [*turn * 3, turn[0]])
    assert (actual[0], len(actual) > len(expected) + 20) == (expected[0], True)
    assert expected_and_echoed_prompt(session, "phi3", [*turn * 7, turn[0]])[0] == CANNOT_ECHO
