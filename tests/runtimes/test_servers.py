"""A real server from its start to a bundle, and the signatures of servers' faults."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import support
from folders.quirks import only_sentencepiece

from llm_conformance.adapters.shared.launcher import answers
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.scripted.words import words_of
from llm_conformance.harness.ledger.signatures import signatures


def llama_servers():
    children = psutil.Process().children(recursive=True)
    return [each for each in children if each.name() == "llama-server" and "scripted.gguf" in each.cmdline()]


def test_the_search_finds_llama_servers_stops_and_the_shell_scripts_repeat_them(tmp_path):
    with support.session(no_known=True, out=tmp_path) as session:
        result = support.judge(session, "phi3", "llama.cpp", "serve.stop")
        program = session.runtime("llama.cpp").environment.program
        [server] = llama_servers()
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        home = Path(server.cwd())
    support.wait_for(lambda: not home.exists())
    support.wait_for(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)

    found = {each.ways[0]: each for each in result.findings if each.status == "fail"}
    assert {way: (each.kind, each.reproduced) for way, each in found.items()} == {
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
            support.wait_for(lambda: answers({"url": f"http://127.0.0.1:{port}/v1"}))
            curl = subprocess.run(["sh", bundle / "request.sh"], env=environ, capture_output=True, text=True)
        finally:
            process.kill()
    assert f'"text":"{finding.actual[0]}"' in curl.stdout


def test_scripted_overwrites_nothing(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    done = support.command("scripted", "llama32", "--out", tmp_path)
    assert (done.returncode, "already holds another config.json" in done.stderr) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.fixture(scope="module")
def llama32():
    return resolve("llama32")


@pytest.mark.parametrize(
    ("name", "stop", "right", "its_own", "another"),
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
def test_a_signature_takes_its_own_fault_and_no_other(llama32, name, stop, right, its_own, another):
    signature = signatures()[name]().for_model(llama32)
    script = {"ids": [32, 2930, 3788, 3885, 128009], "stop": stop, "max_tokens": 7}
    assert not signature.matches(script, [[right, "stop"]], [another, "stop"])
    assert not signature.matches(script, [[right, "stop"]], "ServerError: HTTP 500")
    assert not its_own or signature.matches(script, [[right, "stop"]], [its_own, "stop"])
    assert (signature.without(script) != script) == bool(its_own)


@pytest.mark.parametrize(
    ("which", "ids", "right", "its_own", "another"),
    [
        ("last", [2930, 164], "A online\ufffd", "A online", "A"),
        ("last", [164, 2930], "A\ufffd online", None, "A"),
        ("any", [164, 2930, 3788], "A\ufffd online https", "A https", "A online"),
        ("any", [164, 27, 2930, 3788], "A\ufffd< online https", "A https", "A"),
    ],
)
def test_held_back_takes_only_the_loss_of_what_was_held(llama32, which, ids, right, its_own, another):
    signature = signatures()["held_back"](which).for_model(llama32)
    assert not signature.matches(ids, right, another)
    assert not its_own or signature.matches(ids, right, its_own)


def test_a_run_of_byte_tokens_is_held_back_as_a_whole(tmp_path):
    """tokenizers gives U+FFFD for all of such a run if any of it is broken."""
    only_sentencepiece(tmp_path / "model", "mistral")
    signature = signatures()["held_back"]().for_model(resolve(str(tmp_path / "model")))
    ids = [771 + byte for byte in b"A\xce\xc2\xa6"]
    assert signature.matches(ids, "A\ufffd\xa6", "A")
    assert not signature.matches(ids, "A\ufffd\xa6", "")


def test_no_prompt_is_spelled_whose_words_a_server_would_cut_off_as_repeats(llama32):
    """Low ids share their high half."""
    words, low = words_of(llama32), list(range(1, 32))
    assert not words.can_spell(low)
    assert words.can_spell([*low[:15], 2930, *low[15:]])
