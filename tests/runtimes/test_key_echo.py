"""A server that echoes the API key, in an error or in an answer, does not get it into any report.

Nor does the path by which it knows its model.
"""

import json
import os
import subprocess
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
        if body["model"] != str(scripted):
            return 404, "application/json", b"{}"
        if "stream_options" in body:  # so long that the message is cut inside the last copy
            said = json.dumps({"error": f"{KEY} {quote(KEY, safe='')} {KEY * 20}"})
            return 500, "application/json", said.replace("/", "\\/").encode()
        status, kind, content = forward(body)
        wrong = b'"finish_reason": ' + json.dumps(quote(KEY, safe="")).encode()
        return status, kind, content.replace(b'"finish_reason": "length"', wrong)

    with listening(Healthy(scripted)) as healthy, listening(proxy(healthy, echo)) as url:
        flags = ["--url", url, "--property=serve.usage", "--effort=quick", "--out", out]
        environ = {"LLM_CONFORMANCE_API_KEY": KEY, "LLM_CONFORMANCE_SERVED_MODEL": str(scripted)}
        done = support.command("check", scripted, *flags, env=environ)
        [result] = json.loads((out / "results.json").read_bytes())["results"]
        assert {finding["reproduced"] for finding in result["findings"]} == {True}
        request = out / result["findings"][0]["repro"] / "request.sh"
        assert (
            b"Sesame" in subprocess.run(["sh", request], env=os.environ | environ, capture_output=True).stdout
        )
    assert done.returncode == 1 and "$LLM_CONFORMANCE_API_KEY" in done.stdout, done.stdout
    texts = {file: file.read_text(errors="replace") for file in out.rglob("*") if file.is_file()}
    assert [name for name, text in texts.items() if str(tmp_path) in text] == []
    texts["terminal"] = done.stdout + done.stderr
    assert [name for name, text in texts.items() if any(part in text for part in PARTS)] == []
