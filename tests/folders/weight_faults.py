"""Faults in a model's weights, in the same format as in faults.py."""

import numpy

from folders.damage import (
    DOWN_PROJ,
    apply_all,
    convert_to_mllama,
    overwrite_rows,
    pad_head,
    prefix_tensor_names,
    replace_tensor,
    set_values,
    tie_embeddings,
)
from folders.writer import (
    EMBEDDING,
    HEAD,
    HIDDEN_SIZE,
    IMAGE,
    LAST_RESERVED,
    ROWS,
    STOP,
    TURN,
    random,
)

INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
WEIGHT_FAULTS = {
    "token added without a resize": (
        "weights.shapes",
        "fail",
        "resize_token_embeddings(3009)",
        lambda model: model.add_token("<|tool|>"),
    ),
    "embedding too small": (
        "weights.shapes",
        "fail",
        "has 2,000 rows",
        replace_tensor(EMBEDDING, random(2000, HIDDEN_SIZE)),
    ),
    "vocab_size not updated": (
        "weights.shapes",
        "fail",
        "Set vocab_size to 3008",
        set_values("config.json", vocab_size=4000),
    ),
    "only the embedding resized": (
        "weights.shapes",
        "fail",
        "together",
        replace_tensor(EMBEDDING, random(ROWS + 8, HIDDEN_SIZE)),
    ),
    "a smaller model's tokenizer": (
        "weights.shapes",
        "fail",
        "only 3,008 tokens",
        replace_tensor(EMBEDDING, random(9000, HIDDEN_SIZE)),
    ),
    "adapter beside the merge": (
        "weights.shapes",
        "warn",
        "second time",
        set_values("adapter_config.json", peft_type="LORA"),
    ),
    "input-only ids": ("weights.shapes", "warn", "Ids 3008 to 3015", convert_to_mllama),
    "no head": ("weights.shapes", "fail", "random LM head", replace_tensor(HEAD, None)),
    "no head and no flag": (
        "weights.shapes",
        "fail",
        "is missing",
        apply_all(replace_tensor(HEAD, None), set_values("config.json", tie_word_embeddings=...)),
    ),
    "tied head trained separately": (
        "weights.shapes",
        "fail",
        "Set it to false",
        set_values("config.json", tie_word_embeddings=True),
    ),
    "shard missing": (
        "weights.shapes",
        "fail",
        "00002-of-00002",
        apply_all(
            lambda model: model.shard(), lambda model: model.remove("model-00002-of-00002.safetensors")
        ),
    ),
    "shard of an older save": (
        "weights.shapes",
        "fail",
        "older save",
        lambda model: model.save(model.tensors, "model-00001-of-00003.safetensors"),
    ),
    "index of another save": (
        "weights.shapes",
        "fail",
        "does not contain it",
        set_values("model.safetensors.index.json", weight_map={"x.weight": "model.safetensors"}),
    ),
    "compiled model saved": ("weights.shapes", "fail", "torch.compile", prefix_tensor_names("_orig_mod.")),
    "adapter not merged": (
        "weights.shapes",
        "fail",
        "merge_and_unload",
        prefix_tensor_names("base_model.model."),
    ),
    "saved from one rank": (
        "weights.shapes",
        "fail",
        "ZeRO-3",
        replace_tensor(DOWN_PROJ, numpy.zeros(0, "float32")),
    ),
    "layers pruned": (
        "weights.shapes",
        "fail",
        "layer 2 is missing",
        set_values("config.json", num_hidden_layers=3),
    ),
    "tensor missing": (
        "weights.shapes",
        "fail",
        "is missing from the checkpoint",
        replace_tensor(DOWN_PROJ, None),
    ),
    "wrong shapes beside an outdated index": (
        "weights.shapes",
        "fail",
        "implies",
        apply_all(
            lambda model: model.shard(),
            lambda model: model.edit(
                INDEX, lambda index: index["weight_map"].update({"other.lm_head.weight": SHARD})
            ),
            set_values("config.json", intermediate_size=48),
        ),
    ),
    "another model's config": (
        "weights.shapes",
        "fail",
        "implies",
        set_values("config.json", num_key_value_heads=4),
    ),
    "quantization left in the config": (
        "weights.shapes",
        "fail",
        "are not quantized",
        set_values("config.json", quantization_config={"load_in_4bit": True}),
    ),
    "quantization lost": (
        "weights.shapes",
        "fail",
        "does not say how",
        apply_all(lambda model: model.quantize_as_mlx(), set_values("config.json", quantization=...)),
    ),
    "adapter of another rank": (
        "weights.shapes",
        "fail",
        "rank 4",
        apply_all(lambda model: model.make_adapter(), set_values("adapter_config.json", r=8)),
    ),
    "empty adapter": (
        "weights.shapes",
        "fail",
        "no LoRA matrices",
        apply_all(
            lambda model: model.make_adapter(), lambda model: model.save({}, "adapter_model.safetensors")
        ),
    ),
    "untrained adapter": (
        "weights.trained",
        "fail",
        "has no effect",
        lambda model: model.make_adapter(b=0.0),
    ),
    "untrained header token": (
        "weights.trained",
        "fail",
        "<|turn|> (3002) was never trained: its row in model.embed_tokens.weight is near zero",
        overwrite_rows(EMBEDDING, TURN, 1e-20),
    ),
    "untrained and quantized": (
        "weights.trained",
        "fail",
        "near zero",
        apply_all(overwrite_rows(EMBEDDING, TURN, 0), lambda model: model.quantize_as_mlx()),
    ),
    "resized with the mean": (
        "weights.trained",
        "fail",
        "has not learned to generate it",
        overwrite_rows(HEAD, STOP, lambda matrix: matrix.mean(axis=0)),
    ),
    "like a reserved token": (
        "weights.trained",
        "fail",
        "unused token",
        apply_all(tie_embeddings, overwrite_rows(EMBEDDING, STOP, lambda matrix: matrix[LAST_RESERVED])),
    ),
    "resized with noise": (
        "weights.trained",
        "warn",
        "randomly initialized",
        overwrite_rows(EMBEDDING, TURN, (random(HIDDEN_SIZE) - 0.1) / 10),
    ),
    "untrained and unused": (
        "weights.trained",
        "warn",
        "Nothing in the model's files",
        overwrite_rows(EMBEDDING, IMAGE, 0),
    ),
    "untrained image token": (
        "weights.trained",
        "fail",
        "<|image|>",
        apply_all(convert_to_mllama, overwrite_rows(EMBEDDING, IMAGE, 1e-9)),
    ),
    "head padded with -inf": (
        "weights.trained",
        "fail",
        "8 rows, starting at row 3008",
        apply_all(convert_to_mllama, pad_head(-numpy.inf)),
    ),
    "head padded with zeros": (
        "weights.trained",
        "warn",
        "from row 3008",
        apply_all(convert_to_mllama, pad_head(0)),
    ),
    "one NaN in the head": (
        "weights.trained",
        "fail",
        "row 1234",
        overwrite_rows(HEAD, (1234, 7), numpy.nan),
    ),
    "NaN in a layer": ("weights.trained", "fail", "diverged", overwrite_rows(DOWN_PROJ, 0, numpy.nan)),
    "all-zero embedding": ("weights.trained", "fail", "Most rows", overwrite_rows(EMBEDDING, slice(None), 0)),
}
