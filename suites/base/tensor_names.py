"""Which tensor of a model stands for which of its base, across the ways in which tools name them."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.weights import OTHER_TOWERS
from llm_conformance.suites.base.comparison import Comparison
from llm_conformance.suites.shared.files.model_files import ModelFiles
from llm_conformance.suites.shared.files.stored import require_weights

# What quantizers store beside a module's weight, or in its place.
PACKING = (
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
BUFFERS = re.compile(r"inv_freq$|\.(attn|attention)\.(masked_)?bias$|position_ids$|rope_freqs|rope_factors")
LORA = re.compile(r"\.lora_(embedding_)?[AaBb](\.weight)?$")


def require_both(pair: Comparison) -> None:
    require_weights(pair.files)
    try:
        require_weights(pair.base)
    except Unsupported as reason:
        raise Unsupported(f"for the base, {reason}") from None


def plain_name(name: str) -> str:
    """Without the wrappers that transformers adds or leaves out as it loads."""
    return re.sub(r"^((model|language_model|transformer)\.)+", "", name)


def adapted(name: str) -> str:
    """The plain name of the tensor that one of an adapter's changes or replaces."""
    module = re.sub(r"\.(base_layer|modules_to_save|token_adapter)\b", "", name.removeprefix("base_model."))
    return plain_name(re.sub(LORA.pattern + r"|\.trainable_tokens_delta$", ".weight", module))


def counterparts(files: ModelFiles, base: ModelFiles) -> dict[str, str]:
    """For each tensor of the base that the model must have, the name under which it has it, or would."""
    stored = files.weights.tensors
    sees = any(map(OTHER_TOWERS.search, stored))
    names = [name for name in base.weights.tensors if not (BUFFERS.search(name) or name.endswith(PACKING))]
    names = [name for name in names if sees or not OTHER_TOWERS.search(name)]
    if files.model.text_config.get("tie_word_embeddings") or files.gguf:
        names = [
            name for name in names if name != base.weights.head or files.weights.head or not _is_tied(base)
        ]
    found = _in_gguf(files, names) if files.gguf and not base.gguf else _in_folder(files, names)
    # Converters stack experts, and split or drop tensors. Of a kind that is gone from every layer, we
    # can tell only for an architecture that we know, or when nothing has come in its place.
    kinds = {_kind(name) for name in stored}
    unexplained = {_kind(name) for name in stored.keys() - found.values() if not name.endswith(PACKING)}
    known = architecture(base.model.text_config.get("model_type")).layers or not unexplained
    layers = base.model.text_config.get("num_hidden_layers")
    return {
        name: own
        for name, own in found.items()
        if (_kind(own) in kinds or (known and not OTHER_TOWERS.search(name)))
        and not _is_extra_layer(name, layers)
    }


def _is_tied(files: ModelFiles) -> bool:
    return bool(
        files.model.text_config.get("tie_word_embeddings", not architecture(files.model.model_type).untied)
    )


def _kind(name: str) -> str:
    return re.sub(r"\d+", "N", name)


def _is_extra_layer(name: str, layers: object) -> bool:
    """One for drafting, which is stored after the last and which most runtimes leave out."""
    number = re.match(r"layers\.(\d+)\.", plain_name(name))
    return bool(number and isinstance(layers, int) and int(number[1]) >= layers)


def _in_folder(files: ModelFiles, names: list[str]) -> dict[str, str]:
    stored = {plain_name(name): name for name in files.weights.tensors}

    def own(name: str) -> str:
        module = plain_name(name).removesuffix(".weight")
        spellings = (plain_name(name), *(f"{module}.{part}" for part in PACKING))
        return next((stored[each] for each in spellings if each in stored), name)

    return {name: own(name) for name in names}


def _in_gguf(files: ModelFiles, names: list[str]) -> dict[str, str]:
    import gguf

    named = files.model.setting("general.architecture")
    number = next((key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == named), None)
    if number is None:
        raise Unsupported(f"this release of the gguf package does not know the architecture {named}")
    table = gguf.get_tensor_name_map(number, 1024)

    def own(name: str) -> str | None:
        spellings = (name, f"model.{plain_name(name)}", plain_name(name))
        return next(filter(None, (table.get_name(each, (".weight", ".bias")) for each in spellings)), None)

    return {name: mapped for name in names if "expert" not in name and (mapped := own(name))}
