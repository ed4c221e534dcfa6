"""`--fix` corrects faults that have an unambiguous fix, changes nothing else, and never edits the model."""

import json

import pytest
import support
from folders.base_faults import BASE_FAULTS
from folders.faults import TOKENIZER_FAULTS
from folders.quirks import write_llama_3_as_first_published
from folders.template_faults import TEMPLATE_FAULTS
from folders.weight_faults import WEIGHT_FAULTS
from folders.writer import EMBEDDING, EOS, HEAD, RESERVED, STOP, Folder

from llm_conformance.harness.fix import write_fixes
from llm_conformance.harness.options import Effort, Options
from llm_conformance.reports.errors import UsageError

FAULTS = TOKENIZER_FAULTS | TEMPLATE_FAULTS | WEIGHT_FAULTS
FIXABLE_FAULTS = [
    *("add_eos_token left on", "turn end does not stop", "nothing stops", "stop id as a string"),
    *("pad is text", "pad id 0", "pad not in the vocabulary", "pad is EOS", "pad is in prompts", "pad of -1"),
    *("config.json as utf-8-sig", "tokenizer.json as utf-16", "a size as a float", "a flag as a string"),
    *("no head", "no head and no flag", "tied head trained separately"),
]
FIXABLE_BASE_FAULTS = [
    *("eos_no_longer_ends_turns", "stop_lost", "bos_changed", "eos_appended", "pad_is_eos", "pad_is_a_word"),
    *("template_lost", "line_break_lost", "theta_changed", "theta_lost", "scaling_lost", "window_lost"),
    "sampling_lost",
]


def read_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def run_fix(model, out, **options):
    before = read_files(model.path)
    report = write_fixes(
        Options(models=(str(model.path),), fix=out, effort=Effort.QUICK, **options), model.path
    )
    assert read_files(model.path) == before
    return report


def unexpected_results(report):
    return [
        (result.reason, result.findings)
        for result in report.results_after_fix
        if result.status not in ("pass", "unsupported")
    ]


@pytest.mark.parametrize("name", FIXABLE_FAULTS)
def test_the_files_pass_afterwards(model, tmp_path, name):
    FAULTS[name][3](model)
    report = run_fix(model, tmp_path / "fixed")
    assert report.written_files and set(report.written_files) == read_files(tmp_path / "fixed").keys()
    assert unexpected_results(report) == []


@pytest.mark.parametrize("name", FIXABLE_BASE_FAULTS)
def test_base_models_values_are_restored(model, tmp_path, name):
    BASE_FAULTS[name][3](model, base := Folder(tmp_path / "base").before_tuning())
    report = run_fix(model, tmp_path / "fixed", base=str(base.path))
    assert report.written_files and unexpected_results(report) == []


@pytest.mark.parametrize("name", [None, "template raises", "untrained header token"])
def test_nothing_is_written_without_an_unambiguous_fix(model, tmp_path, name):
    if name:
        FAULTS[name][3](model)
    report = run_fix(model, tmp_path / "fixed")
    assert not (tmp_path / "fixed").exists() and "wrote nothing" in next(report.terminal_lines())


def test_tying_the_head_says_what_it_assumes(model, tmp_path):
    FAULTS["no head"][3](model)
    assert "The fix assumes that" in "\n".join(run_fix(model, tmp_path / "fixed").terminal_lines())
    assert json.loads((tmp_path / "fixed" / "config.json").read_text())["tie_word_embeddings"] is True


def test_legacy_rope_keys_are_added(model, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    model.set("config.json", rope_theta=..., rope_scaling=..., rope_parameters=rope)
    assert unexpected_results(run_fix(model, tmp_path / "fixed")) == []
    config = json.loads((tmp_path / "fixed" / "config.json").read_text())
    assert config == model.json("config.json") | {"rope_theta": 5e5}


def test_the_command_reports_the_model_as_given_and_changes_one_value(model, tmp_path):
    text = f'{{\r\n\t"note":"caf\\u00e9 é", "top_p": 0.90,\r\n\t"eos_token_id" : {EOS}\r\n}}'
    model.write("generation_config.json", text)
    arguments = ["check", model.path, "--runtime=files", "--property=special.stop", "--out", tmp_path / "out"]
    process = support.command(*arguments, "--fix", tmp_path / "fixed")
    assert process.returncode == 1 and f'"eos_token_id" : [{EOS}, {STOP}]' in process.stdout
    [result] = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert result["status"] == "fail"
    corrected = text.replace(f": {EOS}", f": [{EOS}, {STOP}]").encode()
    assert read_files(tmp_path / "fixed") == {"generation_config.json": corrected}


@pytest.mark.parametrize("place", [".", "fixed", "../link"])
def test_the_models_folder_is_refused(model, tmp_path, place):
    FAULTS["nothing stops"][3](model)
    (tmp_path / "link").symlink_to(model.path)
    before = read_files(model.path)
    process = support.command("check", model.path, "--fix", model.path / place, "--out", tmp_path / "out")
    assert process.returncode == 2 and "never writes into" in process.stderr
    assert read_files(model.path) == before


def test_the_first_llama_3_instruct_stops_afterwards(session, tmp_path):
    published = write_llama_3_as_first_published(tmp_path / "published")
    options = Options(models=(str(published),), fix=tmp_path / "fixed", properties=("special.stop",))
    assert write_fixes(options, published).written_files == ["config.json"]
    for file in published.iterdir():
        if file.name != "config.json":
            (tmp_path / "fixed" / file.name).symlink_to(file)
    assert support.judge(session, published, "files", "special.stop").status == "fail"
    assert support.judge(session, tmp_path / "fixed", "files", "special.stop").status == "pass"


def test_another_models_files_are_not_replaced(model, tmp_path):
    final = Folder(tmp_path / "run")
    checkpoint = Folder(final.path / "checkpoint-500")
    FAULTS["turn end does not stop"][3](checkpoint)
    for absent in ([], ["generation_config.json"]):  # --fix must not add a file there either
        final.remove(*absent)
        before = {file: file.read_bytes() for file in final.path.glob("*.json")}
        with pytest.raises(UsageError, match="was not written by --fix"):
            run_fix(checkpoint, final.path, properties=("special.stop",))
        assert {file: file.read_bytes() for file in final.path.glob("*.json")} == before


def test_only_files_from_an_earlier_fix_are_replaced_or_deleted(model, tmp_path):
    out, properties = tmp_path / "fixed", ("special.stop", "pad")
    out.mkdir()
    (out / "notes.json").write_text("mine")
    FAULTS["turn end does not stop"][3](model)
    assert run_fix(model, out, properties=properties).written_files == ["generation_config.json"]

    other = Folder(tmp_path / "other")
    FAULTS["pad is text"][3](other)
    run_fix(other, out, properties=properties)
    assert read_files(out).keys() == {"notes.json", "tokenizer_config.json"}

    written = (out / "tokenizer_config.json").read_bytes()
    (out / "tokenizer_config.json").write_bytes(written + b" ")
    with pytest.raises(UsageError, match="has changed since"):
        run_fix(other, out, properties=properties)
    (out / "tokenizer_config.json").write_bytes(written)
    assert "deleted" in next(
        run_fix(Folder(tmp_path / "healthy"), out, properties=properties).terminal_lines()
    )
    assert read_files(out) == {"notes.json": b"mine"}


@pytest.mark.parametrize("place", ["store", "hub/models--org--name/snapshots/abc", "linked/new"])
def test_symlink_targets_and_the_hub_cache_are_refused(model, tmp_path, place):
    FAULTS["turn end does not stop"][3](model)
    for folder in ("store", "hub/models--org--name/snapshots/abc", "linked"):
        (tmp_path / folder).mkdir(parents=True)
    file = model.path / "generation_config.json"
    file.symlink_to(file.rename(tmp_path / "store" / file.name))
    (model.path / "more").symlink_to(tmp_path / "linked")
    with pytest.raises(UsageError, match="never writes into"):
        write_fixes(Options(models=(str(model.path),), fix=tmp_path / place), model.path)


def rename_pad(model, name):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        model.write(file, (model.path / file).read_text().replace("<|pad|>", name))
    model.set("tokenizer_config.json", pad_token="<|stop|>")


@pytest.mark.parametrize("name", ["<|sql|>", "<|scratchpad|>", "<|reserved_7|>"])
@pytest.mark.parametrize("weights", [True, False])
def test_a_token_that_may_have_been_trained_does_not_become_the_pad(model, tmp_path, name, weights):
    rename_pad(model, name)
    if not weights:
        model.remove("model.safetensors")
    assert run_fix(model, tmp_path / "fixed", properties=("pad",)).written_files == []


def test_a_reserved_token_becomes_the_pad_if_none_of_its_rows_was_trained(model, tmp_path):
    rename_pad(model, "<|sql|>")
    model.set_rows(EMBEDDING, [RESERVED], 0)
    assert run_fix(model, tmp_path / "fixed", properties=("pad",)).written_files == []
    model.set_rows(HEAD, [RESERVED], 0)
    run_fix(model, tmp_path / "fixed", properties=("pad",))
    assert json.loads((tmp_path / "fixed/tokenizer_config.json").read_text())["pad_token"] == "<|reserved_0|>"
