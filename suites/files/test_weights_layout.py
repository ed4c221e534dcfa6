"""Checks that a checkpoint is complete, and has the tensors that its config describes."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.safetensors_file import SAFETENSORS_INDEX
from llm_conformance.fixtures.weights import LM_HEAD_PATTERN, expected_layer_shapes
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.steps import (
    default_if_none,
    first_dimension,
    layer_numbers,
    replace_input_with_constant,
)
from llm_conformance.suites.shared.files.weights import (
    MIN_REAL_HIDDEN_SIZE,
    PLACEHOLDER_WEIGHTS_SKIP_REASON,
    is_peft_adapter,
    weights_or_skip,
)

# Patterns that training wrappers leave in tensor names, and how to save the model without them.
ADVICE_BY_TRAINING_WRAPPER_PATTERN = {
    r"(^|\.)_orig_mod\.": "Save model._orig_mod, the model that torch.compile wraps.",
    r"^module\.": "Save model.module, the model that DistributedDataParallel wraps.",
    r"_(fsdp|checkpoint)_wrapped_module\.": "Unwrap the model before saving it.",
    r"^base_model\.model\.|\.(base_layer|lora_[AaBb])\b": "Call merge_and_unload() and save the result.",
}
# The key in config.json from which converters copy each of these GGUF keys.
GGUF_TO_CONFIG_KEY = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


@file_rule("weights.shapes", tokenizer=False)
def test_checkpoint_is_complete(files: ModelFiles, check: Check) -> None:
    """Every shard, layer and tensor is present, with the name and shape that the config implies."""
    weights = weights_or_skip(files)
    is_single_file = not files.is_gguf and files.model.file("model.safetensors") is not None

    def explain(failure: Failure) -> str:
        if is_single_file:
            return (
                f"{SAFETENSORS_INDEX} lists {failure.actual[0]}, which does not exist. The index is left "
                "over from an earlier save, and loaders that rely on it will fail. Delete the index."
            )
        return (
            f"The weight file {failure.actual[0]} is missing, so the model will not load. Copy or download "
            "it."
        )

    label, subject = ("parts", "the parts of the GGUF") if files.is_gguf else ("shards", SAFETENSORS_INDEX)
    has_all_files = claim(
        check, label, files.operation(Files.absent), [], [subject], explain, warn=is_single_file
    )
    if not (has_all_files or is_single_file) or is_peft_adapter(files):
        return
    if not files.is_gguf and not _claim_checkpoint_was_saved_correctly(files, check):
        return
    if weights.layer_name_prefix and _claim_layer_count_matches_config(files, check) and not files.is_gguf:
        _claim_tensor_shapes_match_config(files, check, weights.layer_name_prefix)


def _claim_tensor_shapes_match_config(files: ModelFiles, check: Check, prefix: str) -> None:
    config, quantization = files.model.text_config, files.read(files.operation(Files.packing))
    # Quantizers change the names and shapes of matrices, so only the vectors can be checked then.
    is_quantized = quantization["declared"] or quantization["packed"]
    suffixes = [
        name for name, shape in expected_layer_shapes(config).items() if not is_quantized or len(shape) == 1
    ]
    if not suffixes:
        return
    names = [
        f"{prefix}{layer}.{suffix}" for layer in range(config["num_hidden_layers"]) for suffix in suffixes
    ]
    names.append(f"{prefix.removesuffix('layers.')}norm.weight")

    def explain(failure: Failure) -> str:
        if failure.actual is None:
            return (
                f"{failure.input} is missing from the checkpoint. Loading it in transformers initializes the "
                "tensor from scratch with only a warning, and other runtimes will reject the model. Save or "
                "merge the model again."
            )
        return (
            f"{failure.input} has the shape {failure.actual}, but config.json implies {failure.expected}, so "
            "the model will not load. Use the config.json that belongs to these weights."
        )

    expected = files.operation(Files.implied).using(
        fused=architecture(config["model_type"]).layers == "fused"
    )
    claim(check, "tensors", files.operation(Files.shape), expected, Sweep(names.copy), explain)


def _claim_checkpoint_was_saved_correctly(files: ModelFiles, check: Check) -> bool:
    """Returns whether the tensors' names and shapes are sane enough to compare with the config."""
    weights = files.weights
    claim(
        check,
        "no stale shards",
        files.operation(Files.stale),
        [],
        ["model*.safetensors"],
        lambda failure: (
            f"{failure.actual[0]} is in the model's folder, but is not part of the checkpoint that "
            "transformers loads. Runtimes and converters that read every model*.safetensors file will mix "
            "the two. Delete the files of the older save."
        ),
        warn=lambda failure: (
            not any(re.fullmatch(r"model-\d+-of-\d+\.safetensors", name) for name in failure.actual)
        ),
    )
    claim(
        check,
        "index",
        files.operation(Files.unindexed),
        [],
        [SAFETENSORS_INDEX],
        lambda failure: (
            f"{SAFETENSORS_INDEX} maps {failure.actual[0]} to a file that does not contain it. Loaders that "
            "rely on the index will fail, or leave the tensor randomly initialized. Save the model again "
            "into an empty folder."
        ),
        show=lambda failure: ([], failure.actual[:5]),
        # An index that is only out of date does not affect loaders that read whole files.
        warn=lambda failure: all(
            name in weights.tensors or re.search(LM_HEAD_PATTERN, name) for name in failure.actual
        ),
    )
    names_are_valid = claim(
        check,
        "names",
        files.operation(Files.names),
        [],
        Sweep(lambda: list(ADVICE_BY_TRAINING_WRAPPER_PATTERN)),
        lambda failure: (
            f"Tensor names such as {failure.actual[0]} come from a training wrapper. Loaders will not find "
            "these tensors, and transformers will only warn and run with random weights. "
            f"{ADVICE_BY_TRAINING_WRAPPER_PATTERN[failure.input]}"
        ),
        show=lambda failure: ([], failure.actual[:5]),
    )
    matrices = [name for name in (weights.embedding, weights.head) if name and name.endswith(".weight")]
    matrices += [name for name in weights.tensors if name.endswith("_proj.weight")]
    shapes_are_valid = claim(
        check,
        "matrices",
        files.operation(Files.shape),
        "a matrix",
        Sweep(matrices.copy),
        lambda failure: (
            f"{failure.input} should be a matrix, but was saved empty or flattened, with the shape "
            f"{failure.actual}. This happens when a single rank saves under ZeRO-3 or FSDP. The model will "
            "not load. Gather the full state dict, and save that."
        ),
        relation=relations.shape_is_absent_or_matrix,
    )

    def explain_quantization(failure: Failure) -> str:
        if failure.actual["declared"]:
            return (
                "config.json declares a quantization, but the weights are not quantized. This happens after "
                "merging an adapter into a quantized base model. Loaders that expect quantized weights will "
                "fail. Remove quantization_config."
            )
        return (
            "The weights are quantized, but config.json does not say how. Loaders will treat them as floats "
            "and fail. Restore the quantization settings that the quantizer wrote to config.json."
        )

    def may_quantize_on_load(failure: Failure) -> bool:
        return failure.actual["declared"] and not re.search(
            "load_in_|gptq|awq|group_size", str(files.model.config)
        )

    claim(
        check,
        "quantization",
        files.operation(Files.packing),
        "packed if and only if declared",
        ["config.json"] if files.model.config else [],
        explain_quantization,
        relation=relations.quantized_as_declared,
        warn=may_quantize_on_load,
    )
    return names_are_valid and shapes_are_valid


def _layer_count_setting_location(files: ModelFiles) -> str | None:
    if files.is_gguf:
        return files.gguf_key_with_architecture_prefix("block_count")
    keys = [key for key in ("num_hidden_layers", "n_layer") if files.config_locations_that_set(key)]
    return files.model.config_key_location(keys[0]) if keys else None


def _claim_layer_count_matches_config(files: ModelFiles, check: Check) -> bool:
    model, prefix, place = files.model, files.weights.layer_name_prefix, _layer_count_setting_location(files)
    if not (place and prefix and type(model.setting(place)) is int):
        return False
    # Multi-token prediction (MTP) layers are stored after the model's own layers.
    settings = model.header.values if files.is_gguf else model.text_config
    has_mtp_layers = any(re.search("nextn|mtp", key) for key in settings)

    def explain(failure: Failure) -> str:
        missing = next((layer for layer in range(failure.expected) if layer not in failure.actual), None)
        if missing is None:
            problem = f"the checkpoint has {len(failure.actual)} layers. The extra layers will be ignored"
        else:
            problem = (
                f"layer {missing} is missing from the checkpoint. Runtimes will reject the model, or "
                "initialize that layer randomly"
            )
        return (
            f"{files.describe_setting_location(place)} is {failure.expected}, but {problem}. After pruning "
            "or stacking layers, renumber them from 0 and update the count."
        )

    return claim(
        check,
        f"layers by {place}",
        files.operation(Files.names).then(layer_numbers, prefix=prefix),
        files.setting.after(replace_input_with_constant, value=place),
        [f"^{re.escape(prefix)}\\d+\\."],
        explain,
        relation=relations.has_at_least_layers if has_mtp_layers else relations.has_exactly_layers,
    )


@file_rule("weights.shapes", gguf=True, tokenizer=False)
def test_gguf_hyperparameters_match_original_model(files: ModelFiles, check: Check) -> None:
    """A GGUF has the same hyperparameters as its source model, and keeps an untied LM head."""
    source = files.source
    if not (source and files.weights.tensors and source.model.config):
        return
    config = source.model.text_config
    if not expected_layer_shapes(config):
        raise Unsupported(
            "the GGUF's hyperparameters are not checked, because llm-conformance does not know how this "
            "architecture's config maps to GGUF metadata"
        )
    hidden_size = files.model.setting(files.gguf_key_with_architecture_prefix("embedding_length"))
    if type(hidden_size) is int and hidden_size < MIN_REAL_HIDDEN_SIZE <= config["hidden_size"]:
        raise Unsupported(PLACEHOLDER_WEIGHTS_SKIP_REASON)
    llama_cpp_defaults = {"rope.freq_base": 10000.0, "attention.head_count_kv": config["num_attention_heads"]}

    def explain(failure: Failure) -> str:
        actual = "missing" if failure.actual is None else failure.actual
        if failure.actual is not None and files.model.setting(failure.input) is None:
            actual = f"missing and defaults to {failure.actual}"
        return (
            f"{files.describe_setting_location(failure.input)} is {actual}, but the source model has "
            f"{failure.expected}. In llama.cpp, the GGUF will not behave like the model that was trained. "
            "Convert the model again with a current converter."
        )

    for gguf_key, config_key in GGUF_TO_CONFIG_KEY.items():
        places = source.config_locations_that_set(config_key) or source.config_locations_that_set(
            f"rope_parameters.{config_key}"
        )
        claim(
            check,
            "converted sizes",
            files.setting.then(default_if_none, default=llama_cpp_defaults.get(gguf_key)),
            source.setting.after(replace_input_with_constant, value=places[-1] if places else ""),
            [files.gguf_key_with_architecture_prefix(gguf_key)] if places else [],
            explain,
            relation=relations.approximately_equal,
        )
    if config.get("tie_word_embeddings") is False and (source.weights.head or not source.weights.tensors):
        claim(
            check,
            "head of the GGUF",
            files.operation(Files.shape),
            "a stored head",
            ["output.weight"],
            lambda _: (
                "The source model has an untied LM head, but the GGUF has no output.weight. In its place "
                "llama.cpp will use the embedding, so the model will generate garbage. Convert the model "
                "again from a folder that has the LM head."
            ),
            relation=relations.is_truthy,
        )


@file_rule("weights.shapes", gguf=False, tokenizer=False)
def test_lora_adapter_matches_config(files: ModelFiles, check: Check) -> None:
    """A LoRA adapter has matrices of the rank that its config declares."""
    config = files.model.json("adapter_config.json")
    if config.get("peft_type") and not is_peft_adapter(files):
        claim(
            check,
            "no adapter beside the model",
            files.setting,
            None,
            ["adapter_config.json: peft_type"],
            lambda _: (
                "The folder has both a full model and adapter_config.json. If peft is installed, "
                "transformers will load the adapter too, and may apply it a second time. Move the adapter to "
                "its own folder."
            ),
            warn=True,
        )
    if not (is_peft_adapter(files) and config.get("peft_type") == "LORA" and files.model.weights_fetched):
        return
    if not files.model.file("adapter_model.safetensors"):
        return
    passed = claim(
        check,
        "adapter's tensors",
        files.operation(Files.names),
        "the matrices of a LoRA",
        ["lora_"],
        lambda _: (
            "adapter_model.safetensors contains no LoRA matrices, so loading it does not change the base "
            "model. Save the adapter again, without overriding the model's state_dict method."
        ),
        relation=relations.is_truthy,
    )
    if passed and not (config.get("rank_pattern") or config.get("target_parameters")):
        claim(
            check,
            "rank",
            files.operation(Files.shape).then(first_dimension),
            files.setting.after(replace_input_with_constant, value="adapter_config.json: r"),
            Sweep(lambda: [name for name in files.weights.tensors if name.endswith("lora_A.weight")]),
            lambda failure: (
                f"{failure.input} has rank {failure.actual}, but r in adapter_config.json is "
                f"{failure.expected}, so the adapter will not load. Use the config that was saved with these "
                "weights. If the matrix is empty, gather the sharded weights before saving."
            ),
        )
