"""Going red only on new faults: by a baseline, by a pasted ledger entry, and from Python."""

import json
import re
import shutil

import pytest
import support
from fakes.models import TEMPLATE
from folders.faults import TOKENIZER_FAULTS

import llm_conformance
from llm_conformance.reports.publish import save_results_json
from llm_conformance.reports.results import Run


@pytest.fixture
def check(model, tmp_path):
    environ = support.with_fake_runtime(tmp_path)

    def check(planted, *arguments, out="out"):
        model.set("config.json", planted=planted)
        properties = ["--property=roundtrip.text", "--property=agreement.decode"]
        return support.command(
            *("check", model.path, "--runtime=fake", *properties, "--effort=quick", "-j1"),
            *("--out", tmp_path / out, *arguments),
            env=environ,
        )

    return check


@pytest.mark.parametrize(("old", "new"), [("eats tabs", "eats accents"), ("eats accents", "cleans up")])
@pytest.mark.nightly
def test_a_baseline_accepts_its_faults_under_any_seed_and_no_other(check, tmp_path, old, new):
    assert check([old], out="before").returncode == 1
    baseline = "--baseline", tmp_path / "before" / "results.json"
    done = check([old], *baseline, "--seed=7")
    assert done.returncode == 0, done.stdout
    results = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert {(f["status"], f["in_baseline"]) for r in results for f in r["findings"]} == {("known", True)}
    for planted in ([old, new], [old, "undecodable id"], ["cannot load"]):
        assert check(planted, *baseline, "--seed=7").returncode == 1, planted


@pytest.mark.parametrize(
    ("old", "worse"),
    [("raises on accents", "raises beyond ASCII"), ("eats accents", "eats all beyond ASCII")],
)
def test_a_baseline_does_not_accept_its_fault_on_more_inputs(model, old, worse):
    def judged(planted, **options):
        model.set("config.json", planted=[planted])
        with support.session("tokenizer", **options) as fake:
            return support.judge(fake, model.path, "fake", "roundtrip.text")

    save_results_json(Run([judged(old)]), model.path.parent / "before")
    options = {"baseline": model.path.parent / "before", "models": (str(model.path),), "seed": 7}
    assert judged(old, **options).status == "known"
    result = judged(worse, **options)
    assert result.status == "fail"
    assert any("on fewer inputs" in text for each in result.findings for text in each.narrowed)


def crashing_template(messages):
    return {
        "chat_template": "{% if messages | length > " + str(messages) + " %}{{ 1 / 0 }}{% endif %}" + TEMPLATE
    }


@pytest.mark.parametrize(
    ("property", "file", "old", "worse"),
    [
        ("chat.prefix", "tokenizer_config.json", crashing_template(3), crashing_template(0)),
        ("chat.prefix", "tokenizer_config.json", crashing_template(3), crashing_template(2)),
        ("base.config", "config.json", {"rope_theta": 20000.0}, {"rope_theta": 30000.0}),
    ],
)
def test_a_baseline_does_not_accept_files_that_got_worse(model, property, file, old, worse):
    model.set("config.json", rope_theta=10000.0)
    base = shutil.copytree(model.path, model.path.parent / "base")

    def judged(settings, **options):
        model.set(file, **settings)
        with support.session(base=str(base), **options) as session:
            return support.judge(session, model.path, "files", property)

    save_results_json(Run([judged(old)]), model.path.parent / "before")
    options = {"baseline": model.path.parent / "before", "models": (str(model.path),)}
    assert judged(old, **options).status == "known"
    assert judged(worse, **options).status == "fail"


def test_a_baseline_that_is_bad_or_would_be_overwritten_is_refused(check, tmp_path):
    check(["eats tabs"])
    kept = (tmp_path / "out" / "results.json").read_bytes()
    (tmp_path / "bad.json").write_text("[1")
    for file, words in [("out/results.json", "overwrite"), ("bad.json", "bad.json"), ("absent", "absent")]:
        done = check([], "--baseline", tmp_path / file)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "out" / "results.json").read_bytes() == kept


@pytest.mark.parametrize("fault", ["eats tabs", "cleans up", "undecodable id"])
@pytest.mark.nightly
def test_the_printed_entries_cover_their_fault_and_no_other(check, tmp_path, fault):
    printed = check([fault], "-v").stdout
    assert "1 new fault," in printed, printed  # one cause, though two properties show it
    entries = re.findall(r"^ +\[\[known\]\]\n(?: +\w+ = .*\n)+", printed, re.M)
    (tmp_path / "known.toml").write_text("".join(entries))
    done = check([fault], "--known", tmp_path / "known.toml", "--seed=7")
    assert done.returncode == 0, printed + done.stdout + done.stderr
    assert check([fault, "eats accents"], "--known", tmp_path / "known.toml").returncode == 1


def test_check_from_python(model, tmp_path):
    options = {"runtimes": ["files"], "properties": ["special", "pad"], "effort": "quick"}
    assert llm_conformance.check(model.path, **options, out=tmp_path / "healthy").ok

    TOKENIZER_FAULTS["turn end does not stop"][3](model)
    report = llm_conformance.check(model.path, **options, out=tmp_path / "first")
    assert not report and report.exit_code == 1 and (report.out / "report.html").is_file()
    assert [r.property for r in report.results if r.status is llm_conformance.Status.FAIL] == ["special.stop"]
    assert "<|stop|>" in report.failures[0].summary and "<|stop|>" in str(report)

    options |= {"baseline": report.out / "results.json", "out": tmp_path / "next"}
    checkpoint = shutil.copytree(model.path, tmp_path / "checkpoint-2")
    assert llm_conformance.check(checkpoint, **options).ok
    TOKENIZER_FAULTS["pad id 0"][3](model)
    assert "pad" in llm_conformance.check(model.path, **options).failures[0].summary


def test_a_wrong_argument_from_python_raises(model, tmp_path):
    with pytest.raises(llm_conformance.UsageError, match="no-such"):
        llm_conformance.check(model.path, properties=["no-such"], out=tmp_path / "out")
