"""Helpers for the rules that check a model's weights."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.weights import Weights
from llm_conformance.suites.shared.files.model_files import ModelFiles

MIN_REAL_HIDDEN_SIZE = 256  # a GGUF with a smaller hidden size may have placeholder weights
PLACEHOLDER_WEIGHTS_SKIP_REASON = (
    "this GGUF has only placeholder weights, which exist so that its tokenizer loads"
)


def weights_or_skip(files: ModelFiles) -> Weights:
    if not files.model.weights_fetched:
        raise Unsupported("the weights of a model on the Hub are downloaded only with --real-weights")
    if not files.weights.tensors:
        raise Unsupported(
            "the GGUF has no tensors" if files.is_gguf else "the model has no safetensors weights"
        )
    return files.weights


def is_peft_adapter(files: ModelFiles) -> bool:
    if files.is_gguf:
        return files.model.setting("general.type") == "adapter"
    return files.model.is_adapter


def has_placeholder_weights(gguf: Model, folder: Model) -> bool:
    width = gguf.setting(f"{gguf.setting('general.architecture')}.embedding_length")
    return (
        type(width) is int
        and width < MIN_REAL_HIDDEN_SIZE
        and width != folder.text_config.get("hidden_size", width)
    )


def tensor_row_reader(files: ModelFiles, name: str) -> Function:
    """The operation that reads rows of this tensor as floats."""
    return files.operation(Files.rows, mlx=is_mlx_quantized(files, name)).function


def is_mlx_quantized(files: ModelFiles, name: str) -> bool:
    tensors = files.weights.tensors
    return tensors[name]["dtype"] == "U32" and f"{name.removesuffix('.weight')}.scales" in tensors


def quantization_error(files: ModelFiles, name: str) -> float:
    """The error that this tensor's quantization adds to a row, as a fraction of the row's norm."""
    if files.is_gguf:
        from gguf import GGML_QUANT_SIZES

        values_per_block, bytes_per_block = GGML_QUANT_SIZES.get(files.weights.tensors[name]["dtype"], (1, 4))
        bits, is_float_format = 8 * bytes_per_block // values_per_block, False
    elif is_mlx_quantized(files, name):
        module, config = name.removesuffix(".weight"), files.model.config.get("quantization") or {}
        module_config = config.get(module)
        bits = (module_config if isinstance(module_config, dict) else config).get("bits", 4)
        is_float_format = f"{module}.biases" not in files.weights.tensors
    else:
        return 0.0
    if bits > 8:
        return 0.0
    if is_float_format:
        return 0.045 if bits == 8 else 0.12
    # Below 3 bits the true error is so large that allowing for it would make trained rows look untrained.
    return 1.6 / 2 ** max(bits, 3)


def sample_embedding_ids(files: ModelFiles) -> list[int]:
    """Evenly spaced ids, plus the last ids and the stop ids, whose rows fine-tuning is sure to change."""
    rows = files.weights.rows(files.weights.embedding) or 0
    stop_ids = files.read(files.read_token_id_settings, files.stop_id_setting_locations)
    ids = {*range(0, rows, rows // 64 + 1), *range(rows)[-8:], *stop_ids}
    return sorted(id for id in ids if id in range(rows))
