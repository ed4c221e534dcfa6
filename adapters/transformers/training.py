"""The transformers tokenizer as trainers use it: padded batches, offsets and loss masks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.tokenizer import is_mistral_common

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from llm_conformance.adapters.values import LimitedChat, Masked, Messages, Padding


def is_fast_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Only fast tokenizers return offsets."""
    return not is_mistral_common(tokenizer) and tokenizer.is_fast


def with_attributes(
    tokenizer: PreTrainedTokenizerBase, attributes: dict[str, Any], pad: int | None, call: Any
) -> Any:
    """The result of `call()` while the tokenizer has these attributes. `pad` is a fallback pad id."""
    if pad is not None and not tokenizer.pad_token:
        attributes = attributes | {"pad_token": tokenizer.convert_ids_to_tokens(pad)}
    original = {name: getattr(tokenizer, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        return call()
    finally:
        for name, value in original.items():
            setattr(tokenizer, name, value)


def encode_with_padding_settings(
    tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int, encode: Any
) -> Any:
    sides = {"padding_side": batch["side"], "truncation_side": batch.get("truncate", "right")}
    padding = {
        "padding": "max_length" if "length" in batch else "longest",
        "max_length": batch.get("length"),
        "pad_to_multiple_of": batch.get("multiple"),
    }
    return with_attributes(tokenizer, sides, pad, lambda: encode(**padding, return_attention_mask=True))


def split_into_rows(encoded: Any) -> list[Any]:
    names = {"input_ids": "ids", "attention_mask": "mask", "special_tokens_mask": "special"}
    return [
        {names[key]: encoded[key][index] for key in names if key in encoded}
        for index in range(len(encoded["input_ids"]))
    ]


@operation(roles.Tokenizer.encode_padded)
def pad_and_truncate(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    flags = {"add_special_tokens": batch["special"], "truncation": "truncate" in batch}
    return split_into_rows(
        encode_with_padding_settings(
            tokenizer, batch, pad, lambda **padding: tokenizer(batch["texts"], **flags, **padding)
        )
    )


def encode_each_text(tokenizer: PreTrainedTokenizerBase, batch: Padding, **flags: Any) -> list[Any]:
    if "truncate" in batch:
        flags |= {"truncation": True, "max_length": batch["length"]}
    return [tokenizer(text, add_special_tokens=batch["special"], **flags) for text in batch["texts"]]


@operation(roles.Tokenizer.encode_padded, calls="tokenizer.pad")
def collate(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    """Like a data collator: encode each text separately, then batch them with `tokenizer.pad`."""
    return split_into_rows(
        encode_with_padding_settings(
            tokenizer,
            batch,
            pad,
            lambda **padding: tokenizer.pad(encode_each_text(tokenizer, batch), **padding),
        )
    )


@operation(
    roles.Tokenizer.encode_padded, calls="tokenizer.pad on arrays", marks_special=True, when=is_fast_tokenizer
)
def collate_arrays(tokenizer: PreTrainedTokenizerBase, batch: Padding, pad: int) -> list[Masked]:
    """Like a collator on a dataset of arrays, which has a special-tokens mask but no attention mask."""
    import numpy

    def encode(**padding: Any) -> Any:
        rows = encode_each_text(
            tokenizer, batch, return_special_tokens_mask=True, return_attention_mask=False
        )
        if "length" in batch and "truncate" not in batch:  # ragged rows do not fit an array
            return tokenizer.pad(rows, **padding)
        arrays = [{key: numpy.array(row[key], int) for key in row} for row in rows]
        return {key: array.tolist() for key, array in tokenizer.pad(arrays, **padding).items()}

    return split_into_rows(encode_with_padding_settings(tokenizer, batch, pad, encode))


@operation(roles.Tokenizer.encode_batch, calls="tokenizer(text_target=texts)", when=is_fast_tokenizer)
def encode_labels(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    return tokenizer(["a"] * len(texts), text_target=texts, add_special_tokens=False)["labels"]


@operation(roles.Tokenizer.offsets, when=is_fast_tokenizer)
def offset_mapping(tokenizer: PreTrainedTokenizerBase, text: str) -> list[list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return [[id, *encoded["offset_mapping"][index]] for index, id in enumerate(encoded["input_ids"])]


@operation(roles.Tokenizer.mask, when=is_fast_tokenizer)
def assistant_mask(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, template: str | None = None
) -> Masked:
    encoded = tokenizer.apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    return {"ids": encoded["input_ids"], "mask": encoded["assistant_masks"]}


@operation(
    roles.Tokenizer.truncated, calls="tokenizer.apply_chat_template(truncation=True)", when=is_fast_tokenizer
)
def truncated_chat(
    tokenizer: PreTrainedTokenizerBase, chat: LimitedChat, template: str | None = None
) -> Masked:
    import copy

    tokenizer = copy.copy(tokenizer)
    tokenizer.truncation_side = "right"
    encoded = tokenizer.apply_chat_template(
        chat["messages"],
        chat_template=template,
        truncation=True,
        max_length=chat["limit"],
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    return {"ids": encoded["input_ids"], "mask": encoded["assistant_masks"]}
