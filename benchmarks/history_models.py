"""Models that some bugs in history.toml need. Each is a profile's files with one thing changed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_conformance.fixtures.families import KNOWN_TOKENIZERS
from llm_conformance.fixtures.resolve import resolve_model_argument


def llama3_without_pad(out: Path) -> None:
    """Like the first (gated) release of Meta-Llama-3-8B: one stop token, and no RoPE scaling."""
    _copy_profile_files("llama32", out)
    (out / "generation_config.json").unlink()
    with _edit_json(out / "config.json") as config:
        config.update(eos_token_id=128001, rope_scaling=None, initializer_range=0.02)


def wide_special_token(out: Path) -> None:
    """SmolLM2 with a special token that contains full-width bars, as DeepSeek's do."""
    _copy_profile_files("smollm2", out)
    for file in out.glob("*.json"):
        text = file.read_text(encoding="utf-8")
        file.write_text(text.replace("<repo_name>", "<｜repo▁name｜>"), encoding="utf-8")


def qwen2_split(out: Path) -> None:
    """SmolLM2's vocabulary with Qwen2's pre-tokenizer, which is Llama 3's but splits every digit."""
    _copy_profile_files("smollm2", out)
    pattern = {"Regex": KNOWN_TOKENIZERS["llama3"].pattern.replace("{1,3}", "")}
    with _edit_json(out / "tokenizer.json") as tokenizer:
        tokenizer["pre_tokenizer"]["pretokenizers"] = [
            {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        ]


def llama4_without_experts(out: Path) -> None:
    """In both releases Llama 4's experts mix tokens across a batch, which would hide a padding bug."""
    out.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama4_text", "num_hidden_layers": 4, "interleave_moe_layer_step": 99}
    (out / "config.json").write_text(json.dumps(config))


def _copy_profile_files(profile: str, out: Path) -> None:
    folder = resolve_model_argument(profile, None, False).folder
    assert folder is not None
    out.mkdir(parents=True, exist_ok=True)
    for file in folder.path.glob("*.json"):
        shutil.copyfile(file, out / file.name)


@contextmanager
def _edit_json(file: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(file.read_bytes())
    yield content
    file.write_text(json.dumps(content))
