"""The tensors that a config implies."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from llm_conformance.adapters.files.folder import is_folder, read_json
from llm_conformance.adapters.protocol import operation

# Model types whose layers have Llama's tensors, if not only those.
LIKE_LLAMA = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "smollm3",
    "phi3",
}


def layer_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    """The tensors of each layer, or none if we do not know the architecture or the config omits a size."""
    sizes = [config.get(key) for key in ("hidden_size", "intermediate_size", "num_attention_heads")]
    kind = config.get("model_type")
    if kind not in LIKE_LLAMA or not all(type(size) is int and size > 0 for size in sizes):
        return {}
    width, inner, heads = map(int, sizes)  # type: ignore[arg-type]
    if kind.startswith(("gemma", "qwen3")) and not config.get("head_dim"):
        return {}
    if kind not in ("llama", "phi3") and not config.get("num_key_value_heads"):
        return {}
    size = config.get("head_dim") or width // heads
    query, key = heads * size, (config.get("num_key_value_heads") or heads) * size
    if kind == "phi3":
        entering = {"self_attn.qkv": query + 2 * key, "mlp.gate_up": 2 * inner}
    else:
        entering = {
            "self_attn.q": query,
            "self_attn.k": key,
            "self_attn.v": key,
            "mlp.gate": inner,
            "mlp.up": inner,
        }
    shapes = {f"{name}_proj.weight": [rows, width] for name, rows in entering.items()}
    shapes |= {"self_attn.o_proj.weight": [width, query], "mlp.down_proj.weight": [width, inner]}
    return shapes | {"input_layernorm.weight": [width], "post_attention_layernorm.weight": [width]}


@operation("files.implied", when=is_folder)
def implied_shape(folder: Path, name: str) -> list[int]:
    config = read_json(folder / "config.json")
    config = config | (config.get("text_config") or {})
    shapes = layer_shapes(config) | {".norm.weight": [config["hidden_size"]]}
    return next(shape for ending, shape in shapes.items() if f".{name}".endswith(ending))
