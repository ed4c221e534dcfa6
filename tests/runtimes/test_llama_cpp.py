"""Starting llama-server, and detecting its version."""

import psutil
import pytest
import support
from packaging.specifiers import SpecifierSet
from support import shared

from llm_conformance.adapters.llama_cpp import ADAPTER, identify
from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.environments import find_runtime_environment, releases
from llm_conformance.harness.options import Options
from llm_conformance.suites.model import requests


def start_twin(session):
    assert support.judge(session, "tiny:llama", "llama.cpp", "agreement.logits").status == "pass"
    return session.runtime("llama.cpp").open(session.model("tiny:llama"), "twin")


def running_servers():
    return [
        process for process in psutil.Process().children(recursive=True) if process.name() == "llama-server"
    ]


def test_llama_environment_variables_do_not_reach_the_server(monkeypatch):
    variables = {"LLAMA_API_KEY": "secret", "LLAMA_ARG_API_PREFIX": "/v2", "LLAMA_ARG_CTX_SIZE": "x"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with support.session() as session:
        start_twin(session)
        [server] = running_servers()
        assert not variables.keys() & server.environ().keys()
        assert "--device none" in " ".join(server.cmdline())


def test_externally_killed_server_is_an_error_and_not_a_finding():
    with support.session() as session:
        start_twin(session)
        running_servers()[0].kill()
        result = support.judge(session, "tiny:llama", "llama.cpp", "cache.prefix")
    assert (result.status, result.findings, "killed from outside" in result.reason) == ("error", [], True)


def test_drafts_are_both_accepted_and_rejected():
    with support.session() as session:
        reuse = start_twin(session).operation(Twin.reuse)
        draft = {"--model-draft": reuse.traits["options"]["--model-draft"][0]}
        [case, _] = next(
            requests.session_sources({"options": {}}, session.options.effort)[0].input_batches(
                session.options
            )
        )
        drafted, accepted = map(
            sum, zip(*(answer["passes"] for answer in reuse(case | {"options": draft})), strict=True)
        )
    assert 0 < accepted < drafted


def test_log_probability_of_a_drafted_token_is_checked():
    with support.session(no_known=True) as session:
        result = support.judge(session, "tiny:llama", "llama.cpp", "generate.steps")
    assert [list(finding.input["options"]) for finding in result.findings] == [["--model-draft"]]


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


def write_fake_llama_server(folder, line):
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
def test_build_numbers_and_semantic_versions_are_parsed(tmp_path, line, versions, old):
    program = write_fake_llama_server(tmp_path, line)
    first, _, *others = identify(str(program))
    assert [first, *others] == versions
    for version in versions:
        environment = find_runtime_environment(ADAPTER, version, Options(programs={"llama.cpp": program}))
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
def test_version_range_may_use_build_numbers_or_semantic_versions(versions, bounds, holds):
    assert releases.version_is_in_range(ADAPTER, versions, SpecifierSet(bounds)) == holds
