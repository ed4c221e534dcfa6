"""A model, a case or a ledger from someone else names nothing to import, and no option to pass on."""

import json
import sys
import zipfile

import pytest
import support
from fakes.models import write_model
from support import TESTS, command

from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.options import Options
from llm_conformance.harness.repro.stored import read_case
from llm_conformance.harness.rules import claim_input_type, properties
from llm_conformance.harness.run.replay import replay
from llm_conformance.harness.search.trial import Trials
from llm_conformance.reports.errors import UsageError

CASE = json.loads((TESTS / "format_1/case.json").read_bytes())
CALL = {"$function": ["payload", "run"]}
SESSION = {"requests": [{"add": [8]}], "generate": 1, "options": {}, "sampling": {}}
REUSE = {
    "model": "tiny:llama",
    "runtime": "transformers",
    "property": "cache.reuse",
    "claim": "reuse",
    "way": None,
}


@pytest.fixture
def payload(tmp_path):
    """The environment in which a module that leaves a mark can be imported. The test fails on that mark."""
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef run(*_): ...\n")
    yield {"PYTHONPATH": str(tmp_path)}
    assert not (tmp_path / "ran").exists()


def test_a_models_json_imports_nothing(model, tmp_path, payload):
    model.set("config.json", pad_token_id=CALL, rope_scaling=CALL)
    model.set("generation_config.json", eos_token_id=[CALL])
    done = command(
        "check", model.path, "--runtime=files", "--property=special.stop", cwd=tmp_path, env=payload
    )
    assert done.returncode == 1 and "$function" in done.stdout


def test_the_working_folder_is_not_imported_from(tmp_path, payload):
    model = write_model(tmp_path / "model")
    for name in ("json", "email", "execnet"):
        (model / f"{name}.py").write_text((tmp_path / "payload.py").read_text())
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    python = f"--python=tokenizers={tmp_path / 'python'}"
    flags = ["--runtime=tokenizers", "--property=special.ids", "--jobs=2", f"--out={tmp_path / 'out'}"]
    assert command("check", ".", python, *flags, cwd=model).returncode == 0
    assert command("list", python, cwd=model).returncode == 0


HOSTILE = {
    "a tag": {"input": CALL},
    "a tag within": REUSE | {"input": SESSION | {"requests": [{"add": [CALL]}]}},
    "a tag for the files": {"runtime": "files", "input": [CALL]},
    "custom_generate": REUSE | {"input": SESSION | {"options": {"custom_generate": "org/code"}}},
    "trust_remote_code": REUSE | {"input": SESSION | {"sampling": {"trust_remote_code": True}}},
    "a value for a known option": REUSE | {"input": SESSION | {"options": {"assistant_model": "org/code"}}},
    "a server's flag": REUSE
    | {"runtime": "llama.cpp", "input": SESSION | {"options": {"--host": "0.0.0.0"}}},
    "a draft of its own": REUSE
    | {"runtime": "mlx-lm", "input": SESSION | {"options": {"--draft-model": "a/b"}}},
    "an option of a batch": REUSE
    | {
        "property": "pad.batch",
        "claim": "batch",
        "input": {"prompts": [[8]], "generate": 1, "options": {"custom_generate": "."}},
    },
    "an option of a penalty": REUSE
    | {
        "property": "weights.input_only_ids",
        "claim": "penalties",
        "input": {"prompt": [8, 9], "options": {"custom_generate": "."}},
    },
    "a key of a message": {
        "property": "chat.agrees",
        "claim": "messages kept",
        "input": [{"role": "user", "content": "a", "tool_calls": []}],
    },
    "a request that follows none": REUSE | {"input": SESSION | {"requests": [{"after": 3, "add": [8]}]}},
    "a run without end": {
        "property": "roundtrip.long_runs",
        "claim": "long ids",
        "input": {"pattern": "a", "times": 10**12},
    },
}
ONLY_CASES = {
    "a release to install": {"runtime": "transformers==4.0.0"},
    "an attribute as dtype": {"settings": CASE["settings"] | {"dtype": "load"}},
    "a timeout that is no number": {"settings": CASE["settings"] | {"timeout": float("nan")}},
    "a claim that is none": {"claim": "other", "input": CALL},
}


@pytest.mark.parametrize("name", HOSTILE | ONLY_CASES)
def test_a_hostile_case_is_refused(tmp_path, name):
    (tmp_path / "case.json").write_text(json.dumps(CASE | (HOSTILE | ONLY_CASES)[name]))
    with pytest.raises(UsageError):
        case = read_case(tmp_path)
        replay(case, case.runtime, Options())


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def ledger_of(case):
    entry = {key: case[key] for key in ("runtime", "property", "claim", "input")}
    rest = {"id": "theirs", "versions": "", "reason": "r", "signature": {"name": "shows", "actual": "."}}
    return f"known = [{as_toml(entry | rest)}]"


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_ledger_is_refused(tmp_path, name):
    (tmp_path / "known.toml").write_text(ledger_of(CASE | HOSTILE[name]))
    with pytest.raises(UsageError, match="not valid for the claim"):
        support.session(known=(tmp_path / "known.toml",))


def test_the_commands_exit_2_and_run_nothing_from_a_bundle(tmp_path, payload):
    case = CASE | HOSTILE["a tag"]
    (tmp_path / "known.toml").write_text(ledger_of(case))
    for name, content in {"hostile.zip": case, "honest.zip": CASE}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("bundle/case.json", json.dumps(content))
            archive.writestr("bundle/repro.py", "import payload")
    for arguments in (["replay", "hostile.zip"], ["check", "llama32", "--known=known.toml"]):
        done = command(*arguments, cwd=tmp_path, env=payload)
        assert (done.returncode, "is not of type" in done.stderr) == (2, True), done.stderr
    assert command("replay", "honest.zip", cwd=tmp_path, env=payload).returncode == 1


def test_a_model_type_names_no_module(session):
    result = support.judge(session, "tiny:a.b", "mlx-lm", "cache.prefix")
    assert (result.status, "not the name of a model type" in result.reason) == ("unsupported", True)


@pytest.mark.parametrize(
    ("runtime", "model"),
    [
        ("fake", None),
        ("toy-cache", "tiny:quantizes"),
        ("toy-generation", "llama32_vision"),
        ("toy-generation", "llama32"),
    ],
)
def test_every_input_of_our_own_would_be_taken_back(tmp_path, monkeypatch, runtime, model):
    """So each claim has the right kind declared, and each finding can be replayed."""
    seen, judge = {}, Trials.judge

    def record(self, claim, inputs, key=None):
        seen.setdefault(claim.label, []).extend(inputs[:3] + inputs[-3:])
        return judge(self, claim, inputs, key)

    monkeypatch.setattr(Trials, "judge", record)
    with support.session("tokenizer", "toy_cache", "toy_generation") as session:
        for id in properties():
            seen.clear()
            support.judge(session, model or write_model(tmp_path), runtime, id)
            for label, inputs in seen.items():
                kind, adapter = claim_input_type(id, label, runtime), session.runtime(runtime).module
                assert [input_validation_error(each, kind, adapter) for each in inputs] == [None] * len(
                    inputs
                ), (id, label)
