"""Builds scripts for the scripted model, and lists every valid response to one.

A script is a dict with the `ids` that the model will generate, and the request's `stop` and `max_tokens`.
Where the protocol leaves a server a choice, each possible response is valid.
"""

import json
import re
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import cache, cached_property
from itertools import groupby, islice, takewhile
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.conversions.gguf_tokenizer import CONTROL_TOKEN_PATTERN
from llm_conformance.fixtures.gguf_vocabulary import LLAMA_CPP_STOP_TOKENS
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import control_words_of, script_encoder
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Failure, NotJudged, default_failure_summary
from llm_conformance.suites.shared.text.expected import reference_tokenizer_or_none

CANNOT_GENERATE = NotJudged("unscriptable", "the tiny test model cannot be made to generate this output")
MAX_TOKENS_SHOWN = 12


class ScriptedModel:
    def __init__(self, model: Model) -> None:
        self.model, self.vocabulary, self.control_words = model, vocabulary_of(model), control_words_of(model)
        self.digest = f"{self.vocabulary.digest}{self.stop_ids}{self.control_words.span_selectors}"

    @cached_property
    def stop_ids(self) -> list[int]:
        """The stop tokens in the model's files: first the EOS, then others that a GGUF also stops on."""
        model = self.model
        configured: Any
        if model.is_gguf_only:
            configured = [model.setting(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        else:
            configured = model.generation_config.get("eos_token_id", model.text_config.get("eos_token_id"))
        if not isinstance(configured, list):
            configured = [configured]
        ids = [id for id in configured if isinstance(id, int)]
        if not ids:
            raise Unsupported("the model's files name no stop token; run with --runtime files for details")
        eos = self.vocabulary.ids.get(model.token("eos") or "")
        return sorted(dict.fromkeys(ids), key=lambda id: (id != eos, not self.gguf_stops_on(id)))

    def gguf_stops_on(self, id: int) -> bool:
        """A GGUF has no list of stop tokens. It has the tokenizer's EOS, and llama.cpp knows some by name."""
        return self.model.is_gguf_only or self.vocabulary.token_text(id) in (
            self.model.token("eos"),
            *LLAMA_CPP_STOP_TOKENS,
        )

    @cached_property
    def first_token_id(self) -> int:
        """The id of "A". Scripts start with it, so that only one claim depends on leading whitespace."""
        return max(
            id for id, text in self.vocabulary.utf8_tokens.items() if text == "A"
        )  # not the byte token

    @cached_property
    def common_word_ids(self) -> list[int]:
        """Single-token words that start differently, and are long enough to contain a stop string."""
        ids_by_start = {
            text[1:3]: id
            for id, text in islice(self.vocabulary.utf8_tokens.items(), 20_000)
            if re.fullmatch(" [a-z]{5,6}", text)
        }
        return sorted(id for id in ids_by_start.values() if self.can_generate([id]))[:32]

    @property
    def ids_ending_mid_character(self) -> Iterator[int]:
        """Tokens that consist of a word and the first byte of a further character."""
        for id, piece in self.vocabulary.pieces.items():
            if piece[-1:] >= b"\xc2" and re.fullmatch(
                r"\w+[\udcc2-\udcf4]", piece.decode(errors="surrogateescape")
            ):
                yield id

    def can_generate(self, ids: list[int]) -> bool:
        return all(id < self.vocabulary.rows and id not in self.control_words.span_selectors for id in ids)

    def script(self, ids: list[int], **limits: Any) -> dict[str, Any]:
        """The model generates the ids and then a stop token. By default it stays below max_tokens."""
        return {"ids": [*ids, self.stop_ids[0]], "stop": [], "max_tokens": len(ids) + 3} | limits

    def valid_texts(self, ids: list[int]) -> Any:
        """The valid decodings of the ids, with the characters that are `ignored` when comparing them.

        A special token may be printed, be skipped or end the response. Invalid UTF-8 may be dropped or
        become U+FFFD.
        """
        vocabulary, oracle = self.vocabulary, reference_tokenizer_or_none(self.model)
        if not self.can_generate(ids) or set(ids) & set(self.stop_ids):
            return CANNOT_GENERATE
        printed = [id for id in ids if id in vocabulary.pieces or not _may_be_skipped(vocabulary, id)]
        variants = [ids, printed, list(takewhile(printed.__contains__, ids))]
        decodings = [vocabulary.to_bytes(variant).decode(errors="replace") for variant in variants]
        ignored = ""
        if any(vocabulary.text(variant) is None for variant in variants):
            ignored += "\ufffd"
            if oracle:  # for SentencePiece's decoder, one invalid byte invalidates its whole run of bytes
                decodings += [text for variant in variants if (text := oracle.decode(variant)) is not None]
            if vocabulary.token_format == "sentencepiece" and not self.model.file("tokenizer.json"):
                decodings += [_decode_dropping_invalid_runs(vocabulary, variant) for variant in variants]
        if vocabulary.decoding_may_drop_leading_space and not all(id in vocabulary.pieces for id in ids):
            ignored += " "  # a dummy prefix space may or may not follow a special token
        return {"texts": list(dict.fromkeys(decodings)), "ignored": ignored}

    def valid_completions(self, script: dict[str, Any]) -> Any:
        """Each valid [text, finish_reason]. If one token triggers both reasons, either may be reported."""
        ids, max_tokens = script["ids"], script["max_tokens"]
        stop_strings = [script["stop"]] if isinstance(script["stop"], str) else script["stop"]
        # A stored script may come from another model, and so lack this model's stop token.
        terminates = max_tokens <= len(ids) or set(ids) & set(self.stop_ids)
        if not (terminates and self.can_generate(ids)):
            return CANNOT_GENERATE
        for count, id in enumerate(ids[:max_tokens], start=1):
            is_stop_token = id in self.stop_ids
            if not is_stop_token and id not in self.vocabulary.pieces:
                break
            output = self.vocabulary.to_bytes(ids[: count - 1] if is_stop_token else ids[:count])
            truncated = [
                output[: output.index(stop)] for stop in map(str.encode, stop_strings) if stop in output
            ]
            reasons = []
            if truncated or is_stop_token:
                reasons.append("stop")
            if count == max_tokens:
                reasons.append("length")
            if reasons:
                decodings = [
                    content.decode(errors=errors)
                    for content in truncated or [output]
                    for errors in ("ignore", "replace")
                ]
                return [[text, reason] for text in dict.fromkeys(decodings) for reason in reasons]
        return CANNOT_GENERATE

    def encode(self, text: str) -> list[int]:
        """Tokenizes the text as it would be tokenized in the middle of a response."""
        ids = script_encoder(self.model)("A" + text)
        round_trips = self.vocabulary.text(ids[1:]) == text and all(
            id in self.vocabulary.pieces for id in ids
        )
        return ids[1:] if round_trips else self.encode_as_bytes(text.encode())

    def encode_as_bytes(self, content: bytes) -> list[int]:
        """One token for each byte. Empty if the vocabulary lacks any of them."""
        byte_ids = self.vocabulary.token_id_by_byte
        return [byte_ids[byte] for byte in content] if all(byte in byte_ids for byte in content) else []

    def format_tokens(self, ids: list[int]) -> str:
        quoted = [
            repr(self.vocabulary.token_text(id)).replace("\\\\x", "\\x") for id in ids[:MAX_TOKENS_SHOWN]
        ]
        if len(ids) > MAX_TOKENS_SHOWN:
            quoted.append(f"and {len(ids) - MAX_TOKENS_SHOWN} more")
        return " ".join(quoted)

    def describe_output(self, failure: Failure) -> str:
        return f"The model was made to generate the tokens {self.format_tokens(failure.input['ids'])}."

    def describe_script(self, failure: Failure) -> str:
        if limits := describe_limits(failure.input):
            return f"The request had {limits}. {self.describe_output(failure)}"
        return self.describe_output(failure)


scripted_model_of = cache(ScriptedModel)


def describe_limits(script: dict[str, Any]) -> str:
    """The script's `stop` and `max_tokens`, as far as they can end the output. Empty if neither can."""
    limits = []
    if script["stop"]:
        limits.append(f"stop {json.dumps(script['stop'], ensure_ascii=False)}")
    if script["max_tokens"] <= len(script["ids"]):
        limits.append(f"max_tokens {script['max_tokens']}")
    return " and ".join(limits)


def _decode_dropping_invalid_runs(vocabulary: Vocabulary, ids: list[int]) -> str:
    """With a converted SentencePiece file, one invalid byte turns its whole run of bytes into U+FFFD."""
    first_byte_id = vocabulary.token_id_by_byte.get(0, 0)  # the 256 byte tokens are consecutive
    runs = groupby(ids, range(first_byte_id, first_byte_id + 256).__contains__)
    return "".join("\ufffd" if (text := vocabulary.text(run)) is None else text for _, run in runs)


def _may_be_skipped(vocabulary: Vocabulary, id: int) -> bool:
    """Converters also mark a token as special if it merely looks like one."""
    token = vocabulary.added.get(id)
    if token is None or token.special or token.files_disagree_on_special or token.reserved:
        return True
    return token.text.startswith("<|") or re.fullmatch(CONTROL_TOKEN_PATTERN, token.text) is not None


def most_similar(valid_outputs: list[Any], actual: Any) -> Any:
    """The valid output that is most similar to a wrong one, for a report to show beside it."""
    return max(valid_outputs, key=lambda valid: SequenceMatcher(None, str(valid), str(actual)).ratio())


def request_explainer(
    describe_request: Callable[[Failure], str], describe_difference: Callable[[Failure], str]
) -> Callable[[Failure], str]:
    """An `explain` function that says what went wrong, and then what was sent.

    `describe_difference` is called only if the server returned a response.
    """

    def explain(failure: Failure) -> str:
        raised = failure.raised
        if not raised:
            problem = describe_difference(failure)
        elif raised.type in raised.CRASH_AND_HANG_TYPES:
            problem = default_failure_summary(failure)
        else:
            problem = f"A valid request failed: {raised.message.rstrip('.')}."
        return f"{problem} {describe_request(failure)}".rstrip()

    return explain
