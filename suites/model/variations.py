"""Changes to a twin's config. A setting at a neutral value, such as a multiplier of 1, hides its faults."""

import re
from typing import Any

from llm_conformance.fixtures.twins.architectures import (
    EXPERTS_PER_TOKEN_KEY,
    NUM_EXPERTS,
    VOCAB_SIZE,
    WINDOW,
)

Config = dict[str, Any]
MULTIPLIER_KEY = re.compile(r"\w*(multiplier|scaling_factor|_scale|scale_\w+)")
SWITCH_KEY = re.compile(r"\w*(bias|norm|parallel|interleave)\w*|tie_word_embeddings")
# At their usual values, these change the logits of a tiny model too little.
VISIBLE_VALUES = {r"\w*norm_eps(ilon)?": 0.1, r"\w*softcapping": 2.0, "clip_qkv": 0.5}
ORIGINAL_CONTEXT = 64
ROPE_SCALINGS: dict[str, Config] = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": ORIGINAL_CONTEXT},
}
OPEN_WINDOW = 1024
LARGER_VOCAB_SIZE = VOCAB_SIZE + 8  # otherwise it equals the hidden size, and a port could confuse the two


def _rope_change(config: Config, **values: Any) -> Config:
    return {"rope_parameters": config["rope_parameters"] | values}


def variations(config: Config) -> dict[str, Config]:
    """Each changes one setting. Their names are stored as the inputs of findings."""
    values: Config = {}
    for name, value in config.items():
        if type(value) is bool and SWITCH_KEY.fullmatch(name):
            values[name] = not value
        elif type(value) in (int, float) and value == 1 and MULTIPLIER_KEY.fullmatch(name):
            values[name] = 1.5
        for pattern, visible in VISIBLE_VALUES.items():
            if re.fullmatch(pattern, name):
                values[name] = visible
    if config.get("num_key_value_heads", 0) == config.get("num_attention_heads"):
        values["num_key_value_heads"] = 2
    changes = {f"{name}={value}": {name: value} for name, value in values.items()}
    if config.get("vocab_size") == VOCAB_SIZE:
        sizes = [name for name, value in config.items() if "vocab" in name and value == VOCAB_SIZE]
        changes[f"vocab_size={LARGER_VOCAB_SIZE}"] = dict.fromkeys(sizes, LARGER_VOCAB_SIZE)
    if config.get("n_group") == 1:
        changes["n_group=2"] = {"n_group": 2, "topk_group": 1}
    if "rope_theta" in (config.get("rope_parameters") or {}):
        changes["rope_theta=50"] = _rope_change(config, rope_theta=50.0)
        if config["rope_parameters"].get("rope_type") == "default":
            for name, scaling in ROPE_SCALINGS.items():
                change = _rope_change(config, rope_type=name, type=name, **scaling)
                changes[f"rope_type={name}"] = change | {"max_position_embeddings": 4 * ORIGINAL_CONTEXT}
    return changes


def neutralizations(config: Config) -> dict[str, Config]:
    """Each switches one feature off. Their names are stored as the causes of findings."""
    changes: dict[str, Config] = {}
    for name, value in config.items():
        if re.search("window|attention_chunk_size|indexer_budget", name) and value == WINDOW:
            changes[name] = {name: OPEN_WINDOW}
        elif re.fullmatch(EXPERTS_PER_TOKEN_KEY, name):
            changes[name] = {name: NUM_EXPERTS}
    rope = config.get("rope_parameters") or {}
    if "long_factor" in rope:
        changes["short_factor"] = _rope_change(config, short_factor=rope["long_factor"])
    if rope.get("partial_rotary_factor", 1) != 1:
        change = _rope_change(config, partial_rotary_factor=1.0)
        changes["partial_rotary_factor"] = change | {"partial_rotary_factor": 1.0}
    return changes
