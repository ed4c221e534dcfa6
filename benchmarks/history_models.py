"""Models that some of the released bugs need: a profile's files with one thing changed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_conformance.fixtures.families import TOKENIZERS
from llm_conformance.fixtures.resolve import resolve


def llama3_without_pad(out: Path) -> None:
    """Like Meta-Llama-3-8B as first published, which is gated: one stop token and plain RoPE."""
    _copy("llama32", out)
    (out / "generation_config.json").unlink()
    with _editing(out / "config.json") as config:
        config.update(eos_token_id=128001, rope_scaling=None, initializer_range=0.02)


def wide_special_token(out: Path) -> None:
    """SmolLM2 with a special token spelled in full-width bars, as DeepSeek's are."""
    _copy("smollm2", out)
    for file in out.glob("*.json"):
        text = file.read_text(encoding="utf-8")
        file.write_text(text.replace("<repo_name>", "<｜repo▁name｜>"), encoding="utf-8")


def qwen2_split(out: Path) -> None:
    """SmolLM2's vocabulary behind Qwen2's pre-tokenizer, which is Llama 3's with single digits."""
    _copy("smollm2", out)
    pattern = {"Regex": TOKENIZERS["llama3"].pattern.replace("{1,3}", "")}
    with _editing(out / "tokenizer.json") as tokenizer:
        tokenizer["pre_tokenizer"]["pretokenizers"] = [
            {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        ]


def llama4_without_experts(out: Path) -> None:
    """In both releases, Llama 4's experts mix the tokens of a batch, which hides any fault of padding."""
    out.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama4_text", "num_hidden_layers": 4, "interleave_moe_layer_step": 99}
    (out / "config.json").write_text(json.dumps(config))


def _copy(profile: str, out: Path) -> None:
    folder = resolve(profile, None, False).folder
    assert folder is not None
    out.mkdir(parents=True, exist_ok=True)
    for file in folder.path.glob("*.json"):
        shutil.copyfile(file, out / file.name)


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(file.read_bytes())
    yield content
    file.write_text(json.dumps(content))
