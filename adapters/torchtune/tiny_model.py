"""Translates a config into arguments for torchtune's model builders, which do not read config files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.torchtune.model import load_model, load_random_model

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

MAX_SEQ_LEN = 1024
# For each model type, the function that converts its Hugging Face weights to torchtune's format.
CONVERTERS = {
    "llama": "torchtune.models.convert_weights:hf_to_tune",
    "mistral": "torchtune.models.convert_weights:hf_to_tune",
    "gemma": "torchtune.models.convert_weights:hf_to_tune",
    "gemma2": "torchtune.models.gemma2._convert_weights:gemma2_hf_to_tune",
    "phi3": "torchtune.models.phi3:phi3_hf_to_tune",
    "qwen2": "torchtune.models.qwen2:qwen2_hf_to_tune",
}


@provides(roles.Architectures)
def model_types() -> list[str]:
    return list(CONVERTERS)


@provides(roles.Twin)
def twin_of(model: Model, context: Context, seed: int = 0, scale: int = 1, dtype: str | None = None) -> Load:
    from llm_conformance.adapters.shared import twins
    from llm_conformance.fixtures.families import FALLBACK_CONFIG
    from llm_conformance.fixtures.twins.architectures import shrink
    from llm_conformance.fixtures.twins.checkpoint import read_twin_config

    converter = converter_for(model)
    placement = {"device": context.device, "dtype": dtype or context.dtype}
    if not twins.has_checkpoint(model, context):
        builder = builder_arguments(shrink(FALLBACK_CONFIG | twins.twin_source_config(model), scale))
        context.call(require_builder, family=builder["family"])
        return Load(
            load_random_model, {**builder, "seed": seed, **placement}, (twins.TWIN_NOTE,), memoize=True
        )
    folder, notes = twins.checkpoint(model, context, seed, scale)
    config = model.config if context.real_weights else read_twin_config(folder.path)
    builder = builder_arguments(config)
    context.call(require_builder, family=builder["family"])
    return Load(
        load_model,
        {"folder": folder, **builder, "converter": converter, **placement},
        notes,
        memoize=True,
    )


def converter_for(model: Model) -> str:
    if model.model_type not in CONVERTERS:
        raise Unsupported(f"torchtune builds only these text models: {', '.join(CONVERTERS)}")
    return CONVERTERS[model.model_type]


def require_builder(family: str) -> None:
    import importlib.util

    if importlib.util.find_spec(f"torchtune.models.{family}") is None:
        raise NotImplementedError(f"architecture: torchtune has no model builder for {family}")


def builder_arguments(config: dict[str, Any]) -> dict[str, Any]:
    family, heads = config["model_type"], config["num_attention_heads"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    tied = config.get("tie_word_embeddings", False)
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    settings = {
        "vocab_size": config["vocab_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": heads,
        "num_kv_heads": config.get("num_key_value_heads") or heads,
        "embed_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "max_seq_len": MAX_SEQ_LEN,
        "norm_eps": config["rms_norm_eps"],
        "rope_base": rope.get("rope_theta") or config.get("rope_theta", 10000),
    }
    if family.startswith("gemma"):
        settings["head_dim"] = head_dim
    elif head_dim * heads != config["hidden_size"]:
        raise Unsupported(f"torchtune's {family} builder requires head_dim to be hidden_size / num_heads")
    if family == "gemma2":
        settings["sliding_window_size"] = config["sliding_window"]
        settings["query_pre_attn_scalar"] = config["query_pre_attn_scalar"]
    elif family == "qwen2":
        settings["tie_word_embeddings"] = tied
    elif family == "llama" and rope.get("rope_type") == "llama3":
        family, settings["scale_factor"] = ("llama3_2" if tied else "llama3_1"), rope["factor"]
    elif family == "llama":
        family = "llama3"
    return {"family": family, "settings": settings}
