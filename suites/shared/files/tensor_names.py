"""Matches a model's tensors to its base model's, although different tools name them differently."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.lora import strip_model_prefix
from llm_conformance.fixtures.weights import NON_TEXT_MODULE_PATTERN
from llm_conformance.suites.shared.files.model_files import ModelFiles

# The tensors that quantizers store next to a module's weight, or in place of it.
QUANTIZATION_TENSOR_SUFFIXES = (
    "scales",
    "biases",
    "qweight",
    "qzeros",
    "g_idx",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight.absmax",
    "trellis",
    "q_weight",
)
BUFFER_NAME_PATTERN = re.compile(
    r"inv_freq$|\.(attn|attention)\.(masked_)?bias$|position_ids$|rope_freqs|rope_factors"
)
LORA_NAME_PATTERN = re.compile(r"\.lora_(embedding_)?[AaBb](\.weight)?$")


def map_base_tensor_names_to_model(files: ModelFiles, base: ModelFiles) -> dict[str, str]:
    """Maps each base tensor that the model must also have to the name that it has, or should have, there."""
    stored = files.weights.tensors
    is_multimodal = any(map(NON_TEXT_MODULE_PATTERN.search, stored))
    base_names = [
        name
        for name in base.weights.tensors
        if not (BUFFER_NAME_PATTERN.search(name) or name.endswith(QUANTIZATION_TENSOR_SUFFIXES))
    ]
    base_names = [name for name in base_names if is_multimodal or not NON_TEXT_MODULE_PATTERN.search(name)]
    may_omit_head = files.model.text_config.get("tie_word_embeddings") or files.is_gguf
    if may_omit_head and not files.weights.head and _has_tied_embeddings(base):
        base_names = [name for name in base_names if name != base.weights.head]
    if files.is_gguf and not base.is_gguf:
        matches = _map_base_names_to_gguf_names(files, base_names)
    else:
        matches = _map_base_names_to_checkpoint_names(files, base_names)
    # Converters stack experts, and split or drop tensors. So a tensor that is gone from every layer counts
    # as missing only if we know the architecture, or if no unmatched tensor could have replaced it.
    stored_patterns = {_replace_layer_numbers_with_placeholder(name) for name in stored}
    unmatched = [
        name for name in stored.keys() - matches.values() if not name.endswith(QUANTIZATION_TENSOR_SUFFIXES)
    ]
    layout_is_known = architecture(base.model.text_config.get("model_type")).layers or not unmatched
    layer_count = base.model.text_config.get("num_hidden_layers")
    return {
        base_name: name
        for base_name, name in matches.items()
        if (
            _replace_layer_numbers_with_placeholder(name) in stored_patterns
            or (layout_is_known and not NON_TEXT_MODULE_PATTERN.search(base_name))
        )
        and not _is_in_mtp_layer(base_name, layer_count)
    }


def _has_tied_embeddings(files: ModelFiles) -> bool:
    return bool(
        files.model.text_config.get(
            "tie_word_embeddings", not architecture(files.model.model_type).lm_head_untied_by_default
        )
    )


def _replace_layer_numbers_with_placeholder(name: str) -> str:
    return re.sub(r"\d+", "N", name)


def _is_in_mtp_layer(name: str, layer_count: object) -> bool:
    """Multi-token prediction layers are stored after the last real layer, and most runtimes drop them."""
    match = re.match(r"layers\.(\d+)\.", strip_model_prefix(name))
    return bool(match and isinstance(layer_count, int) and int(match[1]) >= layer_count)


def _map_base_names_to_checkpoint_names(files: ModelFiles, base_names: list[str]) -> dict[str, str]:
    stored = {strip_model_prefix(name): name for name in files.weights.tensors}

    def find_stored_name(name: str) -> str:
        module = strip_model_prefix(name).removesuffix(".weight")
        candidates = (
            strip_model_prefix(name),
            *(f"{module}.{suffix}" for suffix in QUANTIZATION_TENSOR_SUFFIXES),
        )
        return next((stored[candidate] for candidate in candidates if candidate in stored), name)

    return {name: find_stored_name(name) for name in base_names}


def _map_base_names_to_gguf_names(files: ModelFiles, base_names: list[str]) -> dict[str, str]:
    import gguf

    arch_name = files.model.setting("general.architecture")
    arch = next((key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == arch_name), None)
    if arch is None:
        raise Unsupported(f"the installed gguf package does not know the architecture {arch_name}")
    name_map = gguf.get_tensor_name_map(arch, 1024)

    def find_gguf_name(name: str) -> str | None:
        for candidate in (name, f"model.{strip_model_prefix(name)}", strip_model_prefix(name)):
            if gguf_name := name_map.get_name(candidate, (".weight", ".bias")):
                return gguf_name
        return None

    return {
        name: gguf_name for name in base_names if "expert" not in name and (gguf_name := find_gguf_name(name))
    }
