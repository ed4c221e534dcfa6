"""Each serve property fails behind a faulty proxy and passes behind a correct one. Also tests `--url`."""

import itertools
import json
import os
import re
import subprocess
import threading

import pytest
import support

pytest.importorskip("transformers")

from fakes.openai_server import CorrectServer, json_response, serve_locally
from fakes.proxies import FAULTS, proxy

from llm_conformance.adapters import url as url_adapter
from llm_conformance.harness.run import session as session_module

KEY = "sk-open-sesame"
OPENAI = ("chat", "completions")  # test_protocols.py has the other protocols and properties
PROPERTIES = ["serve.concurrent", "serve.prompt", "serve.stop", "serve.text", "serve.usage"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    assert support.command("scripted", "llama32", "--out", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def correct_server(scripted):
    with serve_locally(CorrectServer(scripted)) as url:
        yield url


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)

    def judge(respond, *properties, status_for_invalid_json=400, **options):
        with (
            serve_locally(respond, status_for_invalid_json) as url,
            support.session(urls={"url": url}, protocols=OPENAI, **options) as session,
        ):
            return [support.judge(session, "llama32", "url", property) for property in properties]

    return judge


def test_a_correct_proxy_passes(judge, correct_server):
    results = judge(proxy(correct_server), *PROPERTIES)
    assert [(cell.status, cell.reason, cell.findings) for cell in results] == [("pass", "", [])] * 5


@pytest.mark.parametrize(("property", "claim", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_proxy_fails(judge, correct_server, property, claim, fault):
    [result] = judge(proxy(correct_server, fault), property)
    assert result.status == "fail", result.reason
    assert claim in [finding.claim for finding in result.findings]


def test_a_fault_on_valid_text_is_not_shrunk_to_stray_bytes(judge, correct_server):
    def replaces_non_ascii(body, forward):
        status, content_type, content = forward(body)
        return status, content_type, re.sub(rb"(?<!\\)(\\u(?!00[0-7])\w{4})+", b"?", content)

    [result] = judge(proxy(correct_server, replaces_non_ascii), "serve.text")
    expected_texts = [finding.expected for finding in result.findings if finding.claim == "text"]
    assert expected_texts
    assert not any("\ufffd" in text for text in expected_texts)


def test_a_server_that_accepts_invalid_json_fails(judge, correct_server):
    [result] = judge(proxy(correct_server), "serve.text", status_for_invalid_json=200)
    assert {(finding.claim, finding.status) for finding in result.findings} == {("invalid JSON", "fail")}


def test_a_cache_miss_caused_by_one_request_field_is_a_warning(judge, correct_server):
    def misses_with_seed(body, forward):
        status, content_type, content = forward(body)
        return (
            status,
            content_type,
            re.sub(rb'(cached_tokens": )\d+', rb"\g<1>0", content) if "seed" in body else content,
        )

    assert judge(proxy(correct_server), "cache.hit")[0].status == "pass"
    [finding] = judge(proxy(correct_server, misses_with_seed), "cache.hit")[0].findings
    assert (finding.status, finding.input["fields"]) == ("warn", {"seed": 1})


@pytest.mark.parametrize(("field", "status"), [("prompt", 404), ("prompt", 405), ("messages", 404)])
def test_a_server_may_lack_one_endpoint(judge, correct_server, field, status):
    def lacks_endpoint(body, forward):
        return json_response({}, status) if field in body else forward(body)

    [result] = judge(proxy(correct_server, lacks_endpoint), "serve.usage")
    lacking = "completions-route" if field == "prompt" else "chat-route"
    assert (result.status, result.outcomes.left_out) == ("pass", [lacking])


def test_one_503_from_a_gateway_is_not_a_finding(judge, correct_server):
    numbers = itertools.count()
    flaky = proxy(
        correct_server, lambda body, forward: json_response({}, 503) if next(numbers) == 5 else forward(body)
    )
    assert judge(flaky, "serve.usage")[0].status == "pass"


def test_a_server_that_never_responds_ends_every_cell_after_one_wait(judge, monkeypatch):
    monkeypatch.setattr(url_adapter, "PROBE_TIMEOUT_FRACTION", 1 / 600)
    paths, finished = [], threading.Event()
    results = judge(
        lambda path, *_: paths.append(path) or json_response(finished.wait(5)),
        *PROPERTIES,
    )
    finished.set()
    assert {(cell.status, "no response within 0.2 s" in cell.reason) for cell in results} == {("error", True)}
    assert len(paths) == 3


@pytest.mark.parametrize(("name", "status"), [("scripted", "fail"), ("model.gguf", "warn")])
def test_a_missed_stop_token_is_a_warning_only_with_a_gguf(tmp_path, scripted, monkeypatch, name, status):
    """The server has the original files, and the model under test stops on one more token."""
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)
    monkeypatch.setenv(url_adapter.SERVED_MODEL_VARIABLE, name)
    for file in scripted.iterdir():
        if file.name not in ("generation_config.json", "model.gguf"):
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [128009, 128010]}))
    with serve_locally(CorrectServer(scripted)) as url, support.session(urls={"url": url}) as session:
        result = support.judge(session, tmp_path, "url", "serve.stop")
    assert {(finding.claim, finding.status, "GGUF" in finding.summary) for finding in result.findings} == {
        ("stop tokens", status, status == "warn")
    }


def test_a_prompt_count_with_an_undecodable_echo_is_not_judged(judge, correct_server):
    def garbles_echoes(body, forward):
        return (
            response_with_text("Hello")
            if "Count 12" in str(body) and body["max_tokens"] > 1
            else forward(body)
        )

    [result] = judge(proxy(correct_server, garbles_echoes), "serve.usage")
    assert result.outcomes.not_judged == {"echo-unreadable": 4}


def response_with_text(text):
    return json_response(
        {"choices": [{"text": text, "message": {"content": text}, "finish_reason": "length"}]}
    )


def with_short_context(body, forward):
    too_long = json_response({"error": "the request exceeds the available context size"}, 400)
    return too_long if len(str(body)) > 200 else forward(body)


def after_first_contact(response):
    """The first request shows that the server has the scripted model."""
    return lambda body, forward: forward(body) if body["max_tokens"] == 6 else response()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (after_first_contact(lambda: response_with_text("Hello! How can I help?")), "serves another model"),
        (after_first_contact(lambda: response_with_text(os.urandom(8).hex())), "forces sampling"),
        (with_short_context, "context is probably too short"),
        (lambda *_: (200, "text/html", b"<html>Sign in</html>"), "does not follow the OpenAI protocol"),
        (lambda *_: (200, "text/event-stream", itertools.repeat(b" " * 65536)), "longer than"),
        *[(lambda *_, code=code: json_response({}, code), f"HTTP {code}") for code in (401, 404, 429)],
    ],
)
def test_a_failed_probe_is_an_error_that_names_the_likely_cause(judge, correct_server, fault, cause):
    [result] = judge(proxy(correct_server, fault), "serve.usage")
    assert (result.status, result.findings) == ("error", [])
    assert cause in result.reason and "127.0.0.1" in result.reason


def test_a_refused_connection_is_an_error(tmp_path):
    with serve_locally(None) as url:
        pass
    done = support.command("check", "llama32", "--url", url, "--property=serve.usage", "--out", tmp_path)
    assert (done.returncode, "refused" in done.stdout, url in done.stdout) == (2, True, True)


def test_a_bundle_repeats_the_request_and_contains_no_key(tmp_path, scripted, correct_server):
    upstream = proxy(correct_server)

    def respond(path, body, headers):
        if headers["Authorization"] != f"Bearer {KEY}":
            return json_response({}, 401)
        if body and "stream_options" in body and not fixed:
            return json_response({"error": f"\x1b[2Jno usage for {headers['Authorization']}"}, 500)
        return upstream(path, body, headers)

    environ, fixed = {"LLM_CONFORMANCE_API_KEY": KEY}, False
    with serve_locally(respond) as url:
        flags = [
            "--url",
            url,
            "--property=serve.usage",
            "--protocol=chat",
            "--effort=quick",
            "--out",
            tmp_path,
        ]
        done = support.command("check", scripted, *flags, env=environ)
        [result] = json.loads((tmp_path / "results.json").read_bytes())["results"]
        assert (done.returncode, {finding["reproduced"] for finding in result["findings"]}) == (1, {True})
        assert KEY not in done.stdout + done.stderr and "\x1b[2J" not in done.stdout
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert [file.name for file in files if KEY.encode() in file.read_bytes()] == []

        bundle = tmp_path / result["findings"][0]["repro"]
        curl = subprocess.run(["sh", bundle / "request.sh"], env=os.environ | environ, capture_output=True)
        assert b"no usage" in curl.stdout
        assert support.command("replay", bundle, "--url", url, env=environ).returncode == 1
        fixed = True
        assert support.command("replay", bundle, "--url", url, env=environ).returncode == 0
