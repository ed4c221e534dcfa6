"""Each script template exits 0 on a healthy model. test_ledger_repros.py runs them on the faults."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest
import support

from llm_conformance.adapters.errors import Missing, Raised
from llm_conformance.adapters.mlx_lm.port_template import port_script
from llm_conformance.adapters.protocol import FailedCase, functions_marked_with
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.adapters.roles import ShortHead, Twin
from llm_conformance.adapters.shared.templates import keywords, without_defaults
from llm_conformance.adapters.torchtune.templates import repro_script_for_port
from llm_conformance.fixtures.twins.reference import ReferenceModel
from llm_conformance.harness.repro import in_worker, templates
from llm_conformance.harness.repro.literals import literal

IDS = [8, 45, 82, 119, 44, 8, 45, 82]
CHUNKS = [[8, 45, 82], [119], [44, 81]]
FORKS = [["extend", [8, 45]], ["fork", 0], ["extend", [82]], ["switch", 0], ["trim", 1], ["extend", [119]]]
SAVES = [["extend", [8, 45]], ["save", 0], ["extend", [82]], ["load", 0], ["extend", [119]]]
RESETS = [["extend", [8, 45]], ["reset", 0], ["extend", [82]]]
ROLLBACK = [["extend", [8]], ["extend", [45]], ["extend", [82, 119]], ["trim", 1], ["extend", [44]]]
REORDERS = [["extend", [[8], [45]]], ["reorder", [1, 0]], ["extend", [[82], [119]]]]
SELECTS = [["extend", [[8], [45]]], ["repeat", 2], ["select", [3, 0]], ["extend", [[82], [119]]]]
MERGES = [["extend", [[8]]], ["merge", [[[45], [82]], [[44]]]], ["select", [2, 1]], ["extend", [[81], [43]]]]
EXTRACTS = [["merge", [[[8]], [[45, 82]]]], ["extract", [1, [119]]]]
FORCED = {"rows": [{"prompt": [8, 45], "says": [82, 44, 9], "limit": 6, "stops": [[44]]}], "options": {}}
PENALTY = {"prompt": [8, 8], "options": {"repetition_penalty": 1.5}}
SESSION = {
    "requests": [{"add": IDS}, {"after": 0, "add": [43]}, {"after": 1, "drop": 1, "add": [80]}],
    "generate": 2,
    "options": {},
    "sampling": {},
}


def batch(*prompts, **options):
    return {"prompts": list(prompts), "generate": 3, "options": options}


def cached(kind, quantized=None):
    if quantized:
        return {"options": {"cache": kind}, "oracle_options": {"cache": kind}, "tolerance": quantized}
    return {"options": {"cache": kind}}


def reference_logits(case):
    return ReferenceModel(case.load.arguments["folder"].path).logits(case.input)[-1:].tolist()


def cold_outputs(case):
    from llm_conformance.adapters.mlx_lm.server_template import session_outputs

    return case.call(session_outputs, folder=case.load.arguments["folder"], session=case.input)


ALL_REUSED = {"expected": [0, 9, 11], "actual": [0, 9, 11]}
# (operation, claim, input, other fields of the FailedCase)
CASES = {
    "transformers": [
        ("cached", "split", CHUNKS, cached("default")),
        ("cached", "split", CHUNKS, cached("static")),
        ("cached", "split", CHUNKS, cached("positioned")),
        ("cached", "split", CHUNKS, cached("fp8", 5e-2)),
        ("history", "history", FORKS, cached("default")),
        ("history", "history", RESETS, cached("static")),
        ("rollback", "rollback", ROLLBACK, {}),
        ("batch_history", "rows", SELECTS, cached("default")),
        ("batch_history", "rows", REORDERS, cached("fp8", 5e-2)),
        ("left_padded_generate", "one prompt", batch(IDS, cache_implementation="static"), {}),
        ("left_padded_generate", "batch", batch([8], IDS, prefill_chunk_size=3, pad_to_multiple_of=3), {}),
        ("padded_forward", "batch", batch([8], IDS, padding_side="left", attn_implementation="eager"), {}),
        ("generate", "steps", batch([8], [45], num_beams=3), {}),
        ("generate", "steps", batch(IDS, prompt_lookup_num_tokens=3), {}),
        ("warm_generate", "reuse", SESSION | {"sampling": {"repetition_penalty": 1.5}}, {}),
        ("warm_generate", "reused tokens", SESSION, ALL_REUSED),
        (
            "continuous_batching",
            "running batch",
            {"rows": [{"prompt": IDS, "generate": 2}], "options": {}},
            {"raised": True},
        ),
        ("forced_generate", "stop tokens", FORCED, {"expected": [{"tokens": [82, 44]}]}),
        ("uncached_eager", "next token", IDS, {"expected": reference_logits}),
        ("penalised_generate", "penalties", PENALTY, {"expected": [8]}),
    ],
    "mlx-lm": [
        ("cached", "split", CHUNKS, cached("max_kv_size") | {"model": "tiny:phi3"}),
        ("cached", "split", CHUNKS, cached("8-bit", 2e-2)),
        ("history", "history", FORKS, cached("default")),
        ("history", "history", SAVES, cached("default")),
        ("batch_history", "rows", MERGES, cached("default")),
        ("batch_history", "rows", EXTRACTS, cached("default")),
        ("batch_generator", "batch", batch([8], IDS, prefill_step_size=3), {}),
        ("prompt_cache", "reuse", SESSION, {}),
        ("stream_generate", "steps", batch(IDS, prefill_step_size=3), {}),
        ("stream_generate", "steps", batch(IDS, draft_model="erring"), {}),
        ("stream_generate", "option applies", batch(IDS, kv_bits=8), {}),
        ("stream_generate", "option applies", batch(IDS, max_kv_size=512), {"model": "tiny:phi3"}),
        ("uncached", "next token", IDS, {"expected": reference_logits}),
        ("logits_processors", "penalties", PENALTY, {"expected": [8]}),
        ("server", "reuse", SESSION, {"expected": cold_outputs}),
        (
            "server",
            "reuse",
            SESSION,
            {"expected": cold_outputs, "raised": True, "actual": Raised("ValueError", "")},
        ),
        ("server", "reused tokens", SESSION, ALL_REUSED),
    ],
    "torchtune": [
        ("cached", "split", CHUNKS, cached("default")),
        ("uncached", "next token", IDS, {"expected": reference_logits}),
        ("sampled_generate", "penalties", {"prompt": [8, 130], "options": {}}, {"expected": [8]}),
    ],
}


def templates_of(runtime):
    return functions_marked_with(installed_adapters()[runtime], "template_for")


def find_template(runtime, name, claim):
    [found] = [
        (function, operation)
        for function in templates_of(runtime)
        for operation in function.template_for.operations
        if operation.__name__ == name and claim in function.template_for.claims
    ]
    return found


@pytest.mark.parametrize("runtime", CASES)
def test_every_template_has_a_case(runtime):
    tested = {find_template(runtime, name, claim)[0] for name, claim, *_ in CASES[runtime]}
    assert tested == set(templates_of(runtime)) - {port_script, repro_script_for_port}  # see test_ports.py


@pytest.mark.parametrize(
    ("runtime", "name", "claim", "input", "fields"),
    [
        pytest.param(
            runtime,
            *case,
            id=f"{runtime}-{case[0]}-{index}",
            marks=pytest.mark.nightly if runtime == "torchtune" or case[0] == "server" else (),
        )
        for runtime, cases in CASES.items()
        for index, case in enumerate(cases)
    ],
)
def test_script_exits_0_on_a_healthy_model(session, tmp_path, runtime, name, claim, input, fields):
    function, operation = find_template(runtime, name, claim)
    fields = dict(fields)
    model = fields.pop("model", "tiny:llama")
    sizes = {"embedding_rows": 136, "head_rows": 128} if claim == "penalties" else {}
    try:
        worker = session.runtime(runtime)
        load = worker.open(session.model(model), ShortHead if sizes else Twin, **sizes).load
    except Missing as reason:
        pytest.skip(str(reason))
    case = FailedCase(
        operation,
        claim,
        input,
        {},
        {},
        False,
        None,
        None,
        None,
        1e-3,
        load,
        templates.MODEL_FOLDER,
        literal,
        worker.call,
    )
    case = replace(case, **{key: value(case) if callable(value) else value for key, value in fields.items()})
    if "folder" in load.arguments:
        (tmp_path / "model").symlink_to(load.arguments["folder"].path)

    scripts = [templates.assemble(lines) for lines in function(case)]
    for source in {scripts[0], scripts[-1]}:  # the last one loads the checkpoint
        ast.parse(source, feature_version=(3, 9))
        (script := tmp_path / "repro.py").write_text(source, encoding="ascii")
        if name == "server":
            process = subprocess.run([sys.executable, script], capture_output=True, text=True)
            status, output = process.returncode, process.stdout + process.stderr
        else:
            status, output = worker.call(in_worker.run_file, path=str(script))
        assert status == 0, f"{source}\n{output}"
        assert case.raised or "actual:" in output  # it did not leave early, as after a refused crop


def test_a_finding_gets_its_script_from_a_template(session):
    [finding] = support.judge(session, "tiny:minimax", "transformers", "cache.history").findings[:1]
    source = (session.options.out / finding.repro / "repro.py").read_text()
    assert "AutoConfig.for_model(" in source and "def " not in source
    assert len(source.splitlines()) <= 45


def test_text_in_a_config_stays_text():
    config = {"a": 'x", b=print(1), c="', "not a name": "\n\u00e9, \\", "lambda": [")"] * 60}
    case = FailedCase(*[None] * 12, literal, None)
    source = templates.assemble([f"config = dict({keywords(case, config)})"])
    exec(source, variables := {})
    assert variables["config"] == config and source.isascii() and source.count("\n") > 3


def test_defaults_and_local_paths_are_left_out_of_a_config():
    def parse(config):
        return {"size": 8, **config, "inner": {"depth": 1, **config["inner"]}}

    config = {"_name_or_path": "/home/me/model", "size": 8, "inner": {"depth": 1, "width": 2}}
    assert without_defaults(config, parse) == {"inner": {"width": 2}}
