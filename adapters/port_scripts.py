"""The part of a port's repro script that builds a tiny model in transformers and saves it."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.ports import save_checkpoint
from llm_conformance.adapters.shared.templates import Lines, keywords, without_defaults

if TYPE_CHECKING:
    from llm_conformance.adapters.protocol import FailedCase
    from llm_conformance.adapters.values import PortCase


def describe_checkpoint(config: dict[str, Any], form: dict[str, Any], case: PortCase) -> dict[str, Any]:
    """Runs in the worker. `added` has the keys that only the published form of config.json has."""
    from transformers import AutoConfig, PretrainedConfig

    def written(declared: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint({"config": config, "form": form}, {**case, "declared": declared}, folder)
            return json.loads(Path(folder, "config.json").read_text())

    present = json.loads(PretrainedConfig().to_json_string(use_diff=False)) | written(None)
    added = {
        name: value
        for name, value in written(case["declared"]).items()
        if present.get(name, ...) != value and name != "_name_or_path"
    }
    needed = without_defaults(config | case["change"], lambda each: AutoConfig.for_model(**each).to_dict())
    return {"config": needed, "added": added}


def saved_checkpoint(case: FailedCase, reads_config: bool = True) -> Lines:
    """Defines `original`, the model in transformers, and `folder`, which holds its checkpoint."""
    config, form = case.load.arguments["config"], case.load.arguments["form"]
    described = case.call(describe_checkpoint, config=config, form=form, case=case.input)
    lines = [
        "import tempfile",
        "import torch",
        "from pathlib import Path",
        "from transformers import AutoConfig, AutoModelForCausalLM",
        "torch.manual_seed(0)",
        f"config = AutoConfig.for_model({keywords(case, described['config'])})",
        "original = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)",
        "for weight in original.parameters():  # The default weights are too small to show much.",
        "    weight += torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)",
        "folder = Path(tempfile.mkdtemp())",
        "original.save_pretrained(folder)",
    ]
    if reads_config and described["added"]:
        lines += [
            "import json",
            "# Published configs have these keys too.",
            f"published = dict({keywords(case, described['added'])})",
            'file = folder / "config.json"',
            "file.write_text(json.dumps(json.loads(file.read_text()) | published))",
        ]
    if case.input["declared"] is not None and form["tensors"]:
        lines += [
            "import re",
            "from safetensors.torch import load_file, save_file",
            'tensors = load_file(folder / "model.safetensors")  # Published checkpoints name them otherwise.',
            *(
                f"tensors = {{re.sub({case.literal(old)}, {case.literal(new)}, name): value.clone() "
                "for name, value in tensors.items()}"
                for old, new in form["tensors"].items()
            ),
            'save_file(tensors, folder / "model.safetensors")',
        ]
    return [*lines, ""]


# Follows the lines that set `ids` and `actual`, the port's log probabilities after each of those ids.
COMPARISON = [
    "import sys",
    "expected = original(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)",
    'print("expected: likeliest tokens", expected.argmax(-1).tolist())',
    'print("actual:   likeliest tokens", actual.argmax(-1).tolist())',
    'print("largest difference in log probability:", (actual - expected).abs().max().item())',
    "sys.exit(0 if torch.allclose(actual, expected, atol=0.005 * expected.std().item()) else 1)",
]
