"""Keys and paths are found however they are written, and nothing else is changed."""

import base64
import html
import json
import re
from urllib.parse import quote

import pytest
from report_support import finding, hostile_run

from llm_conformance.reports.redaction import anonymized_path_name, redact_api_keys, redact_local_paths

KEY = "sk-Ab3/dE+f9Gh=Zq\\7'x\"&Lm%41NoPq"
ENCODINGS = {
    "plain": str,
    "JSON": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "JSON by code": lambda text: "".join(f"\\u{ord(each):04X}" for each in text),
    "URL": lambda text: quote(text, safe=""),
    "repr": lambda text: repr(text.encode())[2:-1],
    "regular expression": re.escape,
    "ledger entry": lambda text: re.sub(r"\d+", r"\\d+", re.escape(text.partition("%")[0])),
    "HTML": html.escape,
}


def redacted(value, key=KEY):
    return redact_api_keys(value, {"KEY": key})


@pytest.mark.parametrize("outer", ["plain", "JSON", "repr"])
@pytest.mark.parametrize("inner", ENCODINGS)
def test_a_key_is_found_in_any_encoding(inner, outer):
    assert redacted(f"Bearer {ENCODINGS[outer](ENCODINGS[inner](KEY))}.") == "Bearer $KEY."


@pytest.mark.parametrize("part", [slice(9), slice(-12, None), slice(4, 14)])
def test_a_key_that_was_cut_is_found(part):
    assert redacted({f"<{KEY[part]}": [f"{KEY[part]} ..."]}) == {"<$KEY": ["$KEY ..."]}


@pytest.mark.parametrize("before", ["", "a", "Bearer "])
def test_a_key_is_found_in_base64(before):
    assert len(redacted(base64.b64encode(f"{before}{KEY}".encode()).decode())) < 20


@pytest.mark.parametrize("key", [KEY, "sk-no-key-required", "sk-1234567890", "none", "x"])
def test_ordinary_text_stays(key):
    text = '{"required": ["x"], "default": none} 12345678 100%25 \\n &amp;'
    assert redacted(text, key) == text
    assert redacted(hostile_run(), key) == hostile_run()


def test_paths_go_but_routes_and_inputs_stay(tmp_path):
    kept = f"POST /v1/chat/completions to http://127.0.0.1:1{tmp_path}, /usr/bin/env and a/b/c"
    found = finding(summary=f"{kept} in '/my dir/m/a.json', /home/ann/x and {tmp_path}/y.", input="/home/a/b")
    public = redact_local_paths(found, {"/my dir/m": "MODEL"})
    others = f"{anonymized_path_name('/home/ann/x')} and {anonymized_path_name(f'{tmp_path}/y')}"
    assert (public.summary, public.input) == (f"{kept} in 'MODEL/a.json', {others}.", "/home/a/b")
    assert "ann" not in others and redact_local_paths(public, {}) == public
