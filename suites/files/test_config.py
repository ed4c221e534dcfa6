"""Whether a model's files are saved in a form that runtimes read. We are more lenient than they are."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats.config import stated
from llm_conformance.fixtures.formats.safetensors_file import INDEX
from llm_conformance.fixtures.settings import (
    GGUF_TYPES,
    OBJECT,
    SWITCH,
    TYPES,
    is_of_type,
    typed_settings,
    wrong_setting,
)
from llm_conformance.harness.api import Check, Failure
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule

TEXT_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", INDEX),
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
    ),
    *(
        "chat_template.json",
        "preprocessor_config.json",
        "processor_config.json",
        "tekken.json",
        "params.json",
    ),
)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_encoding(files: ModelFiles, check: Check) -> None:
    """Runtimes can read the model's settings. Its JSON files are UTF-8, with no byte-order mark."""

    def explain(f: Failure) -> str:
        how = "with a byte-order mark (BOM)" if f.actual == "utf-8-sig" else f"as {f.actual.upper()}"
        effect = "passes over it without a word" if f.input == "generation_config.json" else "refuses it"
        return (
            f"{f.input} was saved {how}, and transformers {effect}. Save it as UTF-8 with no byte-order mark."
        )

    fix = fixes.fix(files, lambda f: [{"place": f.input, "encoding": "utf-8"}])
    for name in filter(files.model.file, TEXT_FILES):
        claim(check, "encoding", files.operation(Files.encoding), "utf-8", [name], explain, fix=fix)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_types(files: ModelFiles, check: Check) -> None:
    """Its common settings have the types that runtimes need."""

    def explain(f: Failure) -> str:
        said = f"{files.where(f.input)} is {json.dumps(f.actual, ensure_ascii=False)[:80]}"
        if f.expected == SWITCH:
            return f"{said}, and runtimes take any text for true. Write true or false, without quotes."
        return (
            f"{said}, and should be {f.expected}. Runtimes refuse the model, or fail when they use the value."
        )

    def retyped(f: Failure) -> Iterator[fixes.Edit]:
        """A number or a switch that is in quotes, or a whole number with a decimal point."""
        with contextlib.suppress(ValueError):
            value = json.loads(f.actual.lower()) if isinstance(f.actual, str) else f.actual
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            if isinstance(value, int | float) and is_of_type(value, f.expected):
                yield {"place": f.input, "set": value}

    fix = fixes.fix(files, retyped)
    for file in TYPES:
        for place, _, wanted in typed_settings(files.model, file):
            claim(check, "types", files.setting, wanted, [place], explain, relation=is_of_type, fix=fix)


@file_rule("agreement.config", gguf=True, tokenizer=False)
def test_gguf_types(files: ModelFiles, check: Check) -> None:
    """So have those of a GGUF."""

    def explain(f: Failure) -> str:
        return (
            f"{files.where(f.input)} is stored as {f.actual}, and llama.cpp refuses the file. "
            f"Write it as {f.expected}."
        )

    single = [key for key, value in files.model.header.values.items() if not isinstance(value, list)]
    for pattern, wanted in GGUF_TYPES.items():
        keys = [key for key in single if re.fullmatch(pattern, key)]
        claim(check, "GGUF types", files.operation(Files.value_type), wanted, keys, explain)


@file_rule("agreement.config", gguf=False, tokenizer=False)
def test_spellings(files: ModelFiles, check: Check) -> None:
    """They are spelled so that the releases which people still use read them."""
    if wrong_setting(files.model):
        return

    def in_older_keys(f: Failure) -> dict[str, Any]:
        older = {key: value for key, value in f.actual.items() if "." not in key}
        scaling = {key.partition(".")[2]: value for key, value in f.actual.items() if "." in key}
        if scaling and (length := stated(files.model.config).get("original_max_position_embeddings")):
            scaling["original_max_position_embeddings"] = length
        return older | ({"rope_scaling": scaling} if scaling else {})

    def respelled(f: Failure) -> Iterator[fixes.Edit]:
        for key, value in in_older_keys(f).items():
            inner = {f"{key}.{k}": v for k, v in value.items()} if key == "rope_scaling" else {key: value}
            yield from ({"place": fixes.in_config(files, k), "set": v} for k, v in inner.items())

    def explain(f: Failure) -> str:
        keys = json.dumps(in_older_keys(f))[1:-1]
        return (
            f"config.json has {', '.join(f.actual)} only in rope_parameters, as transformers 5 saves it. "
            "transformers 4, mlx-lm and ExLlamaV2 pass over that and take their defaults, with no error. "
            f"Add, beside rope_parameters: {keys}"
        )

    if files.model.config:
        read, fix = files.operation(Files.respelled), fixes.fix(files, respelled)
        claim(check, "RoPE's spelling", read, {}, ["config.json"], explain, warn=True, fix=fix)
    claim(
        check,
        "tokenizer's class",
        files.setting,
        ["TokenizersBackend"],
        ["tokenizer_config.json: tokenizer_class"] if files.model.tokenizer_config else [],
        lambda f: (
            f"{files.where(f.input)} is {f.actual}, as transformers 5 saves it, and transformers 4 refuses "
            "the tokenizer. Write PreTrainedTokenizerFast, which both read."
        ),
        relation=is_.none_of,
        fix=fixes.setting(files, "tokenizer_config.json: tokenizer_class", "PreTrainedTokenizerFast"),
        warn=True,
    )
    place, older = "tokenizer_config.json: extra_special_tokens", "additional_special_tokens"
    claim(
        check,
        "extra special tokens",
        files.setting,
        OBJECT,
        [place] if files.model.setting(place) else [],
        lambda f: (
            f"{files.where(f.input)} is a list, as transformers 5 saves it, and transformers 4 fails on "
            "that. Rename the key to additional_special_tokens, which both read."
        ),
        relation=is_of_type,
        fix=fixes.fix(
            files, lambda _: [{"place": place, "rename": older}] * (older not in files.model.tokenizer_config)
        ),
        warn=True,
    )
