"""Reference results for a tokenizer's arguments, built from its plain calls.

These run in workers and in repro scripts. The names and parameters of the functions that take `loaded` are
part of stored pipeline names.
"""

from __future__ import annotations

from typing import Any

Token = dict[str, Any]  # one position's value in each field of the output

ARGUMENT_BY_FIELD = {
    "attention_mask": "return_attention_mask",
    "token_type_ids": "return_token_type_ids",
    "special_tokens_mask": "return_special_tokens_mask",
    "offset_mapping": "return_offsets_mapping",
    "assistant_masks": "return_assistant_tokens_mask",
}
TEMPLATE_INPUTS = ("tools", "documents", "preamble", "add_generation_prompt", "continue_final_message")


def is_batch(call: dict[str, Any]) -> bool:
    text = call["text"][0] if call.get("is_split_into_words") else call["text"]
    return isinstance(text, list)


def token(id: int, **fields: Any) -> Token:
    defaults = {"attention_mask": 1, "token_type_ids": 0, "special_tokens_mask": 0, "assistant_masks": 0}
    return {"input_ids": id, "offset_mapping": [0, 0], **defaults, **fields}


def windows(tokens: list[Token], size: int, stride: int, side: str) -> list[list[Token]]:
    """What truncation keeps, followed by the overflow. Neighbouring windows share `stride` tokens."""
    if side == "left":
        return [window[::-1] for window in windows(tokens[::-1], size, stride, "right")]
    return [tokens[start : start + size] for start in range(0, max(1, len(tokens) - stride), size - stride)]


def padded_fields(rows: list[list[Token]], call: dict[str, Any], pad: int) -> dict[str, Any]:
    """Pads the rows, and returns the fields that `call` asks for."""
    if "padding" in call:
        width = call["max_length"] if call["padding"] == "max_length" else max(map(len, rows))
        width += -width % call.get("pad_to_multiple_of", 1)
        filler = [token(pad, attention_mask=0, special_tokens_mask=1)]
        if call["padding_side"] == "left":
            rows = [filler * (width - len(row)) + row for row in rows]
        else:
            rows = [row + filler * (width - len(row)) for row in rows]
    names = ["input_ids", *(name for name, argument in ARGUMENT_BY_FIELD.items() if call.get(argument))]
    return {name: [[each[name] for each in row] for row in rows] for name in names}


def layout(plain: dict[str, Any], texts: list[list[int]]) -> list[Any]:
    """The special tokens of a plain call's output, with each text's token type in place of that text.

    Empty if the output does not have these texts in this order.
    """
    ids, parts, index, remaining = plain["input_ids"], list[Any](), 0, list(texts)
    types = plain.get("token_type_ids", [0] * len(ids))
    while index < len(ids):
        if remaining and ids[index : index + len(remaining[0])] == remaining[0]:
            parts.append(types[index])
            index += len(remaining.pop(0))
        else:
            parts.append(token(ids[index], token_type_ids=types[index], special_tokens_mask=1))
            index += 1
    return [] if remaining else parts


def encode_by_hand(
    loaded: Any, call: dict[str, Any], plain: Any, offsets: Any, pad: int, ids_only: bool = False
) -> Any:
    """Encode each text alone with `offsets`, and add the special tokens that `plain` adds to one letter.

    Truncation shortens only the last text of a pair, so the first must be short.
    """

    def tokens_of(text: Any) -> list[Token]:
        words = text if isinstance(text, list) else [text]
        return [token(id, offset_mapping=span) for word in words for id, *span in offsets(loaded, word)]

    letters = {name: letter for name, letter in (("text", "a"), ("text_pair", "b")) if name in call}
    flags = {"add_special_tokens": call["add_special_tokens"], "return_token_type_ids": True}
    letter_ids = [[each["input_ids"] for each in tokens_of(letter)] for letter in letters.values()]
    if not (parts := layout(plain(loaded, letters | flags, pad), letter_ids)):
        return "the ids of each text, in order"

    def joined(texts: list[list[Token]]) -> list[Token]:
        row, remaining = list[Token](), iter(texts)
        for part in parts:
            row += (
                [part]
                if isinstance(part, dict)
                else [each | {"token_type_ids": part} for each in next(remaining)]
            )
        return row

    rows, samples, overflows = [], [], call.get("return_overflowing_tokens")
    for index in range(len(call["text"]) if is_batch(call) else 1):
        *first, last = [tokens_of(call[name][index] if is_batch(call) else call[name]) for name in letters]
        kept = [last]
        if "truncation" in call or ("max_length" in call and "padding" not in call):
            size = call["max_length"] - len(joined([*first, []]))
            kept = windows(last, size, call.get("stride", 0), call["truncation_side"])
        for window in kept if overflows else kept[:1]:
            rows.append(joined([*first, window]))
            samples.append(index)
    fields = padded_fields(rows, call, pad)
    if call.get("return_length"):
        fields["length"] = list(map(len, fields["input_ids"]))
    if overflows:
        fields["overflow_to_sample_mapping"] = samples
    if ids_only:
        fields = {"input_ids": fields["input_ids"]}
    if "return_tensors" in call:
        return {"arrays": fields}
    return fields if is_batch(call) or overflows else {name: rows[0] for name, rows in fields.items()}


def chats_by_hand(loaded: Any, call: dict[str, Any], plain: Any, bare: Any, template: str, pad: int) -> Any:
    """Render each chat alone with `plain`, encode it with `bare`, then truncate and pad it."""
    batched, rows = isinstance(call["conversation"][0], list), []
    for chat in call["conversation"] if batched else [call["conversation"]]:
        alone = {"conversation": chat} | {name: call[name] for name in TEMPLATE_INPUTS if name in call}
        ids = bare(loaded, plain(loaded, alone | {"tokenize": False}, template, pad))
        mask = dict[int, int]()
        if call.get("return_assistant_tokens_mask"):
            masked = plain(loaded, alone | {"return_assistant_tokens_mask": True}, template, pad)
            mask.update(enumerate(masked.get("assistant_masks", [])))
        row = [token(id, assistant_masks=mask.get(index, 0)) for index, id in enumerate(ids)]
        rows.append(
            windows(row, call["max_length"], 0, call["truncation_side"])[0] if call.get("truncation") else row
        )
    fields = padded_fields(rows, call | call.get("tokenizer_kwargs", {}), pad)
    if not (batched or "return_tensors" in call):
        fields = {name: rows[0] for name, rows in fields.items()}
    output = fields if call.get("return_dict", True) else fields["input_ids"]
    return {"arrays": output} if "return_tensors" in call else output
