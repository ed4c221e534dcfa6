"""Cached and shared work gives the same results as computing it again."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fakes.models import write_model
from support import command, judge, session, with_fake_runtime

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.llama_cpp import server
from llm_conformance.fixtures.oracle import TokenizerJsonOracle
from llm_conformance.harness.search import drawing


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
    return tmp_path / "cache"


def judge_encoding(model, **options):
    with session("tokenizer", **options) as fake:
        result = judge(fake, model, "fake", "agreement.encode")
    return result.status, result.cases, [finding.input for finding in result.findings]


def test_a_second_run_reuses_the_inputs_and_the_oracles_outputs(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model")
    first = judge_encoding(model)
    monkeypatch.setattr(TokenizerJsonOracle, "encode", None)
    monkeypatch.setattr(drawing, "generate_examples", None)
    assert judge_encoding(model) == first
    assert first[0] == "pass"
    assert judge_encoding(model, seed=1)[0] == "error"


def test_cached_outputs_are_not_reused_after_the_tokenizer_file_changes(tmp_path):
    model = write_model(tmp_path / "model")
    assert judge_encoding(model)[0] == "pass"
    content = json.loads((model / "tokenizer.json").read_bytes())
    content["model"]["merges"].reverse()  # same vocabulary, different tokenization
    (model / "tokenizer.json").write_text(json.dumps(content))
    assert judge_encoding(model)[0] == "pass"


def test_a_corrupt_or_unwritable_cache_changes_no_result(tmp_path, cache, monkeypatch):
    model = write_model(tmp_path / "model", "strips around special")
    first = judge_encoding(model)
    files = list(cache.glob("inputs/*"))
    assert files and first[0] == "fail"
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    assert judge_encoding(model) == first
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(files[0]))
    assert judge_encoding(model) == first


@pytest.mark.nightly
def test_concurrent_runs_share_one_cache(tmp_path, cache):
    def run(out):
        flags = ["--runtime=tiktoken", "--property=special.stable", "--effort=quick", f"--out={out}"]
        assert command("check", "llama32", *flags, cwd=tmp_path).returncode == 0
        return json.loads((tmp_path / out / "results.json").read_bytes())["results"][0]["cases"]

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(run, ["one", "other"]))) == 1
    assert len([path for path in (cache / "built").iterdir() if path.is_dir()]) == 1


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


def test_a_closed_keep_alive_connection_is_not_a_crash():
    with session() as real:
        try:
            load = real.runtime("llama.cpp").open(real.model("tiny:llama"), "twin").load.arguments
        except Missing as reason:
            pytest.skip(str(reason))
    with server.serve(load["program"], load["gguf"].path, ["-c", "64"]) as port:
        before = server.post(port, "/tokenize", {"content": "ab"})
        server.persistent_connection("127.0.0.1", port).sock.shutdown(socket.SHUT_RDWR)
        assert server.post(port, "/tokenize", {"content": "ab"}) == before
    with pytest.raises(ConnectionError):
        server.post(port, "/tokenize", {"content": "ab"})
