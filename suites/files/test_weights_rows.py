"""Checks that the values in a model's weights are finite, and that they have been trained.

A *span* is a range of a tensor's rows: [tensor name, start row, stop row].
"""

import math
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Check, Effort, Failure, Sweep
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.used_rows import (
    claim_token_rows_are_trained,
    find_embedding_rows_model_uses,
    row_count_of_ordinary_tokens,
)
from llm_conformance.suites.shared.files.weights import (
    MIN_REAL_HIDDEN_SIZE,
    PLACEHOLDER_WEIGHTS_SKIP_REASON,
    is_peft_adapter,
    tensor_row_reader,
    weights_or_skip,
)

SAFETENSORS_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
GGUF_FLOAT_TYPES = (0, 1, 30)  # F32, F16 and BF16
MAX_WEIGHT_VALUES_PER_READ = 1 << 19
MAX_ROW_BLOCKS_FOR_FULL_SCAN = 128  # an unquantized matrix up to this size is read completely
ROW_BLOCKS_PER_SAMPLED_MATRIX = 32
MAX_LAYER_TENSORS_SCANNED_FOR_NAN = 400  # besides the embedding and the LM head


@file_rule("weights.trained", tokenizer=False)
def test_weights_are_finite(files: ModelFiles, check: Check) -> None:
    """The weights that the model uses are finite and trained. There is no NaN or infinity in the embedding,
    the LM head, or the first rows of the other tensors.
    """
    weights = weights_or_skip(files)

    def explain(failure: Failure) -> str:
        name, ids = failure.input[0], failure.actual
        rows = f"row {ids[0]}" if len(ids) == 1 else f"{len(ids):,} rows, starting at row {ids[0]}"
        if name == (weights.head or weights.embedding):
            return (
                f"{name} contains NaN or infinity in {rows}. The logits will contain NaN, even if a row was "
                "set to -inf on purpose to ban a token. Use finite values there, such as the mean of the "
                "other rows."
            )
        return (
            f"{name} contains NaN or infinity in {rows}, so the logits will be NaN. Training diverged, or a "
            "merge or a cast to float16 overflowed. Go back to the last good checkpoint, and save it in "
            "bfloat16."
        )

    matrices = [name for name in (weights.embedding, weights.head) if name and weights.rows(name)]
    for name in matrices:
        pipeline = files.operation(Files.not_finite).using(read=tensor_row_reader(files, name))
        spans = _row_ranges_to_scan_for_nan(files, check, name)
        claim(
            check,
            f"finite {name}",
            pipeline,
            [],
            Sweep(spans.copy),
            explain,
            show=_first_bad_row_ids_for_report,
        )

    # Buffers such as attention masks may contain -inf, but their names do not end in "weight".
    others = [
        name
        for name, tensor in weights.tensors.items()
        if name.endswith((".weight", ".scales", ".lora_a", ".lora_b"))
        and name not in matrices
        and tensor["shape"]
        and math.prod(tensor["shape"]) > 0
        and (files.is_gguf or tensor["dtype"] in SAFETENSORS_FLOAT_TYPES)
    ]
    spans = [
        _first_row_range_of_tensor(files, name)
        for name in others[:: len(others) // MAX_LAYER_TENSORS_SCANNED_FOR_NAN + 1]
    ]
    if not files.is_gguf and any(name.endswith(".absmax") for name in weights.tensors):
        spans = []  # bitsandbytes can store packed bits in float tensors, where they may look like NaN
    pipeline = files.operation(Files.not_finite).using(read=files.operation(Files.rows, mlx=False).function)
    claim(
        check, "finite tensors", pipeline, [], Sweep(spans.copy), explain, show=_first_bad_row_ids_for_report
    )


def _first_row_range_of_tensor(files: ModelFiles, name: str) -> list[Any]:
    shape = files.weights.tensors[name]["shape"]
    if files.is_gguf:  # a GGUF's row is always one run along the last dimension
        shape = [math.prod(shape[:-1]), shape[-1]]
    width = math.prod(shape[1:])
    return [name, 0, min(shape[0], math.ceil(16384 / width)) if width <= MAX_WEIGHT_VALUES_PER_READ else 0]


def _row_ranges_to_scan_for_nan(files: ModelFiles, check: Check, name: str) -> list[list[Any]]:
    """All of a small matrix. For a large one, evenly spaced spans and the end, where new tokens are added."""
    tensor = files.weights.tensors[name]
    rows, width = tensor["shape"]
    if tensor["dtype"] == "U32":
        width *= 8  # MLX typically packs 8 values into each integer
    rows_per_span = max(1, MAX_WEIGHT_VALUES_PER_READ // width)
    # These run from the end of the matrix to its start.
    spans: list[list[Any]] = [
        [name, max(0, stop - rows_per_span), stop] for stop in range(rows, 0, -rows_per_span)
    ]
    is_float = tensor["dtype"] in (*SAFETENSORS_FLOAT_TYPES, *GGUF_FLOAT_TYPES)
    max_spans = MAX_ROW_BLOCKS_FOR_FULL_SCAN if is_float else ROW_BLOCKS_PER_SAMPLED_MATRIX
    if len(spans) > max_spans and check.effort is not Effort.NIGHTLY:
        end_count = min(ROW_BLOCKS_PER_SAMPLED_MATRIX // 2, math.ceil(512 / rows_per_span))
        stride = math.ceil(len(spans) / (ROW_BLOCKS_PER_SAMPLED_MATRIX - end_count))
        rest_from_start = spans[end_count:][::-1]
        spans = spans[:end_count] + rest_from_start[::stride][::-1]
        scanned = sum(stop - start for _, start, stop in spans)
        check.note(
            f"{files.model.name}: {scanned:,} of the {rows:,} rows of {name} were checked for NaN and "
            "infinity. Use --effort nightly to check all of them."
        )
    return spans[::-1]


def _first_bad_row_ids_for_report(failure: Failure) -> tuple[Any, Any]:
    return [], failure.actual[:16]


@file_rule("weights.trained")
def test_used_tokens_have_trained_embeddings(files: ModelFiles, check: Check) -> None:
    """The stop tokens, and the tokens that the chat template or the tokenizer adds, have trained rows."""
    weights = weights_or_skip(files)
    embedding, head = (name if weights.rows(name) else None for name in (weights.embedding, weights.head))
    if not (embedding and files.vocabulary.pieces) or files.has_only_tiktoken_rank_file:
        return
    if not all(_claim_matrix_is_not_mostly_zero(files, check, name) for name in (embedding, head) if name):
        return
    for rows in find_embedding_rows_model_uses(files, files):
        claim_token_rows_are_trained(files, check, rows)


def _claim_matrix_is_not_mostly_zero(files: ModelFiles, check: Check, name: str) -> bool:
    median_norm = files.operation(Files.median_row_norm).using(
        read=tensor_row_reader(files, name), tokens=row_count_of_ordinary_tokens(files, name)
    )
    if (
        files.is_gguf
        and files.weights.tensors[name]["shape"][1] < MIN_REAL_HIDDEN_SIZE
        and median_norm(name) == 0
    ):
        raise Unsupported(PLACEHOLDER_WEIGHTS_SKIP_REASON)
    return claim(
        check,
        "not blank",
        median_norm,
        "rows that are not zero",
        [name],
        lambda _: (
            f"Most rows of {name} are zero, so the model will generate garbage. The file was never fully "
            "written, or the weights were not loaded when it was saved. Save or download the model again."
        ),
        relation=relations.is_truthy,
    )


@file_rule("weights.trained", tokenizer=False)
def test_lm_head_is_not_zero_padded(files: ModelFiles, check: Check) -> None:
    """The LM head is not padded with rows of zeros."""
    weights = weights_or_skip(files)
    name = weights.head or weights.embedding
    if not (name and files.is_generative and (rows := weights.rows(name))):
        return
    find_zero_rows = files.operation(Files.zero).using(read=tensor_row_reader(files, name))
    if len(find_zero_rows([name, rows // 2, min(rows, rows // 2 + 8)])) >= 8:
        return  # a matrix that is mostly zero gets its own finding

    def explain(failure: Failure) -> str:
        first_zero_row, first_row_read = failure.actual[0], failure.input[1]
        start = (
            f"row {first_zero_row} or earlier"
            if first_zero_row == first_row_read
            else f"row {first_zero_row}"
        )
        return (
            f"The last rows of {name}, from {start}, are zero, so their logits are always 0. Whenever all "
            "the real logits are negative, the model will generate one of these ids. Remove the rows, fill "
            "them with the mean of the other rows, or suppress the ids during generation."
        )

    last_row_is_zero = find_zero_rows([name, rows - 1, rows]) == [rows - 1]
    spans = [[name, max(rows // 2, rows - 64), rows]] if last_row_is_zero else []
    claim(
        check,
        f"padding of {name}",
        find_zero_rows,
        [],
        spans,
        explain,
        warn=True,
        show=_first_bad_row_ids_for_report,
    )


@file_rule("weights.trained", gguf=False, tokenizer=False)
def test_lora_adapter_is_trained(files: ModelFiles, check: Check) -> None:
    """A LoRA adapter's B matrices, which are initialized to zero, are no longer zero."""
    names = [
        name
        for name, tensor in files.weights.tensors.items()
        if "lora_b" in name.lower() and len(tensor["shape"]) > 1
    ]
    if is_peft_adapter(files) and names:
        pipeline = files.operation(Files.any_nonzero).using(
            read=files.operation(Files.rows, mlx=False).function
        )
        spans = [_first_row_range_of_tensor(files, name) for name in names[:: len(names) // 64 + 1]]
        claim(
            check,
            "adapter was trained",
            pipeline,
            True,
            [spans],
            lambda _: (
                "The adapter's lora_B matrices are still zero, as they are before training, so the adapter "
                "has no effect. It was saved too early or from an untrained copy, or it received no "
                "gradients. Check the training script, and save the adapter again."
            ),
        )
