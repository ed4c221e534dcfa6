"""What the rules on a model's weights share."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.weights import Weights
from llm_conformance.suites.files.model_files import ModelFiles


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
    tensors, module = files.weights.tensors, name.removesuffix(".weight")
    return files.operation(
        Files.rows, mlx=tensors[name]["dtype"] == "U32" and f"{module}.biases" in tensors
    ).function


def sample_ids(files: ModelFiles) -> list[int]:
    """Ids from all over the embedding, and those that tuning is sure to have changed."""
    rows = files.weights.rows(files.weights.embedding) or 0
    ids = {*range(0, rows, rows // 64 + 1), *range(rows)[-8:], *files.read(files.ids_at, files.stop_places)}
    return sorted(id for id in ids if id in range(rows))
