"""Checks that a fine-tune has trained the tokens that it relies on and that its base model never trained."""

import re
from dataclasses import replace

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats.lora import peft_target_tensor_name, strip_model_prefix
from llm_conformance.harness.api import Sweep
from llm_conformance.suites.base.comparison import (
    Comparison,
    base_rule,
    skip_unless_model_and_base_have_weights,
)
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.used_rows import (
    ROW_LOOKS_RANDOMLY_INITIALIZED,
    UsedTokenRows,
    claim_token_rows_are_trained,
    describe_untrained_row,
    find_embedding_rows_model_uses,
    sample_unused_token_ids,
    untrained_row_detector,
)
from llm_conformance.suites.shared.files.weights import is_peft_adapter, tensor_row_reader

# As a fraction of the median distance from the mean row. In SmolLM2's base model, the rows of the chat tokens
# are 0.02 and 0.03 away from an unused token's row, and the next closest token is 0.35 away.
MAX_DISTANCE_FROM_UNUSED_ROW = 0.05
TRAIN_EMBEDDINGS_ADVICE = (
    "Train the embedding and the LM head too (with LoRA, list them in modules_to_save), or use tokens that "
    "the base model knows."
)


@base_rule("base.weights")
def test_fine_tune_trained_its_tokens(pair: Comparison) -> None:
    """Tokens that the chat template uses, and that the base model never trained, now have trained rows."""
    files, base = pair.files, pair.base
    skip_unless_model_and_base_have_weights(pair)
    for rows in find_embedding_rows_model_uses(
        _model_or_base_with_tokenizer(pair), base if is_peft_adapter(files) else files
    ):
        is_head = rows.tensor_name not in (files.weights.embedding, base.weights.embedding)
        base_name = base.weights.head if is_head and base.weights.head else base.weights.embedding
        if not (base_name and (base_row_count := base.weights.rows(base_name))):
            continue
        new_ids = {id for id in rows.used_ids if id >= base_row_count}
        untrained = _untrained_rows_in_base(pair, rows, base_name)
        if is_peft_adapter(files):
            _claim_lora_trains_token_rows(pair, rows, new_ids, untrained)
            continue
        claim_token_rows_are_trained(
            files, pair.check, replace(rows, used_ids=new_ids, added_token_ids_never_used=set())
        )
        _claim_fine_tune_changed_token_rows(pair, rows, rows.tensor_name, base_name, untrained)


def _model_or_base_with_tokenizer(pair: Comparison) -> ModelFiles:
    return pair.files if pair.has_tokenizer else pair.base


def _ids_unused_in_base(pair: Comparison, rows: UsedTokenRows, name: str) -> list[int]:
    """Tokens that never occur in training end up with nearly equal rows, whether or not they are reserved."""
    base = pair.base
    row_count, used = base.weights.rows(name) or 0, {*base.added_token_ids_in_prompts, *base.stop_ids}
    unused = [id for id in base.vocabulary.added if id not in used and id < row_count]
    return sorted({*sample_unused_token_ids(base, name, rows.used_ids), *unused[:16], *unused[-16:]})


def _untrained_rows_in_base(pair: Comparison, rows: UsedTokenRows, name: str) -> dict[int, str]:
    """Maps each used id whose row looks untrained in the base model to the state of that row."""
    base = pair.base
    row_count = base.weights.rows(name) or 0
    read_state = untrained_row_detector(base, name, _ids_unused_in_base(pair, rows, name)).using(
        alike=MAX_DISTANCE_FROM_UNUSED_ROW
    )
    states = {
        id: base.read(read_state, id) for id in rows.used_ids_most_important_first if 0 <= id < row_count
    }
    return {id: state for id, state in states.items() if state != "trained"}


def _untrained_row_is_only_a_warning(id: int, rows: UsedTokenRows, untrained: dict[int, str]) -> bool:
    return id not in rows.ids_needed_by_every_chat or untrained[id] == ROW_LOOKS_RANDOMLY_INITIALIZED


def _claim_fine_tune_changed_token_rows(
    pair: Comparison, rows: UsedTokenRows, name: str, base_name: str, untrained: dict[int, str]
) -> None:
    files, base = pair.files, pair.base
    if files.weights.tensors[name]["shape"][0] <= max(untrained, default=0):
        return  # the claim about the number of rows reports this
    describe_token = _model_or_base_with_tokenizer(pair).describe_token
    row_has_changed = files.operation(Files.moved).using(
        name=name,
        read=tensor_row_reader(files, name),
        base=base.model.folder or base.model.gguf,
        base_name=base_name,
        read_base=tensor_row_reader(base, base_name),
    )
    passed = claim(
        pair.check,
        f"moved rows of {name}",
        row_has_changed,
        True,
        Sweep(lambda: list(untrained)),
        lambda failure: (
            f"The model relies on {describe_token(failure.input)}, which neither the base model nor the "
            f"fine-tune has trained. In the base model its row in {base_name} is "
            f"{describe_untrained_row(untrained[failure.input])}, and fine-tuning left it unchanged. "
            f"{TRAIN_EMBEDDINGS_ADVICE}"
        ),
        warn=lambda failure: _untrained_row_is_only_a_warning(failure.input, rows, untrained),
    )
    if not (passed and untrained and pair.has_tokenizer):
        return
    row_count = files.weights.rows(name) or 0
    unused_ids = [id for id in _ids_unused_in_base(pair, rows, base_name) if id < row_count]
    passed = claim(
        pair.check,
        f"trained rows of {name}",
        untrained_row_detector(files, name, unused_ids),
        "trained",
        Sweep(lambda: list(untrained)),
        lambda failure: (
            f"The model relies on {describe_token(failure.input)}, which the base model never trained and "
            f"the fine-tune barely trained. Its row in {name} has changed, but is still "
            f"{describe_untrained_row(failure.actual)}, so very few training examples contained it. "
            f"{TRAIN_EMBEDDINGS_ADVICE}"
        ),
        warn=True,
    )
    if passed:
        examples = ", ".join(map(describe_token, list(untrained)[:5]))
        pair.note_difference_from_base(f"the rows of {examples} in {name} have been trained.")


def _claim_lora_trains_token_rows(
    pair: Comparison, rows: UsedTokenRows, new_ids: set[int], untrained: dict[int, str]
) -> None:
    files, target = pair.files, strip_model_prefix(rows.tensor_name)
    ids_to_train = [id for id in rows.used_ids_most_important_first if id in new_ids or id in untrained]
    tensors = [name for name in files.weights.tensors if peft_target_tensor_name(name) == target]
    # PEFT saves a resized matrix in full, even if it was frozen. Any additional tensor is a trainable one.
    if len(tensors) == 1 and tensors[0].endswith(".weight") and files.weights.rows(tensors[0]):
        _claim_fine_tune_changed_token_rows(pair, rows, tensors[0], rows.tensor_name, untrained)
        if pair.has_tokenizer:
            new_rows = replace(
                rows, tensor_name=tensors[0], used_ids=new_ids, added_token_ids_never_used=set()
            )
            claim_token_rows_are_trained(files, pair.check, new_rows)
    elif ids_to_train:
        id, module = ids_to_train[0], target.removesuffix(".weight")
        if id in untrained:
            in_base = (
                f"The base model never trained it: its row there is {describe_untrained_row(untrained[id])}."
            )
        else:
            in_base = "The base model has no row for it."
        claim(
            pair.check,
            f"adapted rows of {rows.tensor_name}",
            files.operation(Files.names),
            "a tensor that changes those rows",
            [re.escape(module)],
            lambda _: (
                f"The model relies on {_model_or_base_with_tokenizer(pair).describe_token(id)}, but the "
                f"adapter does not train {module}. {in_base} {TRAIN_EMBEDDINGS_ADVICE}"
            ),
            relation=relations.is_truthy,
            warn=not new_ids and _untrained_row_is_only_a_warning(id, rows, untrained),
        )
