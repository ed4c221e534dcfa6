"""With one whole feature broken in a private copy of a real runtime, the run is red and nothing is fixed."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import command

# The file to which code is appended, the code, and the model and properties that must go red.
PLANTED = {
    "transformers": {
        "generate raises": (
            "generation/utils.py",
            "def _raise(*_, **__): raise ValueError('planted')\nGenerationMixin.generate = _raise",
            "llama32",
            ["cache.reuse", "pad.batch", "pad.no_collision"],
        ),
        "a cache class crashes": (
            "cache_utils.py",
            "def _raise(*_, **__): raise RuntimeError('planted')\nStaticLayer.update = _raise",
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
        "a plain cache refuses to be trimmed": (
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
            "def _raise(*_, **__): raise ValueError('planted')\nResponseGenerator._tokenize = _raise",
            "tiny:llama",
            ["cache.reuse"],
        ),
        "penalties are ignored": (
            "sample_utils.py",
            "make_logits_processors = lambda *_, **__: []",
            "tiny:llama",
            ["cache.reuse"],
        ),
        "batches are gone": (
            "generate.py",
            "_Batch = BatchGenerator\ndel BatchGenerator",
            "tiny:llama",
            ["pad.batch"],
        ),
        "a known fault's place has another": (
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
# The rest run at night.
SAMPLE = ("rows are not selected", "a model loses paged attention", "a plain cache refuses to be trimmed")


def private_copy(folder, runtime, file=None, code=""):
    """An interpreter under which the runtime is a tree of links, but for the one file."""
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


def check(folder, runtime, python, models, properties):
    flags = [
        f"--runtime={runtime}",
        f"--python={runtime}={python}",
        *(f"--property={id}" for id in properties),
    ]
    done = command("check", *models, *flags, "--effort=quick", "--out=out", cwd=folder)
    return done, json.loads((folder / "out/results.json").read_bytes())["results"]


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        pytest.param(runtime, name, marks=() if name in SAMPLE else pytest.mark.nightly)
        for runtime in PLANTED
        for name in PLANTED[runtime]
    ],
)
def test_a_broken_copy_is_red(tmp_path, runtime, name):
    file, code, model, properties = PLANTED[runtime][name]
    done, results = check(tmp_path, runtime, private_copy(tmp_path, runtime, file, code), [model], properties)
    assert done.returncode in (1, 2), done.stdout
    assert {result["status"] for result in results} <= {"fail", "error"}, done.stdout
    assert not any(result["stale"] or "bug in llm-conformance" in result["reason"] for result in results)
    new = [finding for result in results for finding in result["findings"] if finding["status"] == "fail"]
    assert [finding["summary"] for finding in new if not finding["reproduced"]] == [], done.stdout


@pytest.mark.nightly
@pytest.mark.parametrize("runtime", PLANTED)
def test_the_clean_copy_is_green(tmp_path, runtime):
    models = {model for _, _, model, _ in PLANTED[runtime].values()}
    properties = {id for *_, ids in PLANTED[runtime].values() for id in ids}
    done, results = check(
        tmp_path, runtime, private_copy(tmp_path, runtime), sorted(models), sorted(properties)
    )
    assert done.returncode == 0, done.stdout
    judged = {
        (result["model"], result["property"]) for result in results if result["status"] in ("pass", "known")
    }
    assert judged >= {(model, id) for _, _, model, ids in PLANTED[runtime].values() for id in ids}
