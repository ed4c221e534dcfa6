"""The entry points of a transformers tokenizer, called with many combinations of their arguments."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.tokenizer import folder_of_tokenizer
from llm_conformance.adapters.transformers.training import is_fast_tokenizer, with_attributes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from llm_conformance.adapters.values import ChatCall, EncodeCall

PADDING_ARGUMENTS = ("padding", "padding_side", "pad_to_multiple_of", "max_length", "return_tensors")
CLEAN_UP_ON = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}
TRUNCATION_ARGUMENTS = ("truncation", "stride", "return_overflowing_tokens")


def takes_padding_side(tokenizer: PreTrainedTokenizerBase) -> bool:
    return is_fast_tokenizer(tokenizer) and "padding_side" in inspect.signature(tokenizer.pad).parameters


def as_json(output: Any) -> Any:
    fields = dict(output) if isinstance(output, Mapping) else output
    values = fields.values() if isinstance(fields, dict) else [fields]
    plain = json.loads(json.dumps(fields, default=lambda array: array.tolist()))
    return {"arrays": plain} if all(hasattr(value, "tolist") for value in values) else plain


def call_with(tokenizer: PreTrainedTokenizerBase, method: Any, call: Any, pad: int, **attributes: Any) -> Any:
    arguments = dict(call)
    attributes["truncation_side"] = arguments.pop("truncation_side", "right")
    return as_json(with_attributes(tokenizer, attributes, pad, lambda: method(**arguments)))


@operation(roles.Tokenizer.encode_call, calls="tokenizer(text, ...)", when=takes_padding_side)
def call_tokenizer(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    return call_with(tokenizer, tokenizer, call, pad)


@operation(
    roles.Tokenizer.encode_call,
    calls="tokenizer(text, ...) with model_max_length and padding_side set",
    when=takes_padding_side,
)
def call_configured(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    arguments = dict(call)
    attributes = {"padding_side": arguments.pop("padding_side", "right")}
    if "truncation" in call or call.get("padding") == "max_length":
        attributes["model_max_length"] = arguments.pop("max_length")
    return call_with(tokenizer, tokenizer, arguments, pad, **attributes)


@operation(
    roles.Tokenizer.encode_call,
    calls="tokenizer(text_target=text, ...)",
    when=lambda tokenizer: takes_padding_side(tokenizer) and not hasattr(tokenizer, "tgt_lang"),
)
def call_on_targets(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    arguments = {f"{name}_target" if name.startswith("text") else name: call[name] for name in call}
    return call_with(tokenizer, tokenizer, arguments, pad)


@operation(
    roles.Tokenizer.encode_call,
    calls="tokenizer(pairs, tokenizer_kwargs=...)",
    when=lambda tokenizer: (
        takes_padding_side(tokenizer)
        and "tokenizer_kwargs" in inspect.signature(tokenizer.__call__).parameters
    ),
)
def call_on_zipped_pairs(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    arguments = dict(call)
    first = call["text"][0] if call.get("is_split_into_words") else call["text"]
    if "text_pair" in call and isinstance(first, list):
        arguments["text"] = list(zip(call["text"], arguments.pop("text_pair"), strict=True))
    arguments["tokenizer_kwargs"] = {name: arguments.pop(name) for name in call if name.startswith("return_")}
    return call_with(tokenizer, tokenizer, arguments, pad)


@operation(roles.Tokenizer.encode_call, calls="tokenizer.encode", ids_only=True, when=takes_padding_side)
def call_encode(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    return call_with(tokenizer, lambda **arguments: {"input_ids": tokenizer.encode(**arguments)}, call, pad)


@operation(
    roles.Tokenizer.encode_call,
    calls="tokenizer.tokenize",
    omits=(*PADDING_ARGUMENTS, *TRUNCATION_ARGUMENTS),
    ids_only=True,
    when=takes_padding_side,
)
def call_tokenize(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    flags = {name: call[name] for name in ("add_special_tokens", "is_split_into_words") if name in call}
    tokens = tokenizer.tokenize(call["text"], call.get("text_pair"), **flags)
    return {"input_ids": tokenizer.convert_tokens_to_ids(tokens)}


@operation(
    roles.Tokenizer.encode_call,
    calls="tokenizer.pad",
    omits=(*TRUNCATION_ARGUMENTS, "return_offsets_mapping", "return_length"),
    when=takes_padding_side,
)
def call_pad(tokenizer: PreTrainedTokenizerBase, call: EncodeCall, pad: int) -> dict[str, Any]:
    def encode_and_pad(return_attention_mask: bool, **arguments: Any) -> Any:
        padding = {"padding": False} | {
            name: arguments.pop(name) for name in call if name in PADDING_ARGUMENTS
        }
        encoded = tokenizer(**arguments, return_attention_mask=False)
        padded = tokenizer.pad(dict(encoded), return_attention_mask=return_attention_mask, **padding)
        # Unlike the tokenizer's other calls, `pad` returns a single row's arrays without a batch axis.
        return {name: row[None] if getattr(row, "ndim", 0) == 1 else row for name, row in padded.items()}

    return call_with(tokenizer, encode_and_pad, call, pad)


def files_name_bos_and_eos(tokenizer: PreTrainedTokenizerBase) -> bool:
    file = folder_of_tokenizer(tokenizer) / "tokenizer_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    return hasattr(tokenizer, "update_post_processor") and all(map(config.get, ("bos_token", "eos_token")))


@operation(
    roles.Tokenizer.encode,
    calls="tokenizer.encode with add_bos_token and add_eos_token set",
    parses=True,
    adds="both",
    when=files_name_bos_and_eos,
)
def encode_with_bos_and_eos(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    backend = tokenizer.backend_tokenizer
    original = tokenizer.add_bos_token, tokenizer.add_eos_token, backend.post_processor
    try:
        tokenizer.add_bos_token = tokenizer.add_eos_token = True
        return tokenizer.encode(text)
    finally:
        tokenizer.add_bos_token, tokenizer.add_eos_token, backend.post_processor = original


@operation(
    roles.Tokenizer.decode_batch, calls="tokenizer.decode on an array or an int", when=is_fast_tokenizer
)
def decode_arrays(tokenizer: PreTrainedTokenizerBase, rows: list[list[int]]) -> list[str]:
    import numpy

    return [tokenizer.decode(ids[0] if len(ids) == 1 else numpy.array(ids, int)) for ids in rows]


def can_turn_on_clean_up(tokenizer: PreTrainedTokenizerBase) -> bool:
    return (
        is_fast_tokenizer(tokenizer)
        and all(hasattr(tokenizer, name) for name in CLEAN_UP_ON)
        and not tokenizer.clean_up_tokenization_spaces
    )


def decode_with_clean_up_on(
    tokenizer: PreTrainedTokenizerBase, rows: list[list[int]], **arguments: Any
) -> list[str]:
    return with_attributes(tokenizer, CLEAN_UP_ON, None, lambda: tokenizer.batch_decode(rows, **arguments))


@operation(
    roles.Tokenizer.decode_batch,
    calls="tokenizer.batch_decode(clean_up_tokenization_spaces=False)",
    when=can_turn_on_clean_up,
)
def decode_overriding_clean_up(tokenizer: PreTrainedTokenizerBase, rows: list[list[int]]) -> list[str]:
    return decode_with_clean_up_on(tokenizer, rows, clean_up_tokenization_spaces=False)


@operation(
    roles.Tokenizer.decode_cleaned,
    calls="tokenizer.batch_decode with clean_up_tokenization_spaces set",
    when=can_turn_on_clean_up,
)
def decode_cleaning_up(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return decode_with_clean_up_on(tokenizer, [ids])[0]


@operation(roles.Tokenizer.decode_tokens, calls="tokenizer.convert_ids_to_tokens", when=is_fast_tokenizer)
def join_tokens(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.convert_tokens_to_string([tokenizer.convert_ids_to_tokens(id) for id in ids])


@operation(
    roles.Tokenizer.decode_tokens, calls="tokenizer.convert_ids_to_tokens", skips=True, when=is_fast_tokenizer
)
def join_tokens_skipping(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True))


def takes_all_chat_arguments(tokenizer: PreTrainedTokenizerBase) -> bool:
    """`sanitize_control_tokens` is the newest of them."""
    method = getattr(tokenizer, "apply_chat_template", len)
    return is_fast_tokenizer(tokenizer) and "sanitize_control_tokens" in inspect.signature(method).parameters


@operation(roles.Tokenizer.chat_call, calls="tokenizer.apply_chat_template", when=takes_all_chat_arguments)
def call_template(tokenizer: PreTrainedTokenizerBase, call: ChatCall, template: str, pad: int) -> Any:
    return call_with(tokenizer, tokenizer.apply_chat_template, call | {"chat_template": template}, pad)


@operation(
    roles.Tokenizer.chat_call,
    calls="tokenizer.apply_chat_template with named templates",
    when=takes_all_chat_arguments,
)
def call_named_template(tokenizer: PreTrainedTokenizerBase, call: ChatCall, template: str, pad: int) -> Any:
    """A template for documents is chosen by its name, and the other two by whether there are tools."""
    templates = dict.fromkeys(["default", "tool_use", "rag"], "The wrong template")
    if "documents" in call:
        templates["rag"], call = template, call | {"chat_template": "rag"}
    else:
        templates["tool_use" if "tools" in call else "default"] = template
    return call_with(tokenizer, tokenizer.apply_chat_template, call, pad, chat_template=templates)


def python_function(name: str, description: str) -> Any:
    def function() -> None:
        pass

    function.__name__, function.__doc__ = name, description
    return function


@operation(
    roles.Tokenizer.chat_call,
    calls="tokenizer.apply_chat_template with Python functions as tools",
    when=takes_all_chat_arguments,
)
def call_with_functions(tokenizer: PreTrainedTokenizerBase, call: ChatCall, template: str, pad: int) -> Any:
    functions = [python_function(**tool["function"]) for tool in call.get("tools", [])]
    return call_template(tokenizer, call | {"tools": functions or None}, template, pad)
