"""torchtune's tokenizers. It has one class per family, and only Qwen's parses special tokens in text."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.builtin_tokens import require_standard_tokens, standard_rank_file

if TYPE_CHECKING:
    from torchtune.modules.transforms.tokenizers import ModelTokenizer

    from llm_conformance.adapters.values import (
        Conversation,
        LimitedChat,
        Masked,
        Messages,
    )
    from llm_conformance.fixtures.model import Model

DOCUMENTED_REFUSALS = ["System prompts are not supported in MistralChatTemplate"]


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.tokenizer_files import load_sentencepiece_processor, sentencepiece_file
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    if ranks := standard_rank_file(model, "llama3"):
        return Load(load_llama3, {"ranks": ranks})
    if model.model_type == "phi3" and (file := sentencepiece_file(model)):
        require_standard_tokens(model, "phi3")
        return Load(load_phi3, {"file": file}, theirs=True)
    vocabulary = vocabulary_of(model)
    if model.model_type in ("mistral", "mixtral") and (file := sentencepiece_file(model)):
        if max(vocabulary.size, vocabulary.rows) > len(load_sentencepiece_processor(model)):
            raise Unsupported(
                "this runtime reads only tokenizer.model, but the model has token ids beyond it"
            )
        return Load(load_mistral, {"file": file}, theirs=True)
    vocab, merges = model.file("vocab.json"), model.file("merges.txt")
    if vocab and merges and vocabulary.ids.get("<|im_end|>") == 151645:
        require_standard_tokens(model, "qwen2")
        load = load_qwen2_5 if "<tool_call>" in vocabulary.ids else load_qwen2
        return Load(load, {"vocab": vocab, "merges": merges}, theirs=True)
    raise Unsupported("torchtune is tested only with the Llama 3, Phi-3, Mistral and Qwen 2 tokenizers")


def load_llama3(ranks: Path) -> ModelTokenizer:
    from torchtune.models.llama3 import llama3_tokenizer

    return llama3_tokenizer(str(ranks))


def load_phi3(file: Path) -> ModelTokenizer:
    from torchtune.models.phi3 import phi3_mini_tokenizer

    return phi3_mini_tokenizer(str(file))


def load_mistral(file: Path) -> ModelTokenizer:
    from torchtune.models.mistral import mistral_tokenizer

    return mistral_tokenizer(str(file))


def load_qwen2(vocab: Path, merges: Path) -> ModelTokenizer:
    from torchtune.models.qwen2 import qwen2_tokenizer

    return qwen2_tokenizer(str(vocab), str(merges))


def load_qwen2_5(vocab: Path, merges: Path) -> ModelTokenizer:
    from torchtune.models.qwen2_5 import qwen2_5_tokenizer

    return qwen2_5_tokenizer(str(vocab), str(merges))


def is_qwen(tokenizer: ModelTokenizer) -> bool:
    return type(tokenizer).__name__.startswith("Qwen")


def is_not_qwen(tokenizer: ModelTokenizer) -> bool:
    return not is_qwen(tokenizer)


def has_special_token_table(tokenizer: ModelTokenizer) -> bool:
    """Mistral's tokenizer has no such table, and its `decode` always skips special tokens."""
    return type(tokenizer).__name__ != "MistralTokenizer"


def is_llama3(tokenizer: ModelTokenizer) -> bool:
    return hasattr(tokenizer, "tt_model")


@operation(roles.Tokenizer.encode)
def encode(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=False, add_eos=False)


@operation(roles.Tokenizer.encode, parses=True, when=is_qwen, replaces=encode)
def encode_parsing(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=False, add_eos=False)


@operation(roles.Tokenizer.encode, adds="bos", when=is_not_qwen)
def encode_with_bos(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=True, add_eos=False)


@operation(roles.Tokenizer.encode, adds="both", default=True)
def encode_by_default(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)


@operation(
    roles.Tokenizer.encode, parses=True, adds="eos", default=True, when=is_qwen, replaces=encode_by_default
)
def encode_with_eos(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)


@operation(roles.Tokenizer.decode, when=has_special_token_table)
def decode(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False)


@operation(roles.Tokenizer.decode, when=is_llama3, replaces=decode)
def decode_past_eos(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=False)


@operation(roles.Tokenizer.decode, when=is_llama3, skips=True)
def decode_skipping(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=True)


@operation(roles.Tokenizer.decode, skips=True, default=True, ends_at_eos=True)
def decode_by_default(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    """Decodes with the default arguments."""
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.decode, skips=True, when=is_qwen, replaces=decode_by_default)
def decode_without_special(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True)


@operation(roles.Tokenizer.decode, default=True, when=is_qwen, replaces=decode)
def decode_with_special(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.special_id, calls="tokenizer.special_tokens", when=has_special_token_table)
def special_id(tokenizer: ModelTokenizer, name: str) -> int | None:
    if name not in tokenizer.special_tokens:
        raise NotImplementedError(f"special-token-lookup: {name} is not in tokenizer.special_tokens")
    return tokenizer.special_tokens[name]


@operation(roles.Tokenizer.size, calls="tokenizer.vocab_size", when=is_not_qwen)
def vocab_size(tokenizer: ModelTokenizer, _: object) -> int:
    return tokenizer.vocab_size


@operation(roles.Tokenizer.size, calls="tokenizer.base_vocab_size", when=is_llama3)
def base_vocab_size(tokenizer: ModelTokenizer, _: object) -> int:
    return tokenizer.base_vocab_size


@operation(roles.Tokenizer.pad_id)
def pad_id(tokenizer: ModelTokenizer, _: object) -> int:
    return tokenizer.pad_id


@operation(roles.Tokenizer.stops_on, calls="tokenizer.stop_tokens")
def stops_on(tokenizer: ModelTokenizer, id: int) -> bool:
    return id in tokenizer.stop_tokens


@operation(roles.Tokenizer.chat, own_format=True, refusals=DOCUMENTED_REFUSALS)
def encode_messages(tokenizer: ModelTokenizer, messages: Messages) -> list[int]:
    from torchtune.data import Message

    return tokenizer({"messages": [Message(**message) for message in messages]}, inference=True)["tokens"]


@operation(
    roles.Tokenizer.chat,
    own_format=True,
    when=lambda tokenizer: is_llama3(tokenizer) or is_qwen(tokenizer),
    replaces=encode_messages,
)
def encode_for_inference(tokenizer: ModelTokenizer, messages: Messages) -> list[int]:
    from torchtune.data import Message

    turns = [Message(**message) for message in [*messages, {"role": "assistant", "content": ""}]]
    return tokenizer({"messages": turns}, inference=True)["tokens"]


@operation(roles.Tokenizer.mask, own_format=True, refusals=DOCUMENTED_REFUSALS)
def loss_mask(tokenizer: ModelTokenizer, messages: Messages, template: None = None) -> Masked:
    from torchtune.data import Message

    turns = [Message(**message, masked=message["role"] != "assistant") for message in messages]
    sample = tokenizer({"messages": turns})
    return {"ids": sample["tokens"], "mask": [int(not masked) for masked in sample["mask"]]}


@operation(
    roles.Tokenizer.marked,
    calls="tokenizer.tokenize_messages with images and tool calls",
    markers={"user": 1, "assistant": 1},
    when=is_llama3,
)
def with_images_and_calls(tokenizer: ModelTokenizer, messages: Messages) -> Masked:
    """Each user message starts with an image, and each assistant message is a tool call."""
    from torchtune.data import Message

    turns = []
    for message in messages:
        images = [{"type": "image"}] if message["role"] == "user" else []
        content, is_call = (
            [*images, {"type": "text", "content": message["content"]}],
            message["role"] == "assistant",
        )
        turns.append(Message(message["role"], content, masked=not is_call, ipython=is_call, eot=not is_call))
    ids, masked = tokenizer.tokenize_messages(turns)
    return {"ids": ids, "mask": [int(not flag) for flag in masked]}


@operation(
    roles.Tokenizer.marked,
    calls="tokenizer.tokenize_messages(add_eos=True)",
    markers={"assistant": 2},
    when=lambda tokenizer: type(tokenizer).__name__.startswith("Phi3"),
)
def with_eos_after_answers(tokenizer: ModelTokenizer, messages: Messages) -> Masked:
    """EOS follows each assistant message, and the next message then starts with BOS."""
    from torchtune.data import Message

    turns = [Message(**message, masked=message["role"] != "assistant") for message in messages]
    ids, masked = tokenizer.tokenize_messages(turns, add_eos=True)
    return {"ids": ids, "mask": [int(not flag) for flag in masked]}


@operation(
    roles.Tokenizer.truncated, calls="tokenizer(sample)", own_format=True, refusals=DOCUMENTED_REFUSALS
)
def with_max_seq_len(tokenizer: ModelTokenizer, chat: LimitedChat, template: None = None) -> Masked:
    import copy

    tokenizer = copy.copy(tokenizer)
    tokenizer.max_seq_len = chat["limit"]
    return loss_mask(tokenizer, chat["messages"])


@operation(
    roles.Tokenizer.conversation,
    calls="tokenizer(sample)",
    own_format=True,
    when=lambda tokenizer: hasattr(tokenizer, "tool_call_start_id"),
)
def encode_calls_and_results(tokenizer: ModelTokenizer, chat: Conversation) -> str:
    from torchtune.data import Message

    turns = []
    for message in [*chat["messages"], {"role": "assistant", "content": ""}]:
        if "tool_calls" in message:
            call = json.dumps(message["tool_calls"][0]["function"], ensure_ascii=False)
            turns.append(Message("assistant", call, ipython=True))
        else:
            turns.append(Message(message["role"].replace("tool", "ipython"), message["content"]))
    return tokenizer.decode(tokenizer({"messages": turns}, inference=True)["tokens"])
