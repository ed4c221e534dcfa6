"""What goes wrong in weights, listed as in file_faults."""

import numpy

from folders.damage import (
    DOWN,
    pad_head,
    renamed,
    rows,
    setting,
    steps,
    store,
    tied,
    vision,
)
from folders.writer import (
    EMBEDDING,
    HEAD,
    IMAGE,
    LAST,
    ROWS,
    STOP,
    TURN,
    WIDTH,
    random,
)

INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
WEIGHT_FAULTS = {
    "token added without a resize": (
        "weights.shapes",
        "fail",
        "resize_token_embeddings(3009)",
        lambda m: m.add_token("<|tool|>"),
    ),
    "embedding too small": (
        "weights.shapes",
        "fail",
        "has 2,000 rows",
        store(EMBEDDING, random(2000, WIDTH)),
    ),
    "vocab_size not updated": (
        "weights.shapes",
        "fail",
        "Set it to 3008",
        setting("config.json", vocab_size=4000),
    ),
    "only the embedding resized": (
        "weights.shapes",
        "fail",
        "together",
        store(EMBEDDING, random(ROWS + 8, WIDTH)),
    ),
    "a smaller model's tokenizer": (
        "weights.shapes",
        "fail",
        "only 3,008 tokens",
        store(EMBEDDING, random(9000, WIDTH)),
    ),
    "adapter beside the merge": (
        "weights.shapes",
        "warn",
        "second time",
        setting("adapter_config.json", peft_type="LORA"),
    ),
    "input-only ids": ("weights.shapes", "warn", "Ids 3008 to 3015", vision),
    "no head": ("weights.shapes", "fail", "random head", store(HEAD, None)),
    "no head and no flag": (
        "weights.shapes",
        "fail",
        "is absent",
        steps(store(HEAD, None), setting("config.json", tie_word_embeddings=...)),
    ),
    "tied head trained apart": (
        "weights.shapes",
        "fail",
        "Set it to false",
        setting("config.json", tie_word_embeddings=True),
    ),
    "shard missing": (
        "weights.shapes",
        "fail",
        "00002-of-00002",
        steps(lambda m: m.shard(), lambda m: m.remove("model-00002-of-00002.safetensors")),
    ),
    "shard of an older save": (
        "weights.shapes",
        "fail",
        "older save",
        lambda m: m.save(m.tensors, "model-00001-of-00003.safetensors"),
    ),
    "index of another save": (
        "weights.shapes",
        "fail",
        "does not hold it",
        setting("model.safetensors.index.json", weight_map={"x.weight": "model.safetensors"}),
    ),
    "compiled model saved": ("weights.shapes", "fail", "torch.compile", renamed("_orig_mod.")),
    "adapter not merged": ("weights.shapes", "fail", "merge_and_unload", renamed("base_model.model.")),
    "saved from one rank": ("weights.shapes", "fail", "ZeRO-3", store(DOWN, numpy.zeros(0, "float32"))),
    "layers pruned": (
        "weights.shapes",
        "fail",
        "stored is 2",
        setting("config.json", num_hidden_layers=3),
    ),
    "tensor missing": ("weights.shapes", "fail", "is not stored", store(DOWN, None)),
    "wrong shapes beside an outdated index": (
        "weights.shapes",
        "fail",
        "implies",
        steps(
            lambda m: m.shard(),
            lambda m: m.edit(
                INDEX, lambda index: index["weight_map"].update({"other.lm_head.weight": SHARD})
            ),
            setting("config.json", intermediate_size=48),
        ),
    ),
    "another model's config": (
        "weights.shapes",
        "fail",
        "implies",
        setting("config.json", num_key_value_heads=4),
    ),
    "quantization left in the config": (
        "weights.shapes",
        "fail",
        "plain floats",
        setting("config.json", quantization_config={"load_in_4bit": True}),
    ),
    "quantization lost": (
        "weights.shapes",
        "fail",
        "does not say how",
        steps(lambda m: m.quantize_as_mlx(), setting("config.json", quantization=...)),
    ),
    "adapter of another rank": (
        "weights.shapes",
        "fail",
        "rank 4",
        steps(lambda m: m.make_adapter(), setting("adapter_config.json", r=8)),
    ),
    "empty adapter": (
        "weights.shapes",
        "fail",
        "no LoRA matrix",
        steps(lambda m: m.make_adapter(), lambda m: m.save({}, "adapter_model.safetensors")),
    ),
    "untrained adapter": ("weights.trained", "fail", "changes nothing", lambda m: m.make_adapter(b=0.0)),
    "untrained header": (
        "weights.trained",
        "fail",
        "<|turn|> (3002) in model.embed_tokens.weight is near zero",
        rows(EMBEDDING, TURN, 1e-20),
    ),
    "untrained and quantized": (
        "weights.trained",
        "fail",
        "near zero",
        steps(rows(EMBEDDING, TURN, 0), lambda m: m.quantize_as_mlx()),
    ),
    "resized with the mean": (
        "weights.trained",
        "fail",
        "cannot emit",
        rows(HEAD, STOP, lambda matrix: matrix.mean(axis=0)),
    ),
    "like a reserved token": (
        "weights.trained",
        "fail",
        "unused token",
        steps(tied, rows(EMBEDDING, STOP, lambda matrix: matrix[LAST])),
    ),
    "resized with noise": (
        "weights.trained",
        "warn",
        "as random",
        rows(EMBEDDING, TURN, (random(WIDTH) - 0.1) / 10),
    ),
    "untrained and unused": ("weights.trained", "warn", "Nothing in these files", rows(EMBEDDING, IMAGE, 0)),
    "untrained image token": (
        "weights.trained",
        "fail",
        "<|image|>",
        steps(vision, rows(EMBEDDING, IMAGE, 1e-9)),
    ),
    "head padded with -inf": (
        "weights.trained",
        "fail",
        "8 rows from 3008",
        steps(vision, pad_head(-numpy.inf)),
    ),
    "head padded with zeros": ("weights.trained", "warn", "from 3008", steps(vision, pad_head(0))),
    "one NaN in the head": ("weights.trained", "fail", "row 1234", rows(HEAD, (1234, 7), numpy.nan)),
    "NaN in a layer": ("weights.trained", "fail", "diverged", rows(DOWN, 0, numpy.nan)),
    "blank embedding": ("weights.trained", "fail", "Most rows", rows(EMBEDDING, slice(None), 0)),
}
