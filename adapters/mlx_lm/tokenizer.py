"""mlx-lm's wrapper around AutoTokenizer, and its own streaming decoders."""

from __future__ import annotations

import contextlib
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, operation, provides

# The wrapper forwards these calls to AutoTokenizer, so the transformers adapter's operations apply.
from llm_conformance.adapters.transformers.tokenizer import (  # noqa: F401
    batch_decode,
    batch_decode_skipping,
    decode,
    decode_skipping,
    encode,
    encode_as_text,
    files_have_template,
    has_template,
    is_mistral_common,
    pad_token_id,
    render_with_tools,
    token_to_id,
    tokenizer_folder,
)
from llm_conformance.adapters.transformers.tokenizer_arguments import CLEAN_UP_ON, can_turn_on_clean_up
from llm_conformance.adapters.transformers.training import with_attributes

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    from llm_conformance.adapters.values import (
        Messages,
        StreamState,
    )
    from llm_conformance.fixtures.model import Model


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    folder = tokenizer_folder(model)
    context.call(import_transformers_without_torch)
    return Load(load_tokenizer_wrapper, {"folder": folder}, theirs=True)


def import_transformers_without_torch() -> None:
    """As in a plain installation of mlx-lm. If transformers finds torch, importing it takes seconds."""
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        with contextlib.suppress(Exception):  # loading the tokenizer reports it
            importlib.import_module("transformers").is_torch_available()
        del sys.modules["torch"]


def load_tokenizer_wrapper(folder: Path) -> TokenizerWrapper:
    """The tokenizer half of `mlx_lm.load`, which needs no weights."""
    from mlx_lm.utils import load_config, load_tokenizer

    config = load_config(folder) if (folder / "config.json").exists() else {}
    return load_tokenizer(folder, {"trust_remote_code": False}, eos_token_ids=config.get("eos_token_id"))


@operation(roles.Tokenizer.encode, parses=True, adds="declared", default=True)
def encode_by_default(tokenizer: TokenizerWrapper, text: str) -> list[int]:
    return tokenizer.encode(text)


@operation(
    roles.Tokenizer.encode, adds="declared", default=True, when=is_mistral_common, replaces=encode_by_default
)
def frame_as_text(tokenizer: TokenizerWrapper, text: str) -> list[int]:
    """Adds BOS and EOS as the model's files declare, but treats special tokens in the text as plain text."""
    return tokenizer.encode(text)


def has_own_detokenizer(tokenizer: TokenizerWrapper) -> bool:
    """mlx-lm falls back to the naive detokenizer unless it recognizes the decoder in tokenizer.json."""
    return not type(tokenizer.detokenizer).__name__.startswith("Naive")


def stream_decode(detokenizer: Any, ids: list[int]) -> str:
    detokenizer.reset()
    text = ""
    for id in ids:
        detokenizer.add_token(id)
        text += detokenizer.last_segment
    detokenizer.finalize()
    return text + detokenizer.last_segment


@operation(roles.Tokenizer.stream, calls="tokenizer.detokenizer", when=has_own_detokenizer)
def detokenizer(tokenizer: TokenizerWrapper, ids: list[int]) -> str:
    return stream_decode(tokenizer.detokenizer, ids)


@operation(roles.Tokenizer.stream, calls="NaiveStreamingDetokenizer", slow=True)
def naive_detokenizer(tokenizer: TokenizerWrapper, ids: list[int]) -> str:
    from mlx_lm.tokenizer_utils import NaiveStreamingDetokenizer

    return stream_decode(NaiveStreamingDetokenizer(tokenizer), ids)


def has_detokenizer_per_caller(tokenizer: TokenizerWrapper) -> bool:
    return tokenizer.detokenizer is not tokenizer.detokenizer


def state_after_streaming(detokenizer: Any, ids: list[int], other: Any) -> StreamState:
    """`other` decodes the same ids at the same time, as for a concurrent request."""
    before_flush = ""
    for id in ids:
        other.add_token(id)
        detokenizer.add_token(id)
        before_flush += detokenizer.last_segment
    detokenizer.finalize()
    streamed = before_flush + detokenizer.last_segment
    detokenizer.finalize()  # nothing is left, so this must add nothing
    return {
        "before_flush": before_flush,
        "streamed": streamed,
        "text": detokenizer.text,
        "ids": detokenizer.tokens,
    }


@operation(roles.Tokenizer.stream_state, calls="tokenizer.detokenizer", when=has_detokenizer_per_caller)
def detokenizer_state(tokenizer: TokenizerWrapper, ids: list[int]) -> StreamState:
    return state_after_streaming(tokenizer.detokenizer, ids, tokenizer.detokenizer)


@operation(roles.Tokenizer.stream_state, calls="NaiveStreamingDetokenizer", when=has_detokenizer_per_caller)
def naive_detokenizer_state(tokenizer: TokenizerWrapper, ids: list[int]) -> StreamState:
    from mlx_lm.tokenizer_utils import NaiveStreamingDetokenizer

    reused = NaiveStreamingDetokenizer(tokenizer)
    state_after_streaming(reused, ids, tokenizer.detokenizer)
    reused.reset()
    return state_after_streaming(reused, ids, tokenizer.detokenizer)


@operation(
    roles.Tokenizer.stream_state,
    calls="NaiveStreamingDetokenizer with clean_up_tokenization_spaces set",
    when=lambda tokenizer: has_detokenizer_per_caller(tokenizer) and can_turn_on_clean_up(tokenizer),
)
def cleaning_detokenizer_state(tokenizer: TokenizerWrapper, ids: list[int]) -> StreamState:
    return with_attributes(tokenizer, CLEAN_UP_ON, None, lambda: naive_detokenizer_state(tokenizer, ids))


@operation(roles.Tokenizer.stops_on, calls="tokenizer.eos_token_ids", reads_config=True)
def stops_on(tokenizer: TokenizerWrapper, id: int) -> bool:
    return id in tokenizer.eos_token_ids


@operation(roles.Tokenizer.chat, when=has_template, expected=files_have_template, sets_thinking=True)
def apply_chat_template(tokenizer: TokenizerWrapper, messages: Messages) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)


@operation(
    roles.Tokenizer.chat,
    when=lambda tokenizer: has_template(tokenizer) and hasattr(tokenizer, "eos_token_ids"),
    expected=files_have_template,
    sets_thinking=True,
)
def generate_from_text(tokenizer: TokenizerWrapper, messages: Messages) -> list[int]:
    """The ids that `generate` passes to the model when it is given the rendered chat template as text."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm import generate

    model_inputs = []

    def record_and_predict_eos(tokens: Any, **_: object) -> Any:
        model_inputs.append(tokens[0].tolist())
        return mx.zeros((1, 1, 1))

    model = type(
        "RecordingModel", (nn.Module,), {"layers": [], "__call__": staticmethod(record_and_predict_eos)}
    )()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    eos_token_ids, tokenizer.eos_token_ids = tokenizer.eos_token_ids, {0}  # so that one logit is enough
    try:
        generate(model, tokenizer, prompt)
    finally:
        tokenizer.eos_token_ids = eos_token_ids
    return [id for call in model_inputs[:-1] for id in call]  # the last call receives the generated EOS


@operation(roles.Tokenizer.prefill, when=has_template, expected=files_have_template, sets_thinking=True)
def continue_final_message(tokenizer: TokenizerWrapper, messages: Messages) -> str:
    """The same call as in `mlx_lm.generate --prefill-response`."""
    return tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
