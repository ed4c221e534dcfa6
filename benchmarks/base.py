"""Time and memory of `check --runtime files --base` on a vocabulary of 262,000 tokens.

    python benchmarks/base.py GEMMA_3_FOLDER [RUNS]

The folder supplies the tokenizer and the configs. The checkpoints are sparse files with Gemma 3 4B's shapes,
once with its number of layers and once with ten times as many. The model is its base plus one added token.
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from files import measure_check, write_sparse_checkpoint

MAX_SECONDS, MAX_MEGABYTES, MAX_MEMORY_GROWTH = 30, 2000, 1.1
CONFIG_SIZES = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
ADDED_TOKEN = {"id": 262_145, "content": "<new_token>", "special": True}
ADDED_TOKEN |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def write_model(source: Path, folder: Path, layers: int, add_token: bool) -> int:
    """Write the model to `folder`, and return the size of its checkpoint in bytes."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile
    )
    config = json.loads((source / "config.json").read_bytes())
    config["text_config"] |= CONFIG_SIZES | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    if add_token:
        tokenizer = json.loads((source / "tokenizer.json").read_bytes())
        tokenizer["added_tokens"].append(ADDED_TOKEN)
        (folder / "tokenizer.json").write_text(
            json.dumps(tokenizer, indent=2, ensure_ascii=False), encoding="utf-8"
        )
    added_rows = [*range(256), *range(255_968, CONFIG_SIZES["vocab_size"])]
    return write_sparse_checkpoint(
        folder, config["text_config"], ["model.embed_tokens.weight"], 255_968, added_rows
    )


def main(source: Path, runs: int = 3) -> int:
    measurements = []
    for layers in (34, 340):
        with tempfile.TemporaryDirectory() as scratch:
            model, base = Path(scratch, "model"), Path(scratch, "base")
            size = max(write_model(source, folder, layers, folder is model) for folder in (model, base))
            samples = [measure_check(model, "--runtime=files", f"--base={base}") for _ in range(runs)]
        wall, cpu, memory = map(statistics.median, zip(*samples, strict=True))
        print(f"{size / 1e9:4.0f} GB: {wall:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MB (median of {runs})")
        measurements.append((wall, memory))
    within_limits = all(wall <= MAX_SECONDS and memory <= MAX_MEGABYTES for wall, memory in measurements)
    (_, small_memory), (_, large_memory) = measurements
    return 0 if within_limits and large_memory <= MAX_MEMORY_GROWTH * small_memory else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
