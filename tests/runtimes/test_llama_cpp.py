"""How llama-server is started and told apart."""

import psutil
import pytest
import support
from packaging.specifiers import SpecifierSet
from support import shared

from llm_conformance.adapters.llama_cpp import ADAPTER, identify
from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.environments import locate, releases
from llm_conformance.harness.options import Options
from llm_conformance.suites.model import requests


def twin_in(session):
    assert support.judge(session, "tiny:llama", "llama.cpp", "agreement.logits").status == "pass"
    return session.runtime("llama.cpp").open(session.model("tiny:llama"), "twin")


def servers():
    return [each for each in psutil.Process().children(recursive=True) if each.name() == "llama-server"]


def test_the_callers_settings_do_not_reach_the_server(monkeypatch):
    theirs = {"LLAMA_API_KEY": "secret", "LLAMA_ARG_API_PREFIX": "/v2", "LLAMA_ARG_CTX_SIZE": "x"}
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    with support.session() as session:
        twin_in(session)
        [server] = servers()
        assert not theirs.keys() & server.environ().keys()
        assert "--device none" in " ".join(server.cmdline())


def test_a_server_that_is_killed_from_outside_is_no_finding():
    with support.session() as session:
        twin_in(session)
        servers()[0].kill()
        result = support.judge(session, "tiny:llama", "llama.cpp", "cache.prefix")
    assert (result.status, result.findings, "killed from outside" in result.reason) == ("error", [], True)


def test_drafts_are_both_accepted_and_rejected():
    with support.session() as session:
        reuse = twin_in(session).operation(Twin.reuse)
        draft = {"--model-draft": reuse.traits["options"]["--model-draft"][0]}
        [fixed, _] = next(
            requests.sessions({"options": {}}, session.options.effort)[0].batches(session.options)
        )
        drafted, accepted = map(
            sum, zip(*(each["passes"] for each in reuse(fixed | {"options": draft})), strict=True)
        )
    assert 0 < accepted < drafted


def test_the_log_probability_of_a_drafted_token_is_judged():
    with support.session(no_known=True) as session:
        result = support.judge(session, "tiny:llama", "llama.cpp", "generate.steps")
    assert [list(each.input["options"]) for each in result.findings] == [["--model-draft"]]


def test_an_unknown_pre_tokenizer_fails_and_is_named(tmp_path):
    content = shared("gguf/ggml-vocab-gpt-2.gguf").read_bytes()
    name = (5).to_bytes(8, "little") + b"gpt-2"
    assert name in content
    (tmp_path / "model.gguf").write_bytes(content.replace(name, name[:-1] + b"9"))
    with support.session() as session:
        result = support.judge(session, tmp_path / "model.gguf", "llama.cpp", "roundtrip.text")
    [finding] = result.findings
    assert (result.status, finding.reproduced) == ("fail", True)
    assert "unknown pre-tokenizer type: 'gpt-9'" in finding.summary


def program_that_prints(folder, line):
    (folder / "llama-server").write_text(f"#!/bin/sh\necho '{line}' >&2\n")
    (folder / "llama-server").chmod(0o755)
    return folder / "llama-server"


@pytest.mark.parametrize(
    ("line", "versions", "old"),
    [
        ("version: 6999 (3c585b3)", ["6999"], True),
        ("version: 1 (3c585b3)", ["1"], False),
        ("version: 0.4.1-dev (build 10991, commit 930e2fa59)", ["10991", "0.4.1-dev"], False),
        ("version: 0.3.0 (build 1, commit unknown)", ["0.3.0"], False),
    ],
)
def test_both_kinds_of_version_are_read(tmp_path, line, versions, old):
    program = program_that_prints(tmp_path, line)
    first, _, *others = identify(str(program))
    assert [first, *others] == versions
    for asked in versions:
        environment = locate(ADAPTER, asked, Options(programs={"llama.cpp": program}))
        assert (environment.version, environment.old) == (first, old)


@pytest.mark.parametrize(
    ("versions", "bounds", "holds"),
    [
        (["0.3.0"], ">=9222", True),
        (["0.3.0"], ">=6999,<9222", False),
        (["9222"], ">=0.2", False),
        (["10991", "0.4.1"], ">=9222,<0.5", True),
        (["10991", "0.4.1"], ">=9222,<0.4", False),
        (["10991", "0.4.1"], "<11000", True),
        (["1"], ">=9222", True),
    ],
)
def test_a_ledgers_range_may_use_either(versions, bounds, holds):
    assert releases.within(ADAPTER, versions, SpecifierSet(bounds)) == holds
