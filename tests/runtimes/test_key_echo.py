"""The API key reaches no report, even if a server echoes it in an error or a response.

Neither does the local path that the server uses as its model name.
"""

import json
import os
import subprocess
from urllib.parse import quote

import pytest
import support

pytest.importorskip("transformers")

from fakes.openai_server import CorrectServer, serve_locally
from fakes.proxies import proxy

KEY_PARTS = ["sk-Open7Sesame", "Forty+Thieves", "Ali8Baba="]
KEY = "/".join(KEY_PARTS)


def test_no_report_or_bundle_contains_an_echoed_key(tmp_path):
    scripted, out = tmp_path / "scripted", tmp_path / "out"
    assert support.command("scripted", "llama32", "--out", scripted).returncode == 0

    def echo(body, forward):
        if body["model"] != str(scripted):
            return 404, "application/json", b"{}"
        if "stream_options" in body:  # long enough to be truncated inside a copy of the key
            error = json.dumps({"error": f"{KEY} {quote(KEY, safe='')} {KEY * 20}"})
            return 500, "application/json", error.replace("/", "\\/").encode()
        status, content_type, content = forward(body)
        wrong = b'"finish_reason": ' + json.dumps(quote(KEY, safe="")).encode()
        return status, content_type, content.replace(b'"finish_reason": "length"', wrong)

    with (
        serve_locally(CorrectServer(scripted)) as correct_server,
        serve_locally(proxy(correct_server, echo)) as url,
    ):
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
    assert [name for name, text in texts.items() if any(part in text for part in KEY_PARTS)] == []
