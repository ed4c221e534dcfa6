"""A run overwrites nothing that it reads, and its reports hold no key and no absolute path."""

import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
from folders.faults import TOKENIZER_FAULTS
from folders.writer import Folder

import llm_conformance
from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.harness.cli import main
from llm_conformance.harness.destinations import raise_if_output_overwrites_baseline
from llm_conformance.reports.errors import UsageError

QUICK = ["--runtime=files", "--effort=quick", "-j1"]
STOP = [*QUICK, "--property=special.stop"]


def break_stop(model):
    TOKENIZER_FAULTS["turn end does not stop"][3](model)
    return model


def written(folder):
    for file in filter(lambda each: each.is_file(), folder.rglob("*")):
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                yield from ((name, archive.read(name)) for name in archive.namelist())
        else:
            yield str(file), file.read_bytes()


@pytest.mark.parametrize(
    ("baseline", "out", "refused"),
    [
        ("reports", "reports/latest", True),
        ("reports", "reports/not/yet", True),
        ("reports", "link", True),
        ("link", "reports/latest", True),
        ("link/results.json", "reports/../reports/latest", True),
        ("kept.json", "reports/latest", True),
        ("reports/latest", "reports/latest/next", False),
        ("reports/latest", "reports", False),
    ],
)
def test_a_baseline_is_kept_under_any_name(tmp_path, baseline, out, refused):
    (tmp_path / "reports/latest").mkdir(parents=True)
    (tmp_path / "reports/latest/results.json").touch()
    (tmp_path / "link").symlink_to("reports/latest")
    (tmp_path / "kept.json").symlink_to("link/results.json")
    if refused:
        with pytest.raises(UsageError, match="overwrite its baseline"):
            raise_if_output_overwrites_baseline(tmp_path / baseline, tmp_path / out)
    else:
        raise_if_output_overwrites_baseline(tmp_path / baseline, tmp_path / out)


def test_the_command_keeps_a_baseline_that_is_a_folder_of_runs(model, tmp_path):
    assert support.command("check", model.path, *STOP, cwd=tmp_path).returncode == 0
    kept = (tmp_path / "reports/latest/results.json").read_bytes()
    done = support.command("check", break_stop(model).path, *STOP, "--baseline=reports", cwd=tmp_path)
    assert done.returncode == 2 and "overwrite its baseline" in done.stderr
    assert (tmp_path / "reports/latest/results.json").read_bytes() == kept


def test_a_run_from_inside_the_model_leaves_it_alone(model, tmp_path):
    before, environ = (
        sorted(break_stop(model).path.rglob("*")),
        {"LLM_CONFORMANCE_CACHE": str(tmp_path / "c")},
    )
    flags = ["--base=.", "--property=base.tokenizer", *STOP]  # which draws texts with Hypothesis
    done = support.command("check", ".", *flags, cwd=model.path, env=environ)
    [page] = tmp_path.rglob("report.html")
    assert done.returncode == 1 and str(page) in done.stdout
    done = support.command("check", ".", *STOP, "--out=reports", cwd=model.path, env=environ)
    assert done.returncode == 2 and "never writes into" in done.stderr
    assert sorted(model.path.rglob("*")) == before


@pytest.mark.parametrize("out", [None, "same"])
def test_calls_at_the_same_time_get_their_own_results(model, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    models = [model.path, break_stop(Folder(tmp_path / "broken")).path]
    options = {"runtimes": ["files"], "properties": ["special.stop"]} | ({"out": out} if out else {})
    with ThreadPoolExecutor() as pool:
        healthy, broken = pool.map(lambda path: llm_conformance.check(path, **options), models)
    assert [[result.status for result in each.results] for each in (healthy, broken)] == [["pass"], ["fail"]]
    assert (healthy.out == broken.out) == bool(out)


def test_no_report_holds_a_path_and_baselines_and_replays_still_find_the_model(tmp_path):
    private, out = tmp_path / "alice smith", tmp_path / "out"
    models = [break_stop(Folder(private / run / "model")) for run in ("one", "two")]
    models[0].set("config.json", _name_or_path=str(tmp_path / "trained-from"))
    arguments = ["check", *(each.path for each in models), *STOP]
    done = support.command("check", private / "absent", *arguments[1:], "--out", out)
    assert str(models[0].path) in done.stdout
    leaks = [str(tmp_path).encode(), b"alice"]
    assert [name for name, content in written(out) if any(leak in content for leak in leaks)] == []

    results = json.loads((out / "results.json").read_bytes())["results"]
    assert len({result["model"] for result in results}) == 3
    bundle = out / next(finding["repro"] for result in results for finding in result["findings"])
    assert support.command("replay", bundle).returncode == 1
    elsewhere = support.command("replay", bundle, env={"LLM_CONFORMANCE_CACHE": str(tmp_path / "cache")})
    assert elsewhere.returncode == 2 and "--model" in elsewhere.stdout
    assert support.command(*arguments, "--baseline", out, "--out", tmp_path / "next").returncode == 0


def test_results_that_hold_paths_still_pair_with_new_ones(model, tmp_path):
    new, old = tmp_path / "new", tmp_path / "old"
    support.command("check", model.path, *STOP, "--out", new)
    content = json.loads((shutil.copytree(new, old) / "results.json").read_bytes())
    content["results"][0]["model"] = str(model.path)
    (old / "results.json").write_text(json.dumps(content))
    assert main(["diff", str(old), str(new)]) == 0
    assert main(["report", str(old), "--out", str(tmp_path / "page")]) == 0
    assert [name for name, text in written(tmp_path / "page") if str(tmp_path).encode() in text] == []


def test_offline_a_cached_model_needs_only_the_files_that_runtimes_read(model, tmp_path, monkeypatch):
    commit, repository = "c0ffee" * 6 + "c0ff", tmp_path / "hub/models--org--name"
    snapshot = shutil.copytree(model.path, repository / "snapshots" / commit)
    names = [*(file.name for file in snapshot.iterdir()), "README.md", "trainer_state.json"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in names}}
    for name, content in {"refs/main": commit, f"trees/{commit}.json": json.dumps(listing)}.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(content)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve_model_argument("org/name").revision == commit
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(Unreachable, match="not fully cached"):
        resolve_model_argument("org/name")
