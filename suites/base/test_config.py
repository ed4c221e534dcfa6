"""Compares a model's config with its base model's."""

import json
import re
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.config import flattened_config
from llm_conformance.fixtures.settings import describe_mistyped_setting
from llm_conformance.harness.api import Failure, Pipeline
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.steps import default_if_none
from llm_conformance.suites.shared.files.weights import is_peft_adapter

ConfigValues = dict[str, Any]

# Settings that do not affect a forward pass, or that another property checks.
IGNORED_CONFIG_KEYS = re.compile(
    r"_.*|.*(version|dtype|dropout|pdrop|_token_ids?|_token_index|_coef|jitter.*)|.*(quant|compression|initializ).*"
    r"|architectures|auto_map|use_cache|cache_implementation|vocab_size|pretraining_tp|output_.*|return_dict"
    r"|id2label|label2id|problem_type|gradient_checkpointing|tokenizer_class|use_sliding_window|max_window_layers"
    r"|model_type|summary_.*|unsloth.*"
)
# A difference in one of these is a failure. Any other may or may not change the logits, so it is a warning.
CONFIG_KEYS_THAT_CHANGE_LOGITS = re.compile(
    r"rope_.*|.*rotary.*|original_max_position_embeddings|sliding_window.*|layer_types|no_rope_.*|.*_chunk_size"
    r"|(num|n)_.*|.*_(size|dim|rank|eps|epsilon|act|activation|bias|softcapping|multiplier|scalar|scaling|factor)"
    r"|activation_function|norm_topk_prob|scoring_func|topk_.*|tie_word_embeddings"
)
CONFIG_KEYS_WHERE_NULL_DISABLES_FEATURE = re.compile(r"sliding_window|.*softcapping")
# What runtimes use for a missing key, unless the architecture has its own default.
CONFIG_DEFAULTS = {"rope_theta": 10000, "partial_rotary_factor": 1, "rope_scaling.rope_type": "default"}
CONFIG_KEYS_STORED_IN_GGUF = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
    *("rope_theta", "rope_local_base_freq", "rope_scaling.rope_type", "rope_scaling.factor"),
    *("max_position_embeddings", "original_max_position_embeddings", "sliding_window", "num_experts_per_tok"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
SAMPLING_PARAMETER_NAMES = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@base_rule("base.config")
def test_config_matches_base(pair: Comparison) -> None:
    """Config values that affect the forward pass equal the base model's, whichever keys they are under."""
    files, base = pair.files, pair.base
    if is_peft_adapter(files) and not files.model.config:
        raise Unsupported("the PEFT adapter has no config.json of its own, and uses the base model's")
    if not (base.is_gguf or base.model.config):
        raise Unsupported("the base model has no config.json")
    if problem := describe_mistyped_setting(files.model) or describe_mistyped_setting(base.model):
        raise Unsupported(f"{problem}; see agreement.config")
    if not (files.is_gguf or files.model.config):
        claim(
            pair.check,
            "a config",
            files.operation(Files.saved),
            "config.json",
            [["config.json"]],
            lambda _: (
                "The base model has a config.json, but this model has none, so no runtime can load it. Save "
                "the model again, or copy the base model's config.json."
            ),
            relation=relations.is_truthy,
        )
        return
    values, base_values = _read_config_values(files), _read_config_values(base)
    for key in _config_keys_to_compare(pair, values, base_values):
        _claim_config_value_matches_base(pair, key, values, base_values)
    size, base_size = values.get("vocab_size"), base_values.get("vocab_size")
    if not (files.is_gguf or base.is_gguf) and "vocab_size" in base_values and size not in (None, base_size):
        pair.note_difference_from_base(f"vocab_size changed from {base_size} to {size}.")


def _read_config_values(files: ModelFiles) -> ConfigValues:
    if not files.is_gguf:
        return flattened_config(files.model.config)
    values = {key: files.read(files.operation(Files.stated), key) for key in CONFIG_KEYS_STORED_IN_GGUF}
    return {key: value for key, value in values.items() if value is not None and not isinstance(value, list)}


def _default_config_value(pair: Comparison, key: str) -> Any:
    config = pair.base.model.text_config or pair.files.model.text_config
    default = architecture(config.get("model_type")).checkpoint_defaults.get(key, CONFIG_DEFAULTS.get(key))
    return None if default == "null" else default


def _config_keys_to_compare(pair: Comparison, values: ConfigValues, base_values: ConfigValues) -> list[str]:
    """A missing key may just mean the default value, so it is compared only if we know that default."""
    if values.get("rope_scaling.rope_type") != base_values.get("rope_scaling.rope_type"):
        # The scaling parameters then differ too, and need no findings of their own.
        base_values = {
            key: value
            for key, value in base_values.items()
            if not re.match(r"rope_scaling\.(?!rope_type)|original_", key)
        }
    if pair.files.is_gguf or pair.base.is_gguf:
        return _config_keys_to_compare_for_gguf(pair, values, base_values)
    removed = [key for key, value in base_values.items() if value is not None and values.get(key) is None]
    added = [key for key, value in values.items() if value is not None and base_values.get(key) is None]
    architecture_defaults = architecture(base_values.get("model_type")).checkpoint_defaults
    keys = [key for key, value in base_values.items() if value is not None and values.get(key) is not None]
    keys += [
        key
        for key in removed
        if _default_config_value(pair, key) is not None
        or CONFIG_KEYS_WHERE_NULL_DISABLES_FEATURE.fullmatch(key)
    ]
    keys += [key for key in removed if key.startswith("rope_scaling.")]
    keys += [
        key for key in added if key in architecture_defaults and key != "original_max_position_embeddings"
    ]
    keys += [
        key for key in added if key in base_values and CONFIG_KEYS_WHERE_NULL_DISABLES_FEATURE.fullmatch(key)
    ]
    return [
        key
        for key in dict.fromkeys(keys)
        if not (IGNORED_CONFIG_KEYS.fullmatch(key) or isinstance(base_values.get(key), dict))
    ]


def _config_keys_to_compare_for_gguf(
    pair: Comparison, values: ConfigValues, base_values: ConfigValues
) -> list[str]:
    keys = [key for key in CONFIG_KEYS_STORED_IN_GGUF if None not in (values.get(key), base_values.get(key))]
    if pair.files.is_gguf and "rope_theta" in base_values and "rope_theta" not in values:
        keys.append("rope_theta")
    skipped = set[str]()
    gguf = pair.files if pair.files.is_gguf else pair.base
    detectable_rope_types = {"default", "linear", "yarn"}
    if gguf.weights.tensors:  # these two are stored as tensors, which a vocab-only GGUF does not have
        detectable_rope_types |= {"llama3", "longrope"}
    if (
        not {config.get("rope_scaling.rope_type") for config in (values, base_values)}
        <= detectable_rope_types
    ):
        skipped.add("rope_scaling.rope_type")
    if "kv_lora_rank" in values | base_values:  # latent attention is stored as a single KV head
        skipped.add("num_key_value_heads")
    if "num_nextn_predict_layers" in values | base_values:  # some converters count these as blocks
        skipped.add("num_hidden_layers")
    return [key for key in keys if key not in skipped]


def _claim_config_value_matches_base(
    pair: Comparison, key: str, values: ConfigValues, base_values: ConfigValues
) -> None:
    files, base, default = pair.files, pair.base, _default_config_value(pair, key)
    if files.is_gguf and key == "rope_theta":
        default = 10000  # llama.cpp's default for every architecture
    if (
        key == "tie_word_embeddings"
        and values.get(key) is False
        and files.weights.head
        and base_values.get(key) is not False
    ):
        pair.note_difference_from_base("the LM head is no longer tied to the embedding.")
        return
    changes_logits = CONFIG_KEYS_THAT_CHANGE_LOGITS.fullmatch(key)

    def value_reader(side: ModelFiles, side_values: ConfigValues) -> Pipeline:
        """Only a missing key gets the default. An explicit null turns the feature off."""
        read = side.operation(Files.stated)
        return read if key in side_values else read.then(default_if_none, default=default)

    def explain(failure: Failure) -> str:
        actual, expected = (json.dumps(value)[:80] for value in (failure.actual, failure.expected))
        file = files.model.gguf.path.name if files.is_gguf and files.model.gguf else "config.json"
        current = (
            f"is {actual} in {file}" if key in values else f"is missing from {file} and defaults to {actual}"
        )
        problem = f"{key} {current}, but is {expected} in the base model."
        if key == "max_position_embeddings":
            return (
                f"{problem} Runtimes take the context length from it. Unless the change is intended, restore "
                "the base model's value."
            )
        effect = "silently degrades the output" if changes_logits else "may change the output"
        return (
            f"{problem} The weights were trained with the base model's value, and a different one {effect}. "
            "Restore it, unless the model was fine-tuned with the new value."
        )

    fix = fixes.fix_from_edits(
        files,
        lambda _: _edits_restoring_base_config_value(pair, key, values, base_values),
        assumes="the model was fine-tuned with the base model's value",
    )
    claim(
        pair.check,
        files.claim_label_for_folder_or_gguf(key),
        value_reader(files, values),
        value_reader(base, base_values),
        [key],
        explain,
        warn=not changes_logits,
        relation=relations.same_config_value,
        fix=fix,
    )


def _edits_restoring_base_config_value(
    pair: Comparison, key: str, values: ConfigValues, base_values: ConfigValues
) -> list[fixes.FileEdit]:
    """Restores only a value that was dropped or reset to its default. Any other change may be intended."""
    base_value = base_values.get(key)
    if (
        pair.base.is_gguf
        or base_value is None
        or values.get(key) not in (None, _default_config_value(pair, key))
    ):
        return []
    paths, rope_parameters = [key], pair.files.model.text_config.get("rope_parameters") or {}
    if rope_parameters and re.fullmatch(r"rope_theta|rope_scaling\..*|partial_rotary_factor", key):
        if "full_attention" in rope_parameters:  # there is one set of parameters per layer type
            return []
        paths.append(f"rope_parameters.{key.rpartition('.')[2]}")
    elif not key.startswith("rope_") and key not in pair.base.model.text_config:
        return []  # this architecture stores the value under a different key
    return [{"place": fixes.text_config_key_location(pair.files, path), "set": base_value} for path in paths]


@base_rule("base.config")
def test_sampling_defaults_match_base(pair: Comparison) -> None:
    """The default sampling parameters equal the base model's."""
    files, base = pair.files, pair.base
    if files.is_gguf or is_peft_adapter(files) or not base.model.generation_config.get("do_sample"):
        return
    base_config = base.model.generation_config
    keys = [key for key in SAMPLING_PARAMETER_NAMES if key in base_config]

    def restore_missing_key_edits(_: Failure) -> list[fixes.FileEdit]:
        config = files.model.generation_config
        if not config:
            return []  # a new generation_config.json would override the stop ids in config.json
        return [
            {"place": f"generation_config.json: {key}", "set": base_config[key]}
            for key in keys
            if key not in config
        ]

    def explain(failure: Failure) -> str:
        actual = "missing" if failure.actual is None else json.dumps(failure.actual)
        return (
            f"{files.describe_setting_location(failure.input)} is {actual}, but is "
            f"{json.dumps(failure.expected)} in the base model. Runtimes that take their defaults from that "
            "file will sample differently. Unless the change is intended, copy the base model's values."
        )

    fix = fixes.fix_from_edits(files, restore_missing_key_edits)
    for key in keys:
        place = f"generation_config.json: {key}"
        if not claim(
            pair.check, "sampling", files.setting, base.setting, [place], explain, warn=True, fix=fix
        ):
            return
