"""Behind --url with a real model, each check passes on a correct server, and names the cause on a faulty
one.
"""

import json
import random
import re
import subprocess
import sys
import time

import pytest
import support

pytest.importorskip("transformers")

from fakes.gateway import gateway
from fakes.models import small_agent_folder
from fakes.openai_server import json_response, serve_locally
from fakes.word_model import WordModelServer

from llm_conformance.adapters.http_protocols import transport
from llm_conformance.adapters.url.first_contact import choose_name
from llm_conformance.adapters.url.identity import bits_per_weight, software_of
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.reports.clients import client_verdicts
from llm_conformance.reports.measurements import measurement_lines

REFERENCE, CONSISTENCY = "serve.reference", "serve.consistency"
NEEDS_SCRIPTED_MODEL = {"serve.concurrent", "serve.logprobs", "serve.sampling"}


@pytest.fixture(scope="module")
def folder():
    return small_agent_folder()


@pytest.fixture(scope="module")
def reference(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("reference") / "reference.json"
    with serve_locally(WordModelServer(folder)) as url:
        done = support.command("record", folder, "--url", url, "--out", file)
    assert done.returncode == 0, done.stderr
    return file


@pytest.fixture
def server(folder):
    return WordModelServer(folder)


@pytest.fixture
def judge(folder, reference):
    def judge(respond, *properties, protocols=("chat", "completions"), **options):
        with (
            serve_locally(respond) as url,
            support.session(
                urls={"url": url}, reference=reference, protocols=protocols, **options
            ) as session,
        ):
            return [support.judge(session, folder, "url", property) for property in properties]

    return judge


def changing(server, request=lambda body: body, response=lambda text: text):
    def respond(path, body, headers):
        status, content_type, content = server(path, body and request(body), headers)
        return status, content_type, response(content.decode()).encode()

    return respond


def without(*names):
    return lambda body: {name: value for name, value in body.items() if name not in names}


def with_messages(change):
    return lambda body: body | {"messages": change(body["messages"])} if "messages" in body else body


def kinds(result):
    return {finding.kind for finding in result.findings if finding.status == "fail"}


def test_a_correct_server_passes_through_every_protocol_within_the_budget(judge, server):
    sent = []
    counted = gateway(server)
    results = judge(
        lambda path, body, headers: sent.append(body) or counted(path, body, headers),
        *select_property_ids(["serve", "tools"]),
        protocols=(),
    )
    assert {
        cell.property: cell.findings or cell.reason for cell in results if cell.status != "pass"
    }.keys() == (NEEDS_SCRIPTED_MODEL)
    assert [verdict.status for verdict in client_verdicts(results)] == ["works"] * 3
    requests = sum(cell.usage.get(name, 0) for cell in results for name in ("requests", "context_requests"))
    assert requests == len(list(filter(None, sent))) < 300
    assert [line.partition(":")[0].split()[0] for line in measurement_lines(results)] == [
        *("Repeatability", "Usable", "Distance", "Used")
    ]


def test_noise_like_that_of_4_bit_weights_passes(judge, server):
    server.noise = lambda _: 0.5
    [result] = judge(server, REFERENCE)
    assert result.status == "pass" and "like 4-bit weights" in result.measurements[0]


def test_a_server_without_logprobs_is_judged_by_its_tokens(judge, server):
    plain = changing(server, without("logprobs", "top_logprobs"))
    assert [(cell.status, "log" in cell.reason) for cell in judge(plain, REFERENCE, CONSISTENCY)] == [
        ("pass", True)
    ] * 2
    server.noise = lambda _: 30
    assert kinds(judge(plain, REFERENCE)[0]) == {"another model"}


def seen_before(seen):
    return lambda prompt: 3 * (tuple(prompt) in seen or bool(seen.add(tuple(prompt))))


@pytest.mark.parametrize(
    ("property", "settings", "cause"),
    [
        (REFERENCE, {"noise": lambda prompt: len(prompt) / 300}, "grows with the position"),
        (REFERENCE, {"noise": lambda _: 1.9}, "too noisy"),
        (REFERENCE, {"noise": lambda _: 9}, "another model"),
        (REFERENCE, {"penalty": 9}, "forced repetition penalty"),
        (REFERENCE, {"context": 500}, "truncation"),
        (CONSISTENCY, {"penalty": 9}, "forced repetition penalty"),
        (CONSISTENCY, {"noise": lambda _: random.uniform(0, 9)}, "differs"),
        (CONSISTENCY, {"noise": seen_before(set())}, "differs"),
        ("serve.context", {"context": 2048}, "truncation"),
        ("tools.parse", {"parses_calls": False}, "differs"),
    ],
)
def test_a_faulty_model_fails_and_its_script_shows_it(folder, reference, server, property, settings, cause):
    vars(server).update(settings)
    with serve_locally(server) as url, support.session(urls={"url": url}, reference=reference) as session:
        result = support.judge(session, folder, "url", property)
        assert kinds(result) == {cause}, result.reason
        if property != CONSISTENCY or "penalty" in settings:  # the others need a cold cache, or bad luck
            bundle = session.options.out / result.findings[0].repro
            done = subprocess.run([sys.executable, bundle / "repro.py"], capture_output=True, text=True)
            assert (done.returncode, "actual:" in done.stdout) == (1, True), done.stderr
            vars(server).update(vars(WordModelServer(folder)))
            assert subprocess.run([sys.executable, bundle / "repro.py"], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("property", "changes", "cause"),
    [
        ("serve.prompt", {"request": with_messages(lambda chat: chat[-1:])}, "dropped system message"),
        ("serve.prompt", {"request": with_messages(lambda chat: chat[:1] + chat)}, "another template"),
        ("serve.prompt", {"request": without("chat_template_kwargs")}, "another template"),
        ("serve.stop", {"request": without("stop")}, "adds text"),
        ("serve.stop", {"response": lambda text: text.replace('"length"', '"stop"')}, "differs"),
        ("serve.usage", {"request": without("stream_options")}, "differs"),
        ("serve.text", {"response": lambda text: re.sub("data: .*\n\n", "", text, count=1)}, "drops text"),
        ("serve.schema", {"request": without("response_format")}, "ignores JSON syntax"),
        ("tools.prompt", {"request": without("tools")}, "differs"),
        ("tools.choice", {"request": without("tool_choice")}, "differs"),
    ],
)
def test_a_faulty_proxy_fails(judge, server, property, changes, cause):
    assert cause in kinds(judge(changing(server, **changes), property)[0])


def test_a_server_that_changes_its_answers_under_load_fails(judge, server):
    running = []

    def respond(*arguments):
        running.append(None)
        time.sleep(0.03)
        server.noise = lambda _: 3 if len(running) > 1 else 0
        response = server(*arguments)
        time.sleep(0.03)
        running.pop()
        return response

    assert {finding.claim for finding in judge(respond, CONSISTENCY)[0].findings} == {"under load"}


def test_a_refused_prompt_passes_and_the_limit_is_reported(judge, server):
    def respond(path, body, headers):
        if body and (count := len(server.prompt_ids(body))) > 3000:
            return json_response({"error": f"{count} tokens exceed the context of 3000"}, 400)
        return server(path, body, headers)

    [result] = judge(respond, "serve.context")
    assert result.status == "pass" and re.search(
        "2,9.. tokens arrives whole.*at most 3,000", result.measurements[0]
    )


def test_the_known_faults_of_an_identified_or_named_server_apply(judge, server):
    ignoring = changing(server, without("response_format"))
    identified = changing(
        ignoring, response=lambda text: text.replace("{", '{"system_fingerprint": "b9222-a1", ', 1)
    )
    assert judge(ignoring, "serve.schema", server="mlx-lm")[0].status == "known"
    assert judge(ignoring, "serve.schema", server="mlx-lm==0.20.0")[0].status == "fail"
    [result] = judge(identified, "serve.schema")
    assert {(each.claim, each.status) for each in result.findings} == {
        ("json_object", "known"),
        ("schema applies", "fail"),
    }


def test_the_budget_is_never_exceeded(judge, server, monkeypatch):
    monkeypatch.setattr(Options, "budget", {"requests": 10, "tokens": 100_000})
    sent = []
    results = judge(lambda *request: sent.append(request[1]) or server(*request), "serve.stop", "serve.text")
    assert len(list(filter(None, sent))) == 10
    assert [(cell.status, "budget of 10 requests" in cell.reason) for cell in results] == [
        ("error", True)
    ] * 2


def test_retry_after_is_honoured(monkeypatch):
    pauses, responses = (
        [],
        iter([(429, {"Retry-After": "7"}, b""), (200, {}, b"{}"), (429, {"Retry-After": "999"}, b"")]),
    )
    monkeypatch.setattr(transport, "fetch_once", lambda *_: next(responses))
    monkeypatch.setattr(transport.time, "sleep", pauses.append)
    assert transport.fetch({"probe_seconds": 15}, "/models")[1] == b"{}" and 6.5 < max(pauses) <= 7
    with pytest.raises(ConnectionError, match="asks to wait 999 s"):
        transport.fetch({"probe_seconds": 15}, "/models")


@pytest.mark.parametrize(
    ("status", "listed", "advice"),
    [(401, [], "valid API key"), (404, [], "ends in /v1"), (404, ["one", "two"], "to one of: one, two")],
)
def test_a_wrong_key_url_or_model_name_gets_advice(judge, status, listed, advice):
    def respond(path, body, headers):
        return json_response({"data": [{"id": id} for id in listed]}, 200 if listed and not body else status)

    [result] = judge(respond, "serve.stop")
    assert (result.status, advice in result.reason) == ("error", True)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["org/Model-8B-Base", "org/Model-8B"], "org/Model-8B"),
        (["big", "host/model-8b-fp8"], "host/model-8b-fp8"),
        (["a/Model-8B-Base", "a/Model-8B-Chat"], "org/Model-8B"),
        (["only"], "only"),
    ],
)
def test_no_other_model_is_chosen_by_chance(names, chosen):
    assert choose_name(names, "org/Model-8B") == chosen


@pytest.mark.parametrize(
    ("name", "bits"),
    [("m-bf16-Q4_K_M.gguf", 4), ("org/m-8bit", 8), ("m-FP8", 8), ("m-F16.gguf", 16), ("Qwen3-8B", None)],
)
def test_the_precision_is_read_from_the_name(name, bits):
    assert bits_per_weight(name, {}) == bits


def test_an_unidentified_server_gets_no_known_faults():
    assert software_of({}, {"owned_by": "system"}, '{"system_fingerprint": "fp_44709d6fcb"}') == ""


@pytest.mark.parametrize(("route", "software"), [("/load_model", "transformers"), ("/generate", "")])
def test_transformers_is_recognized_by_its_routes_if_it_serves_a_folder(route, software):
    with serve_locally(
        lambda *_: (200, "application/json", json.dumps({"paths": {route: {}}}).encode())
    ) as url:
        assert software_of({"url": url, "probe_seconds": 5}, {"owned_by": "local"}, "{}") == software


def test_record_replaces_only_a_reference_file(folder, tmp_path):
    (file := tmp_path / "notes.json").write_text("{}")
    done = support.command("record", folder, "--out", file)
    assert (done.returncode, file.read_text()) == (2, "{}")


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "outcome"), [("Q8_0", "passed"), ("RoPE base", "caught"), ("template", "caught")]
)
def test_smollm2_on_llama_server(name, outcome):
    command = [sys.executable, support.ROOT / "benchmarks/deployments.py", "--seeds=0", f"--only=^{name}$"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.startswith(outcome)
