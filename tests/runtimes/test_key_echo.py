"""A server that echoes the API key, in an error or in an answer, does not get it into any report."""

import json
from urllib.parse import quote

import pytest
import support

pytest.importorskip("transformers")

from fakes.openai_server import Healthy, listening
from fakes.proxies import proxy

PARTS = ["sk-Open7Sesame", "Forty+Thieves", "Ali8Baba="]
KEY = "/".join(PARTS)


def test_no_report_or_bundle_holds_an_echoed_key(tmp_path):
    scripted, out = tmp_path / "scripted", tmp_path / "out"
    assert support.command("scripted", "llama32", "--out", scripted).returncode == 0

    def echo(body, forward):
        if "stream_options" in body:  # so long that the message is cut inside the last copy
            said = json.dumps({"error": f"{KEY} {quote(KEY, safe='')} {KEY * 20}"})
            return 500, "application/json", said.replace("/", "\\/").encode()
        status, kind, content = forward(body)
        wrong = b'"finish_reason": ' + json.dumps(quote(KEY, safe="")).encode()
        return status, kind, content.replace(b'"finish_reason": "length"', wrong)

    with listening(Healthy(scripted)) as healthy, listening(proxy(healthy, echo)) as url:
        flags = ["--url", url, "--property=serve.usage", "--effort=quick", "--out", out]
        done = support.command("check", scripted, *flags, env={"LLM_CONFORMANCE_API_KEY": KEY})
    assert done.returncode == 1 and "$LLM_CONFORMANCE_API_KEY" in done.stdout, done.stdout
    texts = {file: file.read_text(errors="replace") for file in out.rglob("*") if file.is_file()}
    texts["terminal"] = done.stdout + done.stderr
    assert [name for name, text in texts.items() if any(part in text for part in PARTS)] == []
