"""The names and shapes of a model's tensors against its base's."""

import re
from collections.abc import Callable
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.weights import OTHER_TOWERS
from llm_conformance.harness.api import Failure, Sweep
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.base.tensor_names import (
    LORA,
    PACKING,
    adapted,
    counterparts,
    plain_name,
    require_both,
)
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import claim
from llm_conformance.suites.shared.files.steps import renamed
from llm_conformance.suites.shared.files.stored import is_adapter, is_mlx_packed


@base_rule("base.weights")
def test_tensors(pair: Comparison) -> None:
    """Tensors have the base's names and shapes, but for the rows of new tokens."""
    files, base = pair.files, pair.base
    require_both(pair)
    if base.gguf and not files.gguf:
        raise Unsupported("a folder's tensors are not held against a GGUF's; give the base's folder")
    if is_adapter(files):
        _claim_adapter(pair)
        return
    names, matrices = counterparts(files, base), (base.weights.embedding, base.weights.head)
    stored = files.weights.tensors
    shape = files.operation(Files.shape).after(renamed, names={a: b for a, b in names.items() if a != b})

    def explain(f: Failure) -> str:
        if f.actual is None:
            return (
                f"The base has {f.input}, and this model has no {names[f.input]}. Runtimes will refuse it, "
                "or draw the tensor at random. It was left out or renamed when the model was merged or "
                "saved."
            )
        return (
            f"{names[f.input]} has the shape {f.actual}, and the base's is {f.expected}. Is this the right "
            "base?"
        )

    def is_packed(name: str) -> bool:
        module = names[name].rpartition(".")[0]
        return names[name] in stored and any(f"{module}.{part}" in stored for part in PACKING)

    def is_mlx(name: str) -> bool:
        return names[name] in stored and is_mlx_packed(files, names[name])

    packed_base = any(name.endswith(PACKING) for name in base.weights.tensors)
    others = [name for name in names if name not in matrices]
    groups: dict[str, tuple[list[str], Callable[[Any, Any], bool]]] = {
        "tensors": ([name for name in others if not (is_packed(name) or packed_base)], is_.same_sizes),
        "quantized tensors": ([name for name in others if is_mlx(name) and not packed_base], is_.same_rows),
        "packed tensors": (
            [name for name in others if packed_base or (is_packed(name) and not is_mlx(name))],
            is_.present,
        ),
        "embedding and head": (
            [name for name in names if name in matrices],
            is_.present
            if packed_base or any(is_packed(name) for name in names if name in matrices)
            else is_.same_width,
        ),
    }
    for label, (group, relation) in groups.items():
        source, expected = Sweep(group.copy), base.operation(Files.shape)
        claim(
            pair.check,
            f"{label}{' of the GGUF' * files.gguf}",
            shape,
            expected,
            source,
            explain,
            relation=relation,
        )
    _claim_rows(pair)
    if any(map(OTHER_TOWERS.search, base.weights.tensors)) and not any(map(OTHER_TOWERS.search, stored)):
        pair.say("only the language model's tensors are here.")


def _claim_rows(pair: Comparison) -> None:
    files, base = pair.files, pair.base
    rows, before = files.weights.rows(files.weights.embedding), base.weights.rows(base.weights.embedding)
    if not (rows and before) or rows == before:
        return
    pair.say(f"the embedding has {rows:,} rows, and had {before:,}.")
    claim(
        pair.check,
        f"rows{' of the GGUF' * files.gguf}",
        files.operation(Files.shape),
        [min(before, base.vocabulary.size)],  # rows past the last token may go
        [files.weights.embedding],
        lambda f: (
            f"{f.input} has {rows:,} rows, and the base has tokens up to {f.expected[0] - 1:,}. Some are "
            "lost."
        ),
        relation=is_.as_many_rows,
    )


def _claim_adapter(pair: Comparison) -> None:
    """Each LoRA matrix fits a tensor of the base."""
    files, base = pair.files, pair.base
    if files.gguf or any(name.endswith(PACKING) for name in base.weights.tensors):
        raise Unsupported("an adapter is held against a base that is not quantized, and both as safetensors")
    by_plain_name = {plain_name(name): name for name in base.weights.tensors}
    matrices = [
        name
        for name, tensor in files.weights.tensors.items()
        if LORA.search(name) and len(tensor["shape"]) == 2
    ]
    # Experts are stacked otherwise in memory than on disk, and a tied head is not stored.
    matrices = [name for name in matrices if not re.search(r"expert|switch_mlp|lm_head|embed", name)]
    targets = {name: by_plain_name.get(adapted(name), adapted(name)) for name in matrices}

    def explain(f: Failure) -> str:
        if f.expected is None:
            return (
                f"The adapter has {f.input}, and the base no {targets[f.input]}. Loaders skip it, so it "
                "does nothing."
            )
        return (
            f"{f.input} has the shape {f.actual}, which does not fit the base's {f.expected}. Is this the "
            "right base?"
        )

    expected = base.operation(Files.shape).after(renamed, names=targets)
    claim(
        pair.check,
        "adapter's tensors",
        files.operation(Files.shape),
        expected,
        Sweep(matrices.copy),
        explain,
        relation=is_.adapts,
    )
