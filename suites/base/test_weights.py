"""Compares the names and shapes of a model's tensors with its base model's."""

import re
from collections.abc import Callable
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats.lora import peft_target_tensor_name, strip_model_prefix
from llm_conformance.fixtures.weights import NON_TEXT_MODULE_PATTERN
from llm_conformance.harness.api import Failure, Sweep
from llm_conformance.suites.base.comparison import (
    Comparison,
    base_rule,
    skip_unless_model_and_base_have_weights,
)
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import claim
from llm_conformance.suites.shared.files.steps import map_tensor_name
from llm_conformance.suites.shared.files.tensor_names import (
    LORA_NAME_PATTERN,
    QUANTIZATION_TENSOR_SUFFIXES,
    map_base_tensor_names_to_model,
)
from llm_conformance.suites.shared.files.weights import is_mlx_quantized, is_peft_adapter

WRONG_BASE_MODEL_ADVICE = "Check that --base names the model that this one was derived from."


@base_rule("base.weights")
def test_tensors_match_base(pair: Comparison) -> None:
    """Tensors have the same names and shapes as in the base model, except for the rows of new tokens."""
    files, base = pair.files, pair.base
    skip_unless_model_and_base_have_weights(pair)
    if base.is_gguf and not files.is_gguf:
        raise Unsupported("safetensors weights cannot be compared with a GGUF base; give --base a folder")
    if is_peft_adapter(files):
        _claim_lora_shapes_fit_base(pair)
        return
    name_map, stored = map_base_tensor_names_to_model(files, base), files.weights.tensors
    renames = {base_name: name for base_name, name in name_map.items() if base_name != name}
    read_shape = files.operation(Files.shape).after(map_tensor_name, names=renames)

    def explain(failure: Failure) -> str:
        name = name_map[failure.input]
        if failure.actual is None:
            tensor = name if name == failure.input else f"{failure.input} (expected under the name {name})"
            return (
                f"The base model's tensor {tensor} is missing from this model. Runtimes will reject the "
                "model, or initialize the tensor randomly. It was dropped or renamed in merging or saving, "
                "so repeat that step."
            )
        return (
            f"{name} has the shape {failure.actual}, but has {failure.expected} in the base model. "
            f"{WRONG_BASE_MODEL_ADVICE}"
        )

    def is_quantized(base_name: str) -> bool:
        name = name_map[base_name]
        module = name.rpartition(".")[0]
        return name in stored and any(
            f"{module}.{suffix}" in stored for suffix in QUANTIZATION_TENSOR_SUFFIXES
        )

    def is_mlx(base_name: str) -> bool:
        return name_map[base_name] in stored and is_mlx_quantized(files, name_map[base_name])

    # Quantization changes shapes. MLX changes only the last dimension. With other formats, or a quantized
    # base, we can check only that a tensor is present.
    base_is_quantized = any(name.endswith(QUANTIZATION_TENSOR_SUFFIXES) for name in base.weights.tensors)
    vocab_matrices = [name for name in name_map if name in (base.weights.embedding, base.weights.head)]
    others = [name for name in name_map if name not in vocab_matrices]
    vocab_is_quantized = base_is_quantized or any(map(is_quantized, vocab_matrices))
    groups: dict[str, tuple[list[str], Callable[[Any, Any], bool]]] = {
        "tensors": (
            [name for name in others if not (is_quantized(name) or base_is_quantized)],
            relations.same_dimensions,
        ),
        "quantized tensors": (
            [name for name in others if is_mlx(name) and not base_is_quantized],
            relations.same_except_last_dimension,
        ),
        "packed tensors": (
            [name for name in others if base_is_quantized or (is_quantized(name) and not is_mlx(name))],
            relations.is_truthy,
        ),
        "embedding and head": (
            vocab_matrices,
            relations.is_truthy if vocab_is_quantized else relations.same_except_row_count,
        ),
    }
    for label, (names, relation) in groups.items():
        claim(
            pair.check,
            files.claim_label_for_folder_or_gguf(label),
            read_shape,
            base.operation(Files.shape),
            Sweep(names.copy),
            explain,
            relation=relation,
        )
    _claim_no_embedding_rows_lost(pair)
    if any(map(NON_TEXT_MODULE_PATTERN.search, base.weights.tensors)) and not any(
        map(NON_TEXT_MODULE_PATTERN.search, stored)
    ):
        pair.note_difference_from_base(
            "it has only the language model's tensors, without the vision or audio parts."
        )


def _claim_no_embedding_rows_lost(pair: Comparison) -> None:
    files, base = pair.files, pair.base
    rows, base_rows = files.weights.rows(files.weights.embedding), base.weights.rows(base.weights.embedding)
    if not (rows and base_rows) or rows == base_rows:
        return
    pair.note_difference_from_base(f"the embedding was resized from {base_rows:,} to {rows:,} rows.")
    claim(
        pair.check,
        files.claim_label_for_folder_or_gguf("rows"),
        files.operation(Files.shape),
        [min(base_rows, base.vocabulary.size)],  # padding rows after the last token may be dropped
        [files.weights.embedding],
        lambda failure: (
            f"{failure.input} has only {rows:,} rows, but the base model has tokens up to id "
            f"{failure.expected[0] - 1:,}. The trained rows of its last tokens are lost. Start again from "
            f"the base model, and keep at least {failure.expected[0]:,} rows when resizing."
        ),
        relation=relations.at_least_as_many_rows,
    )


def _claim_lora_shapes_fit_base(pair: Comparison) -> None:
    files, base = pair.files, pair.base
    if files.is_gguf or any(name.endswith(QUANTIZATION_TENSOR_SUFFIXES) for name in base.weights.tensors):
        raise Unsupported("a LoRA adapter can be compared only with an unquantized base, both as safetensors")
    base_names = {strip_model_prefix(name): name for name in base.weights.tensors}
    lora_matrices = [
        name
        for name, tensor in files.weights.tensors.items()
        if LORA_NAME_PATTERN.search(name) and len(tensor["shape"]) == 2
    ]
    # Experts are stacked differently in memory than on disk, and a tied LM head is not stored.
    lora_matrices = [
        name for name in lora_matrices if not re.search(r"expert|switch_mlp|lm_head|embed", name)
    ]
    targets = {
        name: base_names.get(peft_target_tensor_name(name), peft_target_tensor_name(name))
        for name in lora_matrices
    }

    def explain(failure: Failure) -> str:
        if failure.expected is None:
            return (
                f"The adapter has {failure.input}, but the base model has no {targets[failure.input]}. "
                f"Loaders will skip that LoRA matrix, so it has no effect. {WRONG_BASE_MODEL_ADVICE}"
            )
        return (
            f"The LoRA matrix {failure.input} has the shape {failure.actual}, which does not fit the base "
            f"model's tensor of shape {failure.expected}. {WRONG_BASE_MODEL_ADVICE}"
        )

    target_shape = base.operation(Files.shape).after(map_tensor_name, names=targets)
    claim(
        pair.check,
        "adapter's tensors",
        files.operation(Files.shape),
        target_shape,
        Sweep(lora_matrices.copy),
        explain,
        relation=relations.lora_fits_target,
    )
