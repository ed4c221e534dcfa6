"""The tokenizer of transformers as trainers call it: for padded batches, offsets and masks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.tokenizer import is_mistral_common

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from llm_conformance.adapters.values import LimitedChat, Masked, Messages, Padding


def is_fast(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Only those have offsets."""
    return not is_mistral_common(tokenizer) and tokenizer.is_fast


def with_sides(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int, encode: Any) -> Any:
    settings = {"padding_side": batch["side"], "truncation_side": batch.get("truncate", "right")}
    settings |= {} if tokenizer.pad_token else {"pad_token": tokenizer.convert_ids_to_tokens(pad)}
    before = {name: getattr(tokenizer, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(tokenizer, name, value)
        return encode(
            padding="max_length" if "length" in batch else "longest",
            max_length=batch.get("length"),
            pad_to_multiple_of=batch.get("multiple"),
            return_attention_mask=True,
        )
    finally:
        for name, value in before.items():
            setattr(tokenizer, name, value)


def rows_of(out: Any) -> list[Any]:
    names = {"input_ids": "ids", "attention_mask": "mask", "special_tokens_mask": "special"}
    return [{names[key]: out[key][at] for key in names if key in out} for at in range(len(out["input_ids"]))]


@operation(roles.Tokenizer.encode_padded)
def pad_and_truncate(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    flags = {"add_special_tokens": batch["special"], "truncation": "truncate" in batch}
    return rows_of(
        with_sides(tokenizer, batch, pad, lambda **padding: tokenizer(batch["texts"], **flags, **padding))
    )


def each_alone(tokenizer: PreTrainedTokenizerBase, batch: Padding, **flags: Any) -> list[Any]:
    flags |= {"truncation": True, "max_length": batch["length"]} if "truncate" in batch else {}
    return [tokenizer(text, add_special_tokens=batch["special"], **flags) for text in batch["texts"]]


@operation(roles.Tokenizer.encode_padded, calls="tokenizer.pad")
def collate(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    """As a data collator does: each text is encoded alone, and `pad` then makes the batch."""
    return rows_of(
        with_sides(
            tokenizer, batch, pad, lambda **sides: tokenizer.pad(each_alone(tokenizer, batch), **sides)
        )
    )


@operation(roles.Tokenizer.encode_padded, calls="tokenizer.pad on arrays", marks_special=True, when=is_fast)
def collate_arrays(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    """From a dataset that holds arrays, with a mask of the special tokens and no attention mask."""
    import numpy

    def encode(**padding: Any) -> Any:
        rows = each_alone(tokenizer, batch, return_special_tokens_mask=True, return_attention_mask=False)
        if "length" in batch and "truncate" not in batch:  # rows may stay uneven, which no array holds
            return tokenizer.pad(rows, **padding)
        arrays = [{key: numpy.array(row[key], int) for key in row} for row in rows]
        return {key: array.tolist() for key, array in tokenizer.pad(arrays, **padding).items()}

    return rows_of(with_sides(tokenizer, batch, pad, encode))


@operation(roles.Tokenizer.encode_batch, calls="tokenizer(text_target=texts)", when=is_fast)
def encode_labels(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    return tokenizer(["a"] * len(texts), text_target=texts, add_special_tokens=False)["labels"]


@operation(roles.Tokenizer.offsets, when=is_fast)
def offset_mapping(tokenizer: PreTrainedTokenizerBase, text: str) -> list[list[int]]:
    out = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return [[id, *out["offset_mapping"][at]] for at, id in enumerate(out["input_ids"])]


@operation(roles.Tokenizer.mask, when=is_fast)
def assistant_mask(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, template: str | None = None
) -> Masked:
    out = tokenizer.apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    return {"ids": out["input_ids"], "mask": out["assistant_masks"]}


@operation(roles.Tokenizer.truncated, calls="tokenizer.apply_chat_template(truncation=True)", when=is_fast)
def truncated_chat(
    tokenizer: PreTrainedTokenizerBase, chat: LimitedChat, template: str | None = None
) -> Masked:
    import copy

    tokenizer = copy.copy(tokenizer)
    tokenizer.truncation_side = "right"
    out = tokenizer.apply_chat_template(
        chat["messages"],
        chat_template=template,
        truncation=True,
        max_length=chat["limit"],
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    return {"ids": out["input_ids"], "mask": out["assistant_masks"]}
