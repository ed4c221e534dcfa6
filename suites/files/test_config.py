"""Checks that runtimes can read a model's settings. Our own parsers accept more than theirs do."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats.config import flattened_config
from llm_conformance.fixtures.formats.safetensors_file import SAFETENSORS_INDEX
from llm_conformance.fixtures.settings import (
    ANY_TYPE_EXCEPT_STRING,
    EXPECTED_CONFIG_VALUE_TYPES,
    EXPECTED_GGUF_VALUE_TYPES,
    JSON_OBJECT_TYPE,
    config_values_with_expected_types,
    describe_mistyped_setting,
    has_expected_json_type,
)
from llm_conformance.harness.api import Check, Failure
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule

MODEL_JSON_FILENAMES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    SAFETENSORS_INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tekken.json",
    "params.json",
)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_json_files_are_utf8(files: ModelFiles, check: Check) -> None:
    """Runtimes can read the model's settings. Its JSON files are UTF-8, with no byte-order mark."""

    def explain(failure: Failure) -> str:
        how = (
            "with a byte-order mark (BOM)"
            if failure.actual == "utf-8-sig"
            else f"as {failure.actual.upper()}"
        )
        effect = "silently ignores it" if failure.input == "generation_config.json" else "cannot load it"
        return (
            f"{failure.input} was saved {how}, so transformers {effect}. Save it as UTF-8 without a "
            "byte-order mark."
        )

    fix = fixes.fix_from_edits(files, lambda failure: [{"place": failure.input, "encoding": "utf-8"}])
    for name in filter(files.model.file, MODEL_JSON_FILENAMES):
        claim(check, "encoding", files.operation(Files.encoding), "utf-8", [name], explain, fix=fix)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_config_value_types(files: ModelFiles, check: Check) -> None:
    """Common settings have the types that runtimes expect."""

    def explain(failure: Failure) -> str:
        problem = (
            f"{files.describe_setting_location(failure.input)} is "
            f"{json.dumps(failure.actual, ensure_ascii=False)[:80]}"
        )
        if failure.expected == ANY_TYPE_EXCEPT_STRING and isinstance(failure.actual, str):
            return (
                f"{problem}, a string, but should be a boolean. Runtimes treat any non-empty string as true. "
                "Write true or false, without quotes."
            )
        return (
            f"{problem}, but should be {failure.expected}. Runtimes will reject the model, or fail when they "
            "use the value."
        )

    def convert_type_edits(failure: Failure) -> Iterator[fixes.FileEdit]:
        """Fixes a number or a boolean in quotes, and an integer written with a decimal point."""
        with contextlib.suppress(ValueError):
            value = json.loads(failure.actual.lower()) if isinstance(failure.actual, str) else failure.actual
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            if isinstance(value, int | float) and has_expected_json_type(value, failure.expected):
                yield {"place": failure.input, "set": value}

    fix = fixes.fix_from_edits(files, convert_type_edits)
    for file in EXPECTED_CONFIG_VALUE_TYPES:
        for place, _, expected_type in config_values_with_expected_types(files.model, file):
            claim(
                check,
                "types",
                files.setting,
                expected_type,
                [place],
                explain,
                relation=has_expected_json_type,
                fix=fix,
            )


@file_rule("agreement.config", gguf=True, tokenizer=False)
def test_gguf_value_types(files: ModelFiles, check: Check) -> None:
    """A GGUF's metadata values have the types that llama.cpp expects."""

    def explain(failure: Failure) -> str:
        return (
            f"{files.describe_setting_location(failure.input)} is stored as {failure.actual}, but llama.cpp "
            f"requires {failure.expected} and will reject the file. Store the value as {failure.expected}."
        )

    scalar_keys = [key for key, value in files.model.header.values.items() if not isinstance(value, list)]
    for pattern, expected_type in EXPECTED_GGUF_VALUE_TYPES.items():
        keys = [key for key in scalar_keys if re.fullmatch(pattern, key)]
        claim(check, "GGUF types", files.operation(Files.value_type), expected_type, keys, explain)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_older_releases_can_read_settings(files: ModelFiles, check: Check) -> None:
    """Settings are saved under keys and values that transformers 4 also understands."""
    if describe_mistyped_setting(files.model):
        return
    if files.model.config:
        _claim_rope_settings_readable_by_transformers_4(files, check)

    class_place = "tokenizer_config.json: tokenizer_class"
    claim(
        check,
        "tokenizer's class",
        files.setting,
        ["TokenizersBackend"],
        [class_place] if files.model.tokenizer_config else [],
        lambda failure: (
            f"{files.describe_setting_location(failure.input)} is {failure.actual}, which transformers 5 "
            "writes but transformers 4 cannot load. Change it to PreTrainedTokenizerFast, which both "
            "versions load."
        ),
        relation=relations.is_none_of,
        fix=fixes.fix_by_setting_value(files, class_place, "PreTrainedTokenizerFast"),
        warn=True,
    )

    place, legacy_key = "tokenizer_config.json: extra_special_tokens", "additional_special_tokens"
    edits = [] if legacy_key in files.model.tokenizer_config else [{"place": place, "rename": legacy_key}]
    claim(
        check,
        "extra special tokens",
        files.setting,
        JSON_OBJECT_TYPE,
        [place] if files.model.setting(place) else [],
        lambda failure: (
            f"{files.describe_setting_location(failure.input)} is a list, which transformers 5 writes but "
            "transformers 4 cannot load. Rename the key to additional_special_tokens, which both versions "
            "read."
        ),
        relation=has_expected_json_type,
        fix=fixes.fix_from_edits(files, lambda _: edits),
        warn=True,
    )


def _claim_rope_settings_readable_by_transformers_4(files: ModelFiles, check: Check) -> None:
    def legacy_settings(failure: Failure) -> dict[str, Any]:
        top_level = {key: value for key, value in failure.actual.items() if "." not in key}
        scaling = {key.partition(".")[2]: value for key, value in failure.actual.items() if "." in key}
        if scaling and (
            length := flattened_config(files.model.config).get("original_max_position_embeddings")
        ):
            scaling["original_max_position_embeddings"] = length
        return (top_level | {"rope_scaling": scaling}) if scaling else top_level

    def legacy_key_edits(failure: Failure) -> Iterator[fixes.FileEdit]:
        for key, value in legacy_settings(failure).items():
            if key == "rope_scaling":
                for inner_key, inner_value in value.items():
                    yield {
                        "place": fixes.text_config_key_location(files, f"{key}.{inner_key}"),
                        "set": inner_value,
                    }
            else:
                yield {"place": fixes.text_config_key_location(files, key), "set": value}

    def explain(failure: Failure) -> str:
        addition = json.dumps(legacy_settings(failure))[1:-1]
        return (
            f"config.json has {', '.join(failure.actual)} only under rope_parameters, where transformers 5 "
            "saves it. Loaders such as transformers 4, mlx-lm and ExLlamaV2 ignore that key and silently use "
            f"their defaults. Add this next to rope_parameters: {addition}"
        )

    read, fix = files.operation(Files.respelled), fixes.fix_from_edits(files, legacy_key_edits)
    claim(check, "RoPE's spelling", read, {}, ["config.json"], explain, warn=True, fix=fix)
