"""The values in a model's weights: whether they are finite, and whether training has touched them."""

import math
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Check, Effort, Failure, Sweep
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.stored import NARROWEST_MODEL, is_adapter, reader, require_weights
from llm_conformance.suites.shared.files.used_rows import claim_trained, ordinary_rows, rows_in_use

FLOATS = ("F64", "F32", "F16", "BF16")
VALUES_PER_SPAN = 1 << 19
WHOLE_SPANS = 128  # a matrix of floats up to this size is read whole
SAMPLED_SPANS = 32
OTHER_TENSORS = 400


@file_rule("weights.trained", tokenizer=False)
def test_finite(files: ModelFiles, check: Check) -> None:
    """The weights that the model uses are finite, and were trained. The embedding, the head and the start of
    each other tensor hold no NaN or infinity.
    """
    weights = require_weights(files)

    def explain(f: Failure) -> str:
        name, rows = f.input[0], _span(f.actual)
        if name == weights.head or (name == weights.embedding and not weights.head):
            return (
                f"{name} holds NaN or infinity in {rows}. The logits will be NaN, even from a row of -inf "
                "that was meant to rule a token out. Put finite values there, such as the mean of the other "
                "rows."
            )
        return (
            f"{name} holds NaN or infinity in {rows}, so the logits will be NaN. Training diverged, or a "
            "merge or a cast to float16 overflowed. Go back to the last good checkpoint, and save in "
            "bfloat16."
        )

    matrices = [name for name in (weights.embedding, weights.head) if name and weights.rows(name)]
    for name in matrices:
        pipeline, spans = (
            files.operation(Files.not_finite).using(read=reader(files, name)),
            _spans(files, check, name),
        )
        claim(check, f"finite {name}", pipeline, [], Sweep(spans.copy), explain, show=_first_rows)

    # Buffers such as attention masks may hold -inf, and are not named "weight".
    others = [
        name
        for name, tensor in weights.tensors.items()
        if name.endswith((".weight", ".scales", ".lora_a", ".lora_b"))
        and name not in matrices
        and math.prod(tensor["shape"]) > 0 < len(tensor["shape"])
        and (files.gguf or tensor["dtype"] in FLOATS)
    ]
    starts = [_start(files, name) for name in others[:: len(others) // OTHER_TENSORS + 1]]
    pipeline = files.operation(Files.not_finite).using(read=files.operation(Files.rows, mlx=False).function)
    packed = not files.gguf and any(name.endswith(".absmax") for name in weights.tensors)  # bits in floats
    claim(
        check,
        "finite tensors",
        pipeline,
        [],
        Sweep(([] if packed else starts).copy),
        explain,
        show=_first_rows,
    )


def _start(files: ModelFiles, name: str) -> list[Any]:
    shape = files.weights.tensors[name]["shape"]
    if files.gguf:  # whose rows are runs of the last dimension
        shape = [math.prod(shape[:-1]), shape[-1]]
    width = math.prod(shape[1:])
    return [name, 0, min(shape[0], math.ceil(16384 / width)) if width <= VALUES_PER_SPAN else 0]


def _spans(files: ModelFiles, check: Check, name: str) -> list[list[Any]]:
    """All of a small matrix. Of a large one, stretches from all over, and its end, where tokens are added."""
    tensor = files.weights.tensors[name]
    rows, width = tensor["shape"]
    plain = tensor["dtype"] in (*FLOATS, 0, 1, 30)  # the last are GGUF's F32, F16 and BF16
    step = max(1, VALUES_PER_SPAN // (width * (8 if tensor["dtype"] == "U32" else 1)))
    spans: list[list[Any]] = [[name, max(0, stop - step), stop] for stop in range(rows, 0, -step)]
    if len(spans) > (WHOLE_SPANS if plain else SAMPLED_SPANS) and check.effort is not Effort.NIGHTLY:
        last = min(SAMPLED_SPANS // 2, math.ceil(512 / step))
        spans = spans[:last] + spans[: last - 1 : -math.ceil(len(spans) / (SAMPLED_SPANS - last))][::-1]
        read = sum(stop - start for _, start, stop in spans)
        check.note(
            f"{files.model.name}: {read:,} of the {rows:,} rows of {name} were read; --effort nightly reads "
            "all."
        )
    return spans[::-1]


def _span(ids: list[int]) -> str:
    return f"row {ids[0]}" if len(ids) == 1 else f"{len(ids):,} rows from {ids[0]} on"


def _first_rows(failure: Failure) -> tuple[Any, Any]:
    return [], failure.actual[:16]


@file_rule("weights.trained")
def test_used_rows(files: ModelFiles, check: Check) -> None:
    """The tokens that the template, the stop set or the tokenizer use have trained rows."""
    weights = require_weights(files)
    embedding, head = (name if weights.rows(name) else None for name in (weights.embedding, weights.head))
    if not (embedding and files.vocabulary.pieces) or files.only_ranks:
        return
    if not all(_claim_not_blank(files, check, name) for name in (embedding, head) if name):
        return
    for rows in rows_in_use(files, files):
        claim_trained(files, check, rows)


def _claim_not_blank(files: ModelFiles, check: Check, name: str) -> bool:
    pipeline = files.operation(Files.blank).using(read=reader(files, name), tokens=ordinary_rows(files, name))
    if files.gguf and files.weights.tensors[name]["shape"][1] < NARROWEST_MODEL and pipeline(name) == 0:
        raise Unsupported("this GGUF's weights are a dummy that lets its tokenizer load")
    return claim(
        check,
        "not blank",
        pipeline,
        "rows that are not zero",
        [name],
        lambda _: (
            f"Most rows of {name} are zero: the file was never filled, or the weights were not loaded when "
            "it was saved. The model will write noise. Save or download it again."
        ),
        relation=is_.present,
    )


@file_rule("weights.trained", tokenizer=False)
def test_head_padding(files: ModelFiles, check: Check) -> None:
    """No rows of zeros pad the head."""
    weights = require_weights(files)
    name = weights.head or weights.embedding
    if not (name and files.generates and (rows := weights.rows(name))):
        return
    pipeline = files.operation(Files.zero).using(read=reader(files, name))
    # A blank matrix has a finding of its own.
    if len(pipeline([name, rows // 2, min(rows, rows // 2 + 8)])) < 8:
        claim(
            check,
            f"padding of {name}",
            pipeline,
            [],
            [[name, max(rows // 2, rows - 64), rows]]
            if pipeline([name, rows - 1, rows]) == [rows - 1]
            else [],
            lambda f: (
                f"The last rows of {name}, from {f.actual[0]}{' or before' * (f.actual[0] == f.input[1])}, "
                "are zero, so their logit is always 0. Wherever the real logits are all below that, the "
                "model emits one of these ids. Remove the rows, fill them with the mean of the others, or "
                "suppress the ids in generation."
            ),
            warn=True,
            show=_first_rows,
        )


@file_rule("weights.trained", gguf=False, tokenizer=False)
def test_adapter_trained(files: ModelFiles, check: Check) -> None:
    """An adapter's B matrices, which start as zeros, have left them."""
    names = [
        name
        for name in files.weights.tensors
        if "lora_b" in name.lower() and files.weights.tensors[name]["shape"][1:]
    ]
    if is_adapter(files) and names:
        pipeline = files.operation(Files.any_nonzero).using(
            read=files.operation(Files.rows, mlx=False).function
        )
        claim(
            check,
            "adapter was trained",
            pipeline,
            True,
            [[_start(files, name) for name in names[:: len(names) // 64 + 1]]],
            lambda _: (
                "The adapter's lora_B matrices are zero, as they are before training, so it changes nothing. "
                "It was saved too early or from a copy, or no gradient reached it."
            ),
        )
