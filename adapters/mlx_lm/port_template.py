"""The repro script for a difference between mlx-lm's port of an architecture and transformers."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.mlx_lm import port
from llm_conformance.adapters.mlx_lm.templates import START
from llm_conformance.adapters.ports import save_checkpoint
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.shared.templates import Lines, keywords, without_defaults

if TYPE_CHECKING:
    from collections.abc import Iterator

    from llm_conformance.adapters.values import PortCase


def describe_checkpoint(config: dict[str, Any], form: dict[str, Any], case: PortCase) -> dict[str, Any]:
    """Runs in the worker. `added` has the keys that mlx-lm reads from the published form alone."""
    from mlx_lm.utils import _get_classes
    from transformers import AutoConfig

    def written(declared: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint({"config": config, "form": form}, {**case, "declared": declared}, folder)
            return json.loads(Path(folder, "config.json").read_text())

    saved, added = written(None), {}
    if case["declared"] is not None:
        published = written(case["declared"])
        fields = _get_classes(published)[1].__dataclass_fields__
        added = {
            name: value
            for name, value in published.items()
            if name in fields and saved.get(name, ...) != value
        }
    needed = without_defaults(config | case["change"], lambda each: AutoConfig.for_model(**each).to_dict())
    return {"config": needed, "added": added}


@template(port.ported_logits, claims=["published form", "saved form", "changed setting"])
def port_script(case: FailedCase) -> Iterator[Lines]:
    described = case.call(describe_checkpoint, **case.load.arguments, case=case.input)
    lines = [
        "import sys",
        "import tempfile",
        "import torch",
        "from pathlib import Path",
        "from mlx_lm.utils import load_model",
        "from transformers import AutoConfig, AutoModelForCausalLM",
        *START,
        "torch.manual_seed(0)",
        f"config = AutoConfig.for_model({keywords(case, described['config'])})",
        "original = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)",
        "for weight in original.parameters():  # The default weights are too small to show much.",
        "    weight += torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)",
        "folder = Path(tempfile.mkdtemp())",
        "original.save_pretrained(folder)",
    ]
    if described["added"]:
        lines += [
            "import json",
            f"published = dict({keywords(case, described['added'])})  # Published configs have these keys "
            f"too.",
            'file = folder / "config.json"',
            "file.write_text(json.dumps(json.loads(file.read_text()) | published))",
        ]
    lines += ["", "ported, _ = load_model(folder)"]
    if case.raised:
        yield [*lines, 'print("The checkpoint loads.")']
        return
    yield [
        *lines,
        f"ids = [{case.input['tokens']}]",
        "expected = original(torch.tensor(ids), use_cache=False).logits[0]",
        "actual = torch.tensor(ported(mx.array(ids))[0].tolist())",
        'print("expected: likeliest tokens", expected.argmax(-1).tolist())',
        'print("actual:   likeliest tokens", actual.argmax(-1).tolist())',
        'print("largest logit difference:", (actual - expected).abs().max().item())',
        "sys.exit(0 if torch.allclose(actual, expected, atol=0.01 * expected.std().item()) else 1)",
    ]
