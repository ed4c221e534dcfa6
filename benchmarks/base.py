"""Time and memory of `check --runtime files --base` on a vocabulary of 262,000 tokens.

    python benchmarks/base.py GEMMA_3_FOLDER [RUNS]

The folder gives the tokenizer and the configs. The checkpoints are sparse, with Gemma 3 4B's shapes and
with ten times its layers. The model is its base with one more token.
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from files import measure, write_sparse_checkpoint

SECONDS, MEGABYTES, MOST_GROWTH = 30, 2000, 1.1
SIZES = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
NEW = {"id": 262_145, "content": "<new_token>", "special": True}
NEW |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def write_model(source: Path, folder: Path, layers: int, tuned: bool) -> int:
    """Returns the size of the checkpoint."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile
    )
    config = json.loads((source / "config.json").read_bytes())
    config["text_config"] |= SIZES | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    if tuned:
        tokenizer = json.loads((source / "tokenizer.json").read_bytes())
        tokenizer["added_tokens"].append(NEW)
        (folder / "tokenizer.json").write_text(
            json.dumps(tokenizer, indent=2, ensure_ascii=False), encoding="utf-8"
        )
    added = [*range(256), *range(255_968, SIZES["vocab_size"])]
    return write_sparse_checkpoint(
        folder, config["text_config"], ["model.embed_tokens.weight"], 255_968, added
    )


def main(source: Path, runs: int = 3) -> int:
    found = []
    for layers in (34, 340):
        with tempfile.TemporaryDirectory() as scratch:
            model, base = Path(scratch, "model"), Path(scratch, "base")
            size = max(write_model(source, folder, layers, folder is model) for folder in (model, base))
            figures = [measure(model, "--runtime=files", f"--base={base}") for _ in range(runs)]
        wall, cpu, memory = map(statistics.median, zip(*figures, strict=True))
        print(f"{size / 1e9:4.0f} GB: {wall:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MB (median of {runs})")
        found.append((wall, memory))
    within = all(wall <= SECONDS and memory <= MEGABYTES for wall, memory in found)
    return 0 if within and found[1][1] <= MOST_GROWTH * found[0][1] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
