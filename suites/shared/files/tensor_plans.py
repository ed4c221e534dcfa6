"""Says how each tensor of a source is stored in a model that was made from it, and how precisely."""

import math
import re
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.weights import read_weights
from llm_conformance.suites.shared.files.model_files import ModelFiles
from llm_conformance.suites.shared.files.weights import is_mlx_quantized

Plan = dict[str, Any]  # the input of adapters/files/matrices.py
FLOAT_BITS = {"F64": 64, "F32": 32, "F16": 16, "BF16": 16}
# The distance that rounding can cause: twice the largest relative error of one value.
ROUNDING = {"F64": 2**-23, "F32": 2**-20, "F16": 2**-10, "BF16": 2**-8}
# GGUF architectures whose layout we know. In the first, the rows of Q and K are permuted within each head.
PERMUTED_ARCHITECTURES = ("llama", "granite", "granitemoe", "smollm3", "arcee", "olmo")
PLUS_ONE_ARCHITECTURES = ("gemma", "gemma2", "gemma3")  # their norms store one more
UNCHANGED_ARCHITECTURES = ("qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi3", "olmo2", "olmoe", "starcoder2")
LAYOUTS = ("same", "permuted", "plus one", "transposed", "negative exponential")
EXPERT_PATTERN = re.compile(
    r"(.*layers\.(\d+)\..*)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight"
)
EXPERT_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}


def describe_tensor(files: ModelFiles, name: str) -> dict[str, Any]:
    """Its name, shape and storage, with its `type` for messages and its `bits` per weight."""
    stored = files.weights.tensors[name]
    shape, type_name = list(stored["shape"]) or [1], stored["dtype"]
    if files.is_gguf:
        import gguf

        if type_name not in gguf.GGML_QUANT_SIZES:
            raise Unsupported(f"the installed gguf package does not know the type of {name}")
        values, size = gguf.GGML_QUANT_SIZES[type_name]
        storage, bits, type_name = "gguf", 8 * size // values, gguf.GGMLQuantizationType(type_name).name
    elif is_mlx_quantized(files, name):
        module, config = name.removesuffix(".weight"), files.model.config.get("quantization") or {}
        group_size = (config[module] if isinstance(config.get(module), dict) else config).get(
            "group_size", 64
        )
        width = files.weights.tensors[f"{module}.scales"]["shape"][-1] * group_size
        storage, bits, shape = "mlx", 32 * shape[-1] // width, [*shape[:-1], width]
        type_name = f"{bits}-bit MLX" if f"{module}.biases" in files.weights.tensors else f"FP{bits}"
    elif type_name in FLOAT_BITS:
        storage, bits = "float", FLOAT_BITS[type_name]
    else:
        raise Unsupported(
            f"weights that are stored as {type_name} cannot be read, so only source.logits applies"
        )
    return {"name": name, "shape": shape, "storage": storage, "type": type_name, "bits": bits}


def allowed_distance(tensor: dict[str, Any]) -> float:
    """About twice what quantizing normally distributed values gives, since real ones have outliers."""
    if tensor["type"] in ROUNDING:
        return ROUNDING[tensor["type"]]
    return 0.08 if tensor["type"] == "FP8" else min(0.85, max(0.02, 3.2 / 2 ** tensor["bits"]))


def bits_per_weight(model: Model) -> float:
    """Of the layers' matrices, without the scales of their blocks."""
    weights = read_weights(model)
    if model.is_gguf_only:
        from gguf import GGML_QUANT_SIZES

        sizes = [
            (math.prod(tensor["shape"]), GGML_QUANT_SIZES.get(tensor["dtype"], (1, 2)))
            for name, tensor in weights.tensors.items()
            if name.startswith("blk.") and len(tensor["shape"]) > 1
        ]
        total = sum(count * (8 * size // values) for count, (values, size) in sizes)
        return round(total / max(1, sum(count for count, _ in sizes)), 1) or 16
    config = model.config.get("quantization") or model.config.get("quantization_config") or {}
    return float(config.get("bits") or (8 if "8" in str(config.get("quant_method")) else 4) if config else 16)


def stacked_experts(files: ModelFiles, source: ModelFiles) -> dict[str, tuple[str, int]]:
    """For each expert's tensor that a converter has stacked: the stack's name, and the expert's number."""
    stacked = {}
    for match in filter(None, map(EXPERT_PATTERN.fullmatch, source.weights.tensors)):
        prefix, layer, expert, part = match.groups()
        part = EXPERT_PARTS.get(part, part.removesuffix("_proj"))
        name = (
            f"blk.{layer}.ffn_{part}_exps.weight"
            if files.is_gguf
            else f"{prefix}.switch_mlp.{part}_proj.weight"
        )
        if name in files.weights.tensors:
            stacked[match[0]] = name, int(expert)
    return stacked


def known_layout(files: ModelFiles, source: ModelFiles, source_name: str) -> str | None:
    """None if the converter may have rearranged the tensor in a way that we do not know."""
    if files.is_gguf == source.is_gguf:
        is_mlx = "quantization" in files.model.config or any(
            ".switch_mlp." in name for name in files.weights.tensors
        )
        is_plain = architecture(source.model.text_config.get("model_type")).layers
        has_conversions = re.search(r"conv|A_log|norm", source_name) and not is_plain
        return None if has_conversions and (is_mlx or "conv" in source_name) else "same"
    name = files.model.setting("general.architecture")
    if name in PERMUTED_ARCHITECTURES:
        return "permuted" if re.search(r"\.[qk]_proj\.", source_name) else "same"
    if name in PLUS_ONE_ARCHITECTURES:
        return "plus one" if source_name.endswith("norm.weight") else "same"
    is_vocabulary = source_name in (source.weights.embedding, source.weights.head)
    return "same" if name in UNCHANGED_ARCHITECTURES or is_vocabulary else None


def make_plan(
    tensor: dict[str, Any], source: dict[str, Any], layout: str, config: dict[str, Any]
) -> Plan | None:
    """None if the shapes do not allow this layout.

    Of an embedding or a head, the common rows are compared.
    """
    shape, source_shape = ([size for size in each["shape"] if size > 1] or [1] for each in (tensor, source))
    plan: Plan = {"tensor": tensor, "source": source, "layout": layout}
    if layout == "transposed":
        fits = len(source["shape"]) == 2 and tensor["shape"] == source["shape"][::-1]
        return plan | {"rows": shape[0], "width": shape[-1]} if fits else None
    rows = math.prod(shape[:-1])
    if tensor.get("is_vocabulary") and shape[1:] == source_shape[1:]:
        rows = min(rows, source_shape[0])
    elif shape != source_shape:
        return None
    if layout == "permuted":
        heads = config.get("num_key_value_heads") if ".k_proj." in source["name"] else None
        head_size = shape[0] // (heads or config.get("num_attention_heads") or shape[0])
        if (
            head_size < 2
            or head_size % 2
            or shape[0] % head_size
            or not re.search(r"\.[qk]_", source["name"])
        ):
            return None
        plan["head_size"] = head_size
    if tensor["storage"] == "gguf" and tensor["shape"][-1] != shape[-1]:
        return None
    sides = {key: plan[key] | {"shape": [rows, shape[-1]]} for key in ("tensor", "source")}
    return plan | sides | {"rows": rows, "width": shape[-1]}
