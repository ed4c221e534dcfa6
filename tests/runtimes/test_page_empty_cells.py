"""What the report page says about a cell that was not tested, and whether its advice works."""

import json
import shlex
import shutil

import pytest
from page_support import servers_run, unsupported
from report_support import result
from support import command

from llm_conformance.adapters.protocol import functions_marked_with
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.rules import properties
from llm_conformance.reports.page import next_steps
from llm_conformance.reports.page.areas import Area, area_of
from llm_conformance.reports.results import Run, Status

CHECK = "llm-conformance check"


def test_rows_and_columns_in_which_nothing_was_tested_are_left_out(browser, show):
    run = servers_run()
    run.results += [
        unsupported("no tools", runtime=name, property="tools.parse") for name in ("thin", "shaky")
    ]
    run.results.append(unsupported(runtime="shaky", property="weights.shapes"))
    show(run, "?model=m")
    assert browser.texts(".matrix thead tr") == [
        "Server API and tools thin 1 steady 1 shaky 1",
        "Tokenizer and chat library 1 steady 1 shaky 1",
    ]
    assert browser.texts(".matrix tbody th") == ["serve.text", "serve.stop", "roundtrip.text"]
    browser.click(".omitted summary")
    assert browser.texts(".omitted .count") == ["6 cells"]
    assert browser.texts(".omitted .reason")[0] == "Not tested: no tools"
    assert browser.texts(".omitted .command") == [f"{CHECK} agent --property tools.parse"]
    assert "checks only the model's files" in browser.texts(".omitted li")[-1]


def test_an_empty_cell_gives_its_reason_and_leads_to_where_the_property_was_tested(browser, show):
    show(servers_run(), "?status=unsupported")
    browser.click("td[data-status=unsupported] button")
    assert browser.texts("dialog h3") == ["serve.stop on thin 1, with m"]
    assert browser.texts("dialog .reason") == ["Not tested: thin cannot load it"]
    assert browser.texts("dialog .step") == [
        "Use another runtime. This model was tested on steady, shaky. Show"
    ]
    browser.click("dialog .step a")
    assert browser.texts("td[data-status=pass]") == ["✓pass", "✓pass"] and not browser.texts("dialog")
    assert browser.is_in_view("td[data-status=pass]")


def test_a_cell_that_was_not_run_gives_the_command_that_runs_it(browser, show):
    show(Run([result("pass"), result("pass", runtime="s", property="q")]))
    browser.click("td:not([data-cell]) button")
    assert browser.texts("dialog .command") == [f"{CHECK} m --runtime s --property p"]


@pytest.mark.parametrize(
    ("cell", "settings", "commands"),
    [
        (
            unsupported(left_out=["blocked-by-cache.prefix"], property="cache.reuse"),
            {},
            [f"{CHECK} m --runtime r --property cache.prefix"],
        ),
        (
            unsupported(runtime="files", property="weights.trained", model="o/m", model_revision="abc"),
            {},
            [f"{CHECK} o/m --runtime files --property weights.trained --real-weights"],
        ),
        (
            unsupported(runtime="llama.cpp", property="cache.prefix"),
            {"real_weights": True},
            [f"{CHECK} m --property cache.prefix"],
        ),
        (
            unsupported(model=".../1234/m", property="chat.agrees"),
            {},
            [f"{CHECK} PATH --property chat.agrees", f"{CHECK} llama32 --property chat.agrees"],
        ),
        (
            unsupported(model="--python=r=x", property="chat.agrees"),
            {},
            [f"{CHECK} PATH --property chat.agrees"],
        ),
        (unsupported(runtime="files", property="cache.prefix", left_out=[]), {}, []),
        (result("missing", "other"), {}, ["llm-conformance list", f"{CHECK} PATH"]),
    ],
)
def test_the_step_depends_on_ids_and_settings_and_not_on_the_reasons_words(cell, settings, commands):
    for reason in ("", "give --base; see serve.stop; the chat template has no weights"):
        cell.reason = reason
        steps = next_steps.Explainer(Run([cell], settings=settings)).explain(cell).steps
        assert [step.command for step in steps][: len(commands) or None] == commands


def test_the_tables_agree_with_the_suites_and_the_adapters():
    for id, rules in properties().items():
        assert area_of(id) is not Area.OTHER, id
        assert (area_of(id) is Area.FILES) == all(rule.files for rule in rules), id
    server_only = [
        name
        for name, module in installed_adapters().items()
        if [provider.provides for provider in functions_marked_with(module, "provides")] == [Server]
    ]
    assert sorted(server_only) == sorted(next_steps.SERVER_ONLY_RUNTIMES)
    assert all(
        id in properties() and name in PROFILES for id, (_, name) in next_steps.MODEL_REQUIREMENTS.items()
    )


@pytest.mark.parametrize(
    ("runtime", "property_id", "removed_file", "restriction"),
    [
        ("files", "base.config", None, []),
        ("files", "weights.trained", "model.safetensors", []),
        ("files", "tools.prompt", None, ["--runtime=files"]),
        ("tiktoken", "special.ids", None, ["--runtime=tiktoken", "--runtime=tokenizers"]),
    ],
)
@pytest.mark.nightly
def test_the_suggested_command_gets_the_property_tested(
    runtime, property_id, removed_file, restriction, browser, model, tmp_path
):
    """`restriction` only saves time, where the command would try every installed runtime."""

    def statuses(*arguments):
        done = command(*arguments, "--effort=quick", "--out=out", cwd=tmp_path)
        assert (tmp_path / "out/results.json").exists(), done.stderr
        cells = json.loads((tmp_path / "out/results.json").read_text(encoding="utf-8"))["results"]
        return [Status(cell["status"]) for cell in cells if cell["property"] == property_id]

    complete = shutil.copytree(model.path, tmp_path / "complete")
    if removed_file:
        model.remove(removed_file)
    first_run = statuses("check", f"./{model.path.name}", f"--runtime={runtime}", f"--property={property_id}")
    assert first_run == [Status.UNSUPPORTED]
    browser.open((tmp_path / "out/report.html").as_uri())
    _, *arguments = shlex.split(browser.texts(".omitted .command")[0])
    arguments = [complete if word in ("PATH", "BASE") else word for word in arguments]
    assert any(status.judged for status in statuses(*arguments, *restriction))
