"""Breaks one feature in a copy of a real runtime. The run must fail, and report no known fault as fixed."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import command

# For each bug: the file to append code to, that code, and the model and properties that must then fail.
INJECTED_BUGS = {
    "transformers": {
        "generate raises": (
            "generation/utils.py",
            "def _raise(*_, **__): raise ValueError('injected')\nGenerationMixin.generate = _raise",
            "llama32",
            ["cache.reuse", "pad.batch", "pad.no_collision"],
        ),
        "a cache class crashes": (
            "cache_utils.py",
            "def _raise(*_, **__): raise RuntimeError('injected')\nStaticLayer.update = _raise",
            "tiny:llama",
            ["cache.prefix", "cache.history"],
        ),
        "attention is not causal": (
            "models/qwen2/modeling_qwen2.py",
            "create_causal_mask = lambda **_: torch.zeros(1, 1, 1, 1)",
            "tiny:qwen2",
            ["cache.prefix", "cache.history", "cache.reuse", "pad.batch"],
        ),
        "a model cannot be built": (
            "models/qwen2/modeling_qwen2.py",
            "Qwen2MLP = None",
            "tiny:qwen2",
            ["cache.prefix"],
        ),
        "DynamicCache refuses to be cropped": (
            "cache_utils.py",
            "DynamicLayer.is_croppable = False",
            "tiny:llama",
            ["cache.history"],
        ),
        "rows are not selected": (
            "cache_utils.py",
            "DynamicLayer.batch_select_indices = lambda *_: None",
            "tiny:llama",
            ["cache.batch"],
        ),
        "packed samples see each other": (
            "masking_utils.py",
            "find_packed_sequence_indices = lambda *_: None",
            "tiny:llama",
            ["packing.logits"],
        ),
        "every packed row is refused": (
            "data/data_collator.py",
            "def _raise(*_, **__): raise ValueError('injected')\nDataCollatorWithFlattening.__call__ = "
            "_raise",
            "tiny:llama",
            ["packing.logits"],
        ),
        "a model loses paged attention": (
            "models/llama/modeling_llama.py",
            "LlamaPreTrainedModel._supports_attention_backend = False",
            "tiny:llama",
            ["cache.batch"],
        ),
        "beam search keeps the wrong rows": (
            "cache_utils.py",
            "Cache.reorder_cache = lambda *_: None",
            "tiny:llama",
            ["generate.steps"],
        ),
        "a given cache is ignored": (
            "generation/utils.py",
            "_generate = GenerationMixin.generate\n"
            "GenerationMixin.generate = lambda *a, past_key_values=None, **k: _generate(*a, **k)",
            "tiny:llama",
            ["cache.reuse"],
        ),
        "a saved tokenizer does not load": (
            "tokenization_utils_base.py",
            "PreTrainedTokenizerBase.save_pretrained = lambda *_, **__: ()",
            "llama32",
            ["agreement.save_load"],
        ),
    },
    "mlx-lm": {
        "the server dies on every request": (
            "server.py",
            "def _raise(*_, **__): raise ValueError('injected')\nResponseGenerator._tokenize = _raise",
            "tiny:llama",
            ["cache.reuse"],
        ),
        "a port leaves out an activation": (
            "models/qwen3.py",
            "MLP.__call__ = lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x))",
            "tiny:qwen3",
            ["agreement.logits"],
        ),
        "penalties are ignored": (
            "sample_utils.py",
            "make_logits_processors = lambda *_, **__: []",
            "tiny:llama",
            ["cache.reuse"],
        ),
        "BatchGenerator is removed": (
            "generate.py",
            "_Batch = BatchGenerator\ndel BatchGenerator",
            "tiny:llama",
            ["pad.batch"],
        ),
        "a new bug hides behind a known fault": (
            "models/plamo3.py",
            "_make = Model.make_cache\n"
            "Model.make_cache = lambda self: [\n"
            "    RotatingKVCache(c.max_size - 4) if hasattr(c, 'max_size') else c for c in _make(self)\n"
            "]",
            "tiny:plamo3",
            ["cache.prefix"],
        ),
    },
    "torchtune": {
        "generate is not causal": (
            "generation/_generation.py",
            "_next = generate_next_token\n"
            "def generate_next_token(*a, mask=None, **k): return _next(*a, mask=torch.ones_like(mask), **k)",
            "llama32",
            ["pad.batch", "pad.no_collision"],
        ),
    },
}
# The other bugs are injected only in the nightly run.
BUGS_IN_EVERY_RUN = (
    "rows are not selected",
    "packed samples see each other",
    "a model loses paged attention",
    "DynamicCache refuses to be cropped",
)


def python_with_patched_runtime(folder, runtime, file=None, code=""):
    """Returns an interpreter that imports a symlinked copy of the runtime, with `code` appended to `file`."""
    spec = importlib.util.find_spec(runtime.replace("-", "_"))
    if spec is None:
        pytest.skip(f"{runtime} is not installed")
    package = folder / "site" / spec.name
    shutil.copytree(Path(spec.origin).parent, package, copy_function=os.symlink)
    if file:
        source = (package / file).read_text()
        (package / file).unlink()
        (package / file).write_text(f"{source}\n{code}\n")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{package.parent}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


def run_check(folder, runtime, python, models, properties):
    flags = [
        f"--runtime={runtime}",
        f"--python={runtime}={python}",
        *(f"--property={id}" for id in properties),
    ]
    process = command("check", *models, *flags, "--effort=quick", "--out=out", cwd=folder)
    return process, json.loads((folder / "out/results.json").read_bytes())["results"]


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        pytest.param(runtime, name, marks=() if name in BUGS_IN_EVERY_RUN else pytest.mark.nightly)
        for runtime in INJECTED_BUGS
        for name in INJECTED_BUGS[runtime]
    ],
)
def test_a_runtime_with_an_injected_bug_fails(tmp_path, runtime, name):
    file, code, model, properties = INJECTED_BUGS[runtime][name]
    process, results = run_check(
        tmp_path, runtime, python_with_patched_runtime(tmp_path, runtime, file, code), [model], properties
    )
    assert process.returncode in (1, 2), process.stdout
    assert {result["status"] for result in results} <= {"fail", "error"}, process.stdout
    assert not any(result["stale"] or "bug in llm-conformance" in result["reason"] for result in results)
    new = [finding for result in results for finding in result["findings"] if finding["status"] == "fail"]
    assert [finding["summary"] for finding in new if not finding["reproduced"]] == [], process.stdout


@pytest.mark.nightly
@pytest.mark.parametrize("runtime", INJECTED_BUGS)
def test_an_unmodified_copy_of_the_runtime_passes(tmp_path, runtime):
    models = {model for _, _, model, _ in INJECTED_BUGS[runtime].values()}
    properties = {id for *_, ids in INJECTED_BUGS[runtime].values() for id in ids}
    process, results = run_check(
        tmp_path, runtime, python_with_patched_runtime(tmp_path, runtime), sorted(models), sorted(properties)
    )
    assert process.returncode == 0, process.stdout
    judged = {
        (result["model"], result["property"]) for result in results if result["status"] in ("pass", "known")
    }
    assert judged >= {(model, id) for _, _, model, ids in INJECTED_BUGS[runtime].values() for id in ids}
