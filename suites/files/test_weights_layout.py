"""Whether a checkpoint is whole, and is the model that its config describes."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.safetensors_file import INDEX
from llm_conformance.fixtures.weights import HEAD, implied_layer
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.steps import instead, layer_numbers, or_default, rows_in
from llm_conformance.suites.shared.files.stored import NARROWEST_MODEL, is_adapter, require_weights

# What a training wrapper puts into the names of tensors, and the way out of it.
WRAPPERS = {
    r"(^|\.)_orig_mod\.": "Save the model inside torch.compile's wrapper, model._orig_mod.",
    r"^module\.": "Save the model inside the distributed wrapper, model.module.",
    r"_(fsdp|checkpoint)_wrapped_module\.": "Unwrap the model before saving it.",
    r"^base_model\.model\.|\.(base_layer|lora_[AaBb])\b": "Call merge_and_unload() and save that.",
}
# A GGUF's keys, and those of config.json that converters copy into them.
CONVERTED_SIZES = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


@file_rule("weights.shapes", tokenizer=False)
def test_whole(files: ModelFiles, check: Check) -> None:
    """Every shard, layer and tensor is there, under the name and in the shape that the config implies."""
    weights = require_weights(files)
    single = not files.gguf and files.model.file("model.safetensors") is not None
    whole = claim(
        check,
        "parts" if files.gguf else "shards",
        files.operation(Files.absent),
        [],
        ["the parts of the GGUF" if files.gguf else INDEX],
        lambda f: (
            f"{INDEX} lists {f.actual[0]}, which is not there. It is left from an earlier save, and loaders "
            "that trust it will fail. Delete it."
            if single
            else f"{f.actual[0]} is one of the model's files and is not there, so the model will not load. "
            "Copy or download it."
        ),
        warn=single,
    )
    if not (whole or single) or is_adapter(files):
        return
    if not files.gguf and not _claim_saved_whole(files, check):
        return
    if weights.layer_prefix and _claim_layers(files, check) and not files.gguf:
        _claim_tensors(files, check, weights.layer_prefix)


def _claim_tensors(files: ModelFiles, check: Check, prefix: str) -> None:
    config, packing = files.model.text_config, files.read(files.operation(Files.packing))
    # Quantizers store a matrix under other names, or in other shapes.
    plain = not (packing["declared"] or packing["packed"])
    endings = [name for name, shape in implied_layer(config).items() if plain or len(shape) == 1]
    if not endings:
        return
    names = [f"{prefix}{layer}.{name}" for layer in range(config["num_hidden_layers"]) for name in endings]
    names.append(f"{prefix.removesuffix('layers.')}norm.weight")

    def explain(f: Failure) -> str:
        if f.actual is None:
            return (
                f"{f.input} is not stored. transformers will fill it with fresh values and only warn, and "
                "other runtimes will refuse the model. Save or merge again."
            )
        return (
            f"{f.input} has the shape {f.actual}, and config.json implies {f.expected}, so the model will "
            "not load. Use the config.json that belongs to these weights."
        )

    implied = files.operation(Files.implied).using(fused=architecture(config["model_type"]).layers == "fused")
    claim(check, "tensors", files.operation(Files.shape), implied, Sweep(names.copy), explain)


def _claim_saved_whole(files: ModelFiles, check: Check) -> bool:
    """Returns whether the tensors have names and shapes that can be compared with the config."""
    claim(
        check,
        "no stale shards",
        files.operation(Files.stale),
        [],
        ["model*.safetensors"],
        lambda f: (
            f"{f.actual[0]} lies beside the checkpoint that transformers loads, and is no part of it. "
            "Runtimes and converters that read every model*.safetensors will mix the two. Delete the older "
            "save."
        ),
        warn=lambda f: not any(re.fullmatch(r"model-\d+-of-\d+\.safetensors", name) for name in f.actual),
    )
    claim(
        check,
        "index",
        files.operation(Files.unindexed),
        [],
        [INDEX],
        lambda f: (
            f"{INDEX} places {f.actual[0]} in a file that does not hold it. Loaders will fail, or leave it "
            "random. Save again into an empty folder."
        ),
        show=lambda f: ([], f.actual[:5]),
        # An index that is merely out of date does no harm to loaders that read whole files.
        warn=lambda f: all(name in files.weights.tensors or re.search(HEAD, name) for name in f.actual),
    )
    held = claim(
        check,
        "names",
        files.operation(Files.names),
        [],
        Sweep(lambda: list(WRAPPERS)),
        lambda f: (
            f"Tensors are stored under a training wrapper's names, such as {f.actual[0]}. Loaders will not "
            f"find them, and transformers only warns and runs on random weights. {WRAPPERS[f.input]}"
        ),
        show=lambda f: ([], f.actual[:5]),
    )
    weights = files.weights
    matrices = [name for name in (weights.embedding, weights.head) if name and name.endswith(".weight")]
    held &= claim(
        check,
        "matrices",
        files.operation(Files.shape),
        "a matrix",
        Sweep(lambda: matrices + [name for name in weights.tensors if name.endswith("_proj.weight")]),
        lambda f: (
            f"{f.input} has the shape {f.actual}: it was saved empty or flattened, as ZeRO-3 and FSDP leave "
            "it on one rank. The model will not load. Gather the full state dict, and save that."
        ),
        relation=is_.is_matrix,
    )
    claim(
        check,
        "quantization",
        files.operation(Files.packing),
        "packed if and only if declared",
        ["config.json"] if files.model.config else [],
        lambda f: (
            "config.json declares a quantization, but the weights are plain floats, as after merging an "
            "adapter into a quantized base. Loaders will fail on them. Remove quantization_config."
            if f.actual["declared"]
            else "The weights are quantized, but config.json does not say how, so loaders will take them for "
            "floats and fail. Restore the quantization keys that the quantizer wrote."
        ),
        relation=is_.packed_as_declared,
        # Some other methods quantize as the model is loaded.
        warn=lambda f: (
            f.actual["declared"] and not re.search("load_in_|gptq|awq|group_size", str(files.model.config))
        ),
    )
    return held


def _claim_layers(files: ModelFiles, check: Check) -> bool:
    model, prefix = files.model, files.weights.layer_prefix
    keys = [key for key in ("num_hidden_layers", "n_layer") if files.config_places(key)]
    place = files.arch("block_count") if files.gguf else model.config_place(keys[0]) if keys else None
    if not (place and prefix and type(model.setting(place)) is int):
        return False
    # Layers for drafting tokens are stored after the model's own.
    drafts = any(
        re.search("nextn|mtp", key) for key in (model.header.values if files.gguf else model.text_config)
    )

    def explain(f: Failure) -> str:
        lacking = next((layer for layer in range(f.expected) if layer not in f.actual), None)
        effect = (
            "The others will be left out"
            if lacking is None
            else f"Layer {lacking} will be random, or refused"
        )
        return (
            f"{files.where(place)} is {f.expected}, but the number stored is {len(f.actual)}. {effect}. "
            "After pruning or stacking layers, number them from 0 and set the count to match."
        )

    return claim(
        check,
        f"layers by {place}",
        files.operation(Files.names).then(layer_numbers, prefix=prefix),
        files.setting.after(instead, value=place),
        [f"^{re.escape(prefix)}\\d+\\."],
        explain,
        relation=is_.covers_numbers if drafts else is_.numbered_up_to,
    )


@file_rule("weights.shapes", gguf=True, tokenizer=False)
def test_conversion(files: ModelFiles, check: Check) -> None:
    """A GGUF has the sizes and the head of its source."""
    source = files.source
    if not (source and files.weights.tensors and source.model.config):
        return
    config = source.model.text_config
    if not implied_layer(config):
        raise Unsupported("we do not know how this architecture's sizes are converted to a GGUF's")
    width = files.model.setting(files.arch("embedding_length"))
    if type(width) is int and width < NARROWEST_MODEL <= config["hidden_size"]:
        raise Unsupported("this GGUF's weights are a dummy that lets its tokenizer load")
    for key, original in CONVERTED_SIZES.items():
        places = source.config_places(original) or source.config_places(f"rope_parameters.{original}")
        default = {"rope.freq_base": 10000.0, "attention.head_count_kv": config["num_attention_heads"]}.get(
            key
        )
        claim(
            check,
            "converted sizes",
            files.setting.then(or_default, default=default),
            source.setting.after(instead, value=places[-1] if places else ""),
            [files.arch(key)] if places else [],
            lambda f: (
                f"{files.where(f.input)} is {f.actual}, and the source has {f.expected}. llama.cpp will "
                "compute something else than the model that was trained. Convert again with a current "
                "converter."
            ),
            relation=is_.close,
        )
    if config.get("tie_word_embeddings") is False and (source.weights.head or not source.weights.tensors):
        claim(
            check,
            "head of the GGUF",
            files.operation(Files.shape),
            "a stored head",
            ["output.weight"],
            lambda _: (
                "The source has a head of its own, and the GGUF has no output.weight. llama.cpp will use the "
                "embedding instead, and the model will write noise. Convert again from a folder that has the "
                "head."
            ),
            relation=is_.present,
        )


@file_rule("weights.shapes", gguf=False, tokenizer=False)
def test_adapter(files: ModelFiles, check: Check) -> None:
    """An adapter holds matrices of the rank that it declares."""
    config = files.model.json("adapter_config.json")
    if config.get("peft_type") and not is_adapter(files):
        claim(
            check,
            "no adapter beside the model",
            files.setting,
            None,
            ["adapter_config.json: peft_type"],
            lambda _: (
                "adapter_config.json lies beside a whole model. With peft installed, transformers will load "
                "the adapter too, and may apply it a second time. Move the adapter to a folder of its own."
            ),
            warn=True,
        )
    if not (is_adapter(files) and config.get("peft_type") == "LORA" and files.model.weights_fetched):
        return
    if not files.model.file("adapter_model.safetensors"):
        return
    held = claim(
        check,
        "adapter's tensors",
        files.operation(Files.names),
        "the matrices of a LoRA",
        ["lora_"],
        lambda _: (
            "adapter_model.safetensors holds no LoRA matrix, so loading it leaves the base model as it is. "
            "Save the adapter again, without replacing the model's state_dict."
        ),
        relation=is_.present,
    )
    if held and not (config.get("rank_pattern") or config.get("target_parameters")):
        claim(
            check,
            "rank",
            files.operation(Files.shape).then(rows_in),
            files.setting.after(instead, value="adapter_config.json: r"),
            Sweep(lambda: [name for name in files.weights.tensors if name.endswith("lora_A.weight")]),
            lambda f: (
                f"{f.input} has the rank {f.actual}, and r in adapter_config.json is {f.expected}, so the "
                "adapter will not load. Use the config that was saved with it; if the matrix is empty, "
                "gather the weights before saving."
            ),
        )
