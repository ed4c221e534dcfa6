"""Every case has exactly one outcome, and a case that was not judged never counts as a pass."""

import json
from dataclasses import replace

import pytest
from fakes import tokenizer
from fakes.models import write_model
from support import command, judge, session, with_fake_runtime

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.options import Effort
from llm_conformance.harness.search.check import StoredInput
from llm_conformance.harness.search.database import FailureDatabase
from llm_conformance.harness.workers.gaps import read_declared_gaps


def test_results_count_each_outcome(tmp_path):
    with session("tokenizer") as fake:
        healthy = judge(fake, write_model(tmp_path / "a"), "fake", "roundtrip.text").outcomes
        result = judge(fake, write_model(tmp_path / "b", "eats tabs"), "fake", "roundtrip.text")
    broken = result.outcomes
    assert healthy.failed == 0 < broken.failed
    assert healthy.held == broken.held + broken.failed == result.cases


def test_a_cell_in_which_most_cases_were_not_judged_is_an_error(tmp_path):
    with session("tokenizer") as fake:
        result = judge(fake, write_model(tmp_path, "declines most texts"), "fake", "roundtrip.text")
    assert result.status == "error"
    assert result.outcomes.not_judged["long-texts"] > result.outcomes.held > 0


@pytest.mark.parametrize(
    ("scope", "declared"),
    [
        ('on = ["fake"]', True),
        ('on = ["mamba"]', False),
        ('on = "all"\nversions = "<1"', False),
        ("only_on = { spelling = 'byte-level' }", True),
    ],
)
def test_a_missing_capability_is_unsupported_only_if_declared(tmp_path, monkeypatch, scope, declared):
    (tmp_path / "gaps.toml").write_text(f'[[gap]]\nid = "long-texts"\nreason = "by design"\n{scope}\n')
    monkeypatch.setattr(tokenizer, "ADAPTER", replace(tokenizer.ADAPTER, gaps=tmp_path / "gaps.toml"))
    with session("tokenizer") as fake:
        result = judge(
            fake, write_model(tmp_path / "m", "declines most texts"), "fake", "roundtrip.long_runs"
        )
    assert result.status == ("unsupported" if declared else "error")
    assert result.outcomes.left_out == (["long-texts"] if declared else [])
    assert ("by design" if declared else "does not declare") in result.reason


@pytest.mark.parametrize("name", installed_adapters())
def test_every_adapter_declares_its_gaps_with_an_id_and_a_scope(name):
    file = installed_adapters()[name].ADAPTER.gaps
    assert file and file.is_file()
    for gap in read_declared_gaps(file).gaps:
        assert gap.id != "refused" and (gap.on is not None or gap.config or gap.only_on), gap


def test_a_blocked_cell_is_an_error_unless_the_blocking_fault_is_known(tmp_path):
    entry = """
        [[known]]
        id = "cannot-load"
        runtime = "fake"
        versions = ""
        property = "roundtrip.text"
        claim = "loading"
        input = "tokenizer"
        signature = {{ name = "shows", actual = "{}" }}
        reason = "It cannot load."
    """
    model = write_model(tmp_path / "model", "cannot load")
    for pattern, status in [("not to my taste", "unsupported"), ("another message", "error")]:
        (tmp_path / "known.toml").write_text(entry.format(pattern))
        with session("tokenizer", known=(tmp_path / "known.toml",)) as fake:
            assert judge(fake, model, "fake", "special.ids").status == status


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--runtime=fake", "--property=special.ids", "--property=cache.prefix"], "cache.prefix"),
        (["--runtime=fake", "--property=special.ids", "--property=serve"], "serve"),
        (["--runtime=fake", "--runtime=tiktoken", "--property=special.ids"], "tiktoken"),
    ],
)
def test_a_requested_runtime_or_property_must_judge_something(tmp_path, flags, name):
    model, environ = write_model(tmp_path / "model"), with_fake_runtime(tmp_path)
    done = command("check", model, *flags, "--effort=quick", "-j1", cwd=tmp_path, env=environ)
    assert done.returncode == 2
    assert done.stdout.splitlines()[-1].startswith(name) and "judged nothing" in done.stdout


def test_a_nightly_run_deletes_a_stored_input_only_after_it_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_nightly(*faults):
        model = write_model(tmp_path / "model", *faults)
        with session("tokenizer", effort=Effort.NIGHTLY) as fake:
            status = judge(fake, model, "fake", "special.ids").status
        return status, FailureDatabase(
            tmp_path, str(model), "fake", "special.ids"
        ).load_earlier_failing_inputs()

    stored = [StoredInput("named tokens", "<|end|>", "special_id")]
    assert run_nightly("second id") == ("fail", stored)
    assert run_nightly("cannot load") == ("error", stored)
    assert run_nightly() == ("pass", [])


def test_a_huge_output_is_truncated_in_the_finding(tmp_path):
    with session("tokenizer") as fake:
        result = judge(fake, write_model(tmp_path, "answers at length"), "fake", "roundtrip.text")
    [finding] = result.findings
    assert (
        finding.input == "\t" and len(json.dumps([finding.summary, finding.actual, finding.entry])) < 20_000
    )
