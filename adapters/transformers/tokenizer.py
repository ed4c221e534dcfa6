"""AutoTokenizer, its streamers and its chat templates."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from llm_conformance.adapters.values import (
        Conversation,
        Messages,
    )
    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model


def tokenizer_folder(model: Model) -> Asset:
    """The model's folder, if AutoTokenizer can be expected to load it."""
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    if model.folder is None:
        raise Unsupported("this runtime needs the model's Hugging Face files")
    if "AutoTokenizer" in (model.tokenizer_config.get("auto_map") or {}):
        raise Unsupported("the tokenizer needs the model's custom code, which is never run")
    if not (model.file("tokenizer.json") or model.tokenizer_config or model.config):
        raise Unsupported("none of the model's files identifies its tokenizer class")
    vocabulary_of(model)  # raises if the tokenizer file is unreadable, which is not the runtime's fault
    return model.folder


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    return Load(
        load_saved_copy if reloaded else load_tokenizer, {"folder": tokenizer_folder(model)}, theirs=True
    )


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_saved_copy(folder: Path) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(folder)
    tokenizer(
        ["Hello", "Hello again, and again"], truncation=True, max_length=4, padding=bool(tokenizer.pad_token)
    )
    with tempfile.TemporaryDirectory() as saved_folder:
        tokenizer.save_pretrained(saved_folder)
        if is_mistral_common(tokenizer):  # AutoTokenizer chooses this class from config.json
            shutil.copy(folder / "config.json", saved_folder)
        return load_tokenizer(Path(saved_folder))


def is_mistral_common(tokenizer: PreTrainedTokenizerBase) -> bool:
    """The class for tekken.json. As documented, it never parses special tokens and uses no chat template."""
    return type(getattr(tokenizer, "_tokenizer", None) or tokenizer).__name__.startswith("MistralCommon")


def parses_special_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    return not is_mistral_common(tokenizer)


def has_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template) and not is_mistral_common(tokenizer)


def files_have_template(model: Model) -> bool:
    """Whether a template is saved where a tokenizer reads it. Only processors read chat_template.json."""
    saved = any(not location.startswith("chat_template.json") for location in model.templates)
    return saved and not model.file("tekken.json")


@operation(roles.Tokenizer.encode, parses=True)
def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


@operation(roles.Tokenizer.encode, calls="tokenizer.tokenize", parses=True)
def tokenize_and_convert(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))


@operation(roles.Tokenizer.encode, when=parses_special_tokens)
def encode_unparsed(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]


@operation(roles.Tokenizer.encode, parses=True, adds="declared", default=True)
def encode_by_default(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text)["input_ids"]


@operation(roles.Tokenizer.encode, when=is_mistral_common, replaces=encode)
def encode_as_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


@operation(
    roles.Tokenizer.encode, calls="tokenizer.tokenize", when=is_mistral_common, replaces=tokenize_and_convert
)
def tokenize_as_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))


@operation(
    roles.Tokenizer.encode, adds="declared", default=True, when=is_mistral_common, replaces=encode_by_default
)
def frame_as_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Adds BOS and EOS as the model's files declare, but treats special tokens in the text as plain text."""
    return tokenizer.encode(text)


@operation(roles.Tokenizer.encode_batch)
def encode_batch(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


@operation(
    roles.Tokenizer.encode_batch,
    when=lambda tokenizer: tokenizer.pad_token,
    expected=lambda model: model.token("pad"),
)
def encode_padded_batch(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_attention_mask=True)
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [[id for id, attended in zip(ids, mask, strict=True) if attended] for ids, mask in rows]


@operation(roles.Tokenizer.decode, default=True)
def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.decode, skips=True)
def decode_skipping(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True)


@operation(roles.Tokenizer.decode_batch)
def batch_decode(tokenizer: PreTrainedTokenizerBase, rows: list[list[int]]) -> list[str]:
    return tokenizer.batch_decode(rows)


@operation(roles.Tokenizer.decode_batch, skips=True)
def batch_decode_skipping(tokenizer: PreTrainedTokenizerBase, rows: list[list[int]]) -> list[str]:
    return tokenizer.batch_decode(rows, skip_special_tokens=True)


@operation(roles.Tokenizer.stream, calls="TextIteratorStreamer", slow=True)
def text_streamer(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    import numpy
    from transformers import TextIteratorStreamer

    streamer = TextIteratorStreamer(tokenizer)
    for id in ids:
        streamer.put(numpy.array([id]))
    streamer.end()
    return "".join(streamer)


@operation(roles.Tokenizer.special_id)
def token_to_id(tokenizer: PreTrainedTokenizerBase, name: str) -> int | None:
    return tokenizer.convert_tokens_to_ids(name)


@operation(roles.Tokenizer.pad_id, reads_config=True)
def pad_token_id(tokenizer: PreTrainedTokenizerBase, _: object) -> int | None:
    return tokenizer.pad_token_id


def folder_of_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Path:
    return tokenizer._tokenizer_path.parent if is_mistral_common(tokenizer) else Path(tokenizer.name_or_path)


def has_config(tokenizer: PreTrainedTokenizerBase) -> bool:
    return any(
        (folder_of_tokenizer(tokenizer) / name).exists() for name in ("generation_config.json", "config.json")
    )


@operation(
    roles.Tokenizer.stops_on, calls="generation_config.eos_token_id", reads_config=True, when=has_config
)
def generation_stops_on(tokenizer: PreTrainedTokenizerBase, id: int) -> bool:
    from transformers import AutoConfig, GenerationConfig

    folder = folder_of_tokenizer(tokenizer)
    if (folder / "generation_config.json").exists():
        stops = GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        stops = GenerationConfig.from_model_config(config).eos_token_id
    return id in (stops if isinstance(stops, list) else [stops])


@operation(roles.Tokenizer.render, when=has_template, expected=files_have_template)
def render_chat(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> str:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@operation(roles.Tokenizer.render_given, when=parses_special_tokens)
def render_template(tokenizer: PreTrainedTokenizerBase, messages: Messages, template: str) -> Any:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except TemplateError as error:
        return {"refused": str(error)}


@operation(roles.Tokenizer.chat, when=has_template, expected=files_have_template)
def apply_chat_template(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


@operation(roles.Tokenizer.conversation, when=has_template, expected=files_have_template)
def render_with_tools(tokenizer: PreTrainedTokenizerBase, chat: Conversation) -> str:
    return tokenizer.apply_chat_template(
        chat["messages"], tools=chat["tools"], add_generation_prompt=True, tokenize=False, **chat["switches"]
    )


@operation(roles.Tokenizer.prefill, when=has_template, expected=files_have_template)
def continue_final_message(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> str:
    return tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
