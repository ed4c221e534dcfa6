"""What the rules on a model's weights share."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.weights import Weights
from llm_conformance.suites.shared.files.model_files import ModelFiles

NARROWEST_MODEL = 256  # the hidden size below which a GGUF's weights may be a stand-in


def require_weights(files: ModelFiles) -> Weights:
    if not files.model.weights_fetched:
        raise Unsupported("a hub model's weights are fetched only with --real-weights")
    if not files.weights.tensors:
        raise Unsupported("the GGUF has no tensors" if files.gguf else "the model has no safetensors weights")
    return files.weights


def is_adapter(files: ModelFiles) -> bool:
    if files.gguf:
        return files.model.setting("general.type") == "adapter"
    return (
        files.model.file("adapter_config.json") is not None
        and not files.model.file("model.safetensors")
        and not files.model.file("model.safetensors.index.json")
    )


def reader(files: ModelFiles, name: str) -> Function:
    """The operation that gives rows of this tensor as floats."""
    return files.operation(Files.rows, mlx=is_mlx_packed(files, name)).function


def is_mlx_packed(files: ModelFiles, name: str) -> bool:
    tensors = files.weights.tensors
    return tensors[name]["dtype"] == "U32" and f"{name.removesuffix('.weight')}.scales" in tensors


def rounding(files: ModelFiles, name: str) -> float:
    """The share of its norm by which quantization has moved a row."""
    if files.gguf:
        from gguf import GGML_QUANT_SIZES

        values, size = GGML_QUANT_SIZES.get(files.weights.tensors[name]["dtype"], (1, 4))
        bits, floats = 8 * size // values, False
    elif is_mlx_packed(files, name):
        module, settings = name.removesuffix(".weight"), files.model.config.get("quantization") or {}
        own = settings.get(module)
        bits = (own if isinstance(own, dict) else settings).get("bits", 4)
        floats = f"{module}.biases" not in files.weights.tensors
    else:
        return 0.0
    # With fewer than 3 bits, more room would take trained rows for untrained ones.
    return 0.0 if bits > 8 else {4: 0.12, 8: 0.045}.get(bits, 0.12) if floats else 1.6 / 2 ** max(bits, 3)


def sample_ids(files: ModelFiles) -> list[int]:
    """Ids from all over the embedding, and those that tuning is sure to have changed."""
    rows = files.weights.rows(files.weights.embedding) or 0
    ids = {*range(0, rows, rows // 64 + 1), *range(rows)[-8:], *files.read(files.ids_at, files.stop_places)}
    return sorted(id for id in ids if id in range(rows))
