"""Work that is done once, or by another run gives the results that doing it afresh gives."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fakes.models import write_model
from support import command, judge, session, with_fake_runtime

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.llama_cpp import server
from llm_conformance.fixtures.oracle import JsonOracle
from llm_conformance.harness.search import drawing


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
    return tmp_path / "cache"


def encoding(model, **options):
    with session("tokenizer", **options) as fake:
        result = judge(fake, model, "fake", "agreement.encode")
    return result.status, result.cases, [finding.input for finding in result.findings]


def test_a_second_run_draws_no_input_and_asks_the_oracle_nothing(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model")
    first = encoding(model)
    monkeypatch.setattr(JsonOracle, "encode", None)
    monkeypatch.setattr(drawing, "draw", None)
    assert encoding(model) == first
    assert first[0] == "pass"
    assert encoding(model, seed=1)[0] == "error"


def test_answers_for_a_file_are_not_taken_for_its_edited_copy(tmp_path):
    model = write_model(tmp_path / "model")
    assert encoding(model)[0] == "pass"
    content = json.loads((model / "tokenizer.json").read_bytes())
    content["model"]["merges"].reverse()  # the same vocabulary, and other ids for a text
    (model / "tokenizer.json").write_text(json.dumps(content))
    assert encoding(model)[0] == "pass"


def test_a_damaged_or_unwritable_store_changes_no_result(tmp_path, cache, monkeypatch):
    model = write_model(tmp_path / "model", "strips around special")
    first = encoding(model)
    files = list(cache.glob("inputs/*"))
    assert files and first[0] == "fail"
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    assert encoding(model) == first
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(files[0]))
    assert encoding(model) == first


def test_two_runs_at_once_fill_one_cache(tmp_path, cache):
    def run(out):
        flags = ["--runtime=tiktoken", "--property=special.stable", "--effort=quick", f"--out={out}"]
        assert command("check", "llama32", *flags, cwd=tmp_path).returncode == 0
        return json.loads((tmp_path / out / "results.json").read_bytes())["results"][0]["cases"]

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(run, ["one", "other"]))) == 1
    assert len([each for each in (cache / "built").iterdir() if each.is_dir()]) == 1


@pytest.fixture
def loads(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_LOADS", str(tmp_path / "loads"))
    return lambda: (tmp_path / "loads").read_text().split()


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_run_loads_each_model_once(tmp_path, loads, jobs):
    flags = [
        "--runtime=files",
        "--runtime=fake",
        "--property=special.ids",
        "--effort=quick",
        f"--jobs={jobs}",
    ]
    models = [write_model(tmp_path / name) for name in ("one", "other")]
    command("check", *models, *flags, cwd=tmp_path, env=with_fake_runtime(tmp_path))
    assert loads() == ["plain", "plain"]


def test_a_connection_that_was_closed_is_no_crash():
    with session() as real:
        try:
            load = real.runtime("llama.cpp").open(real.model("tiny:llama"), "twin").load.arguments
        except Missing as reason:
            pytest.skip(str(reason))
    with server.serve(load["program"], load["gguf"].path, ["-c", "64"]) as port:
        before = server.post(port, "/tokenize", {"content": "ab"})
        server.CONNECTION("127.0.0.1", port).sock.shutdown(socket.SHUT_RDWR)
        assert server.post(port, "/tokenize", {"content": "ab"}) == before
    with pytest.raises(ConnectionError):
        server.post(port, "/tokenize", {"content": "ab"})
