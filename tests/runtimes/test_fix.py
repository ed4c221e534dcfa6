"""`--fix` mends what has one right answer, changes nothing else, and leaves the model alone."""

import json

import pytest
import support
from folders.base_faults import BASE_FAULTS
from folders.faults import TOKENIZER_FAULTS
from folders.weight_faults import WEIGHT_FAULTS
from folders.writer import EOS, STOP, Folder

from llm_conformance.harness.fix import write_fixes
from llm_conformance.harness.options import Effort, Options

FAULTS = TOKENIZER_FAULTS | WEIGHT_FAULTS
MENDED = [
    *("add_eos_token left on", "turn end does not stop", "nothing stops", "stop id as a string"),
    *("pad is text", "pad id 0", "pad is no token", "pad is EOS", "pad is in prompts", "pad of -1"),
    *("config.json as utf-8-sig", "tokenizer.json as utf-16", "a size as a float", "a flag as text"),
    *("no head", "no head and no flag", "tied head trained apart"),
]
RESTORED = [
    *("eos_no_longer_ends_turns", "stop_lost", "bos_changed", "eos_appended", "pad_is_eos", "pad_is_a_word"),
    *("template_lost", "line_break_lost", "theta_changed", "theta_lost", "scaling_lost", "window_lost"),
    "sampling_lost",
]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def fixed(model, out, **options):
    before = contents(model.path)
    done = write_fixes(
        Options(models=(str(model.path),), fix=out, effort=Effort.QUICK, **options), model.path
    )
    assert contents(model.path) == before
    return done


def complaints(done):
    return [(r.reason, r.findings) for r in done.after if r.status not in ("pass", "unsupported")]


@pytest.mark.parametrize("name", MENDED)
def test_the_files_pass_afterwards(model, tmp_path, name):
    FAULTS[name][3](model)
    done = fixed(model, tmp_path / "fixed")
    assert done.files and set(done.files) == contents(tmp_path / "fixed").keys()
    assert complaints(done) == []


@pytest.mark.parametrize("name", RESTORED)
def test_what_the_base_had_is_restored(model, tmp_path, name):
    BASE_FAULTS[name][3](model, base := Folder(tmp_path / "base"))
    done = fixed(model, tmp_path / "fixed", base=str(base.path))
    assert done.files and complaints(done) == []


@pytest.mark.parametrize("name", [None, "template raises", "untrained header"])
def test_nothing_is_written_without_one_right_answer(model, tmp_path, name):
    if name:
        FAULTS[name][3](model)
    done = fixed(model, tmp_path / "fixed")
    assert not (tmp_path / "fixed").exists() and "wrote nothing" in next(done.lines())


def test_tying_the_head_says_what_it_assumes(model, tmp_path):
    FAULTS["no head"][3](model)
    assert "The fix assumes that" in "\n".join(fixed(model, tmp_path / "fixed").lines())
    assert json.loads((tmp_path / "fixed" / "config.json").read_text())["tie_word_embeddings"] is True


def test_rope_is_also_spelled_as_older_releases_read_it(model, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    model.set("config.json", rope_theta=..., rope_scaling=..., rope_parameters=rope)
    assert complaints(fixed(model, tmp_path / "fixed")) == []
    config = json.loads((tmp_path / "fixed" / "config.json").read_text())
    assert config == model.json("config.json") | {"rope_theta": 5e5}


def test_the_command_reports_the_model_as_given_and_changes_one_value(model, tmp_path):
    text = f'{{\r\n\t"note":"caf\\u00e9 é", "top_p": 0.90,\r\n\t"eos_token_id" : {EOS}\r\n}}'
    model.write("generation_config.json", text)
    arguments = ["check", model.path, "--runtime=files", "--property=special.stop", "--out", tmp_path / "out"]
    done = support.command(*arguments, "--fix", tmp_path / "fixed")
    assert done.returncode == 1 and f'"eos_token_id" : [{EOS}, {STOP}]' in done.stdout
    [result] = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert result["status"] == "fail"
    mended = text.replace(f": {EOS}", f": [{EOS}, {STOP}]").encode()
    assert contents(tmp_path / "fixed") == {"generation_config.json": mended}


@pytest.mark.parametrize("place", [".", "fixed", "../link"])
def test_the_models_folder_is_refused(model, tmp_path, place):
    FAULTS["nothing stops"][3](model)
    (tmp_path / "link").symlink_to(model.path)
    before = contents(model.path)
    done = support.command("check", model.path, "--fix", model.path / place, "--out", tmp_path / "out")
    assert done.returncode == 2 and "never writes into" in done.stderr
    assert contents(model.path) == before


def test_the_first_llama_3_instruct_stops_afterwards(session, tmp_path):
    published = support.shared("models/meta-llama/Meta-Llama-3-8B-Instruct")
    options = Options(models=(str(published),), fix=tmp_path / "fixed", properties=("special.stop",))
    assert write_fixes(options, published).files == ["config.json"]
    for file in published.iterdir():
        if file.name != "config.json":
            (tmp_path / "fixed" / file.name).symlink_to(file)
    assert support.judge(session, published, "files", "special.stop").status == "fail"
    assert support.judge(session, tmp_path / "fixed", "files", "special.stop").status == "pass"
