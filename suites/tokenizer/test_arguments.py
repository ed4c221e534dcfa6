"""A tokenizer's arguments and other entry points must agree with its plain calls."""

from functools import partial
from itertools import product
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Tokenizer, Traits
from llm_conformance.adapters.values import EncodeCall
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Loaded,
    NotJudged,
    Pipeline,
    Sweep,
    cut,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.text import calls
from llm_conformance.suites.shared.text.expected import pad_id_or_substitute

WORDS = "One two, three é4 five 語six seven 8x nine. ten eleven twelve? a b c d e f g h".split()  # noqa: SIM905
MAX_LENGTH = 16
SIDES = st.sampled_from(["right", "left"])
SKIP_WITHOUT_SUPPORT_FOR_WORDS = NotJudged(
    "no-split-words", "this tokenizer class is not configured to take text that is split into words"
)


@st.composite
def _encode_calls(draw: st.DrawFn) -> EncodeCall:
    def flag() -> bool:
        return draw(st.booleans())

    call: EncodeCall = {
        name: flag() for name in ("add_special_tokens", "return_attention_mask", "return_token_type_ids")
    }
    batch, pair, split = flag(), flag(), flag() and flag()
    lengths = draw(st.lists(st.sampled_from([1, 2, 5, 9, 20]), min_size=1, max_size=3 if batch else 1))
    texts = {"text": [WORDS[index : index + length] for index, length in enumerate(lengths)]}
    if pair:
        texts = {"text": [["a"]] * len(lengths), "text_pair": texts["text"]}
    for name, rows in texts.items():
        values: list[Any] = rows if split else list(map(" ".join, rows))
        call[name] = values if batch else values[0]

    if truncates := flag():
        call |= {"max_length": MAX_LENGTH, "truncation_side": draw(SIDES)}
    if padding := draw(st.sampled_from([False, False, True, "longest", "max_length", "max_length"])):
        call |= {"padding": padding, "padding_side": draw(SIDES)}
        if padding == "max_length":
            call = {"max_length": MAX_LENGTH, "truncation_side": "right"} | call
        elif flag():
            call["return_tensors"] = "np"
        if flag():
            call["pad_to_multiple_of"] = 8 if truncates else 5  # it must divide the length after truncation
    if truncates and (padding or flag()):  # without padding, max_length alone truncates
        call["truncation"] = draw(st.sampled_from([True, "only_second" if pair else "only_first"]))
    overflows = truncates and flag()
    if overflows:
        call |= {"return_overflowing_tokens": True, "stride": draw(st.integers(0, 3))}
        call["return_token_type_ids"] &= not pair  # tokenizers defines them only for the first window
    optional = {
        "is_split_into_words": split,
        "return_special_tokens_mask": flag(),
        "return_length": batch and flag(),
        # Whether an offset includes a leading space can depend on the token's position in its row.
        "return_offsets_mapping": not (truncates or split) and flag(),
    }
    return call | {name: True for name, wanted in optional.items() if wanted}


@memoize_with_disk_cache_key
def _generated_encode_calls() -> Generated:
    return Generated(_encode_calls(), 160)


def _restrict_to_operation(traits: Traits, call: EncodeCall) -> EncodeCall:
    omitted = set(traits["omits"])
    if "truncation" in omitted and call.get("padding") != "max_length":
        omitted.add("max_length")
    if traits["ids_only"] and calls.is_batch(call):
        call = call | {name: call[name][0] for name in ("text", "text_pair") if name in call}
    return {name: value for name, value in call.items() if name not in omitted}


@rule("agreement.encode", {"call arguments": "encode call"})
def test_arguments_of_encoding_calls(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """Text pairs, split words, overflowing windows, token types and the other requested fields are the same
    as when they are built by hand from single texts.
    """
    if not (operations := tokenizer.operations(Tokenizer.encode_call)):
        return
    pad = pad_id_or_substitute(tokenizer, vocabulary)
    plain_calls = {
        "plain": operations[0].function,
        "offsets": tokenizer.operation(Tokenizer.offsets).function,
    }
    # Some byte-level classes assert that they were loaded with add_prefix_space before they take words.
    on_words = operations[0].using(pad=pad)({"text": ["a"], "is_split_into_words": True})
    refuses_words = isinstance(on_words, Raised) and "add_prefix_space" in on_words.message

    def excuse(failure: Failure) -> NotJudged | None:
        return (
            SKIP_WITHOUT_SUPPORT_FOR_WORDS
            if refuses_words and "is_split_into_words" in failure.input
            else None
        )

    for operation in operations:
        restrict = partial(_restrict_to_operation, operation.traits)
        by_hand = Pipeline(tokenizer).then(
            calls.encode_by_hand, pad=pad, ids_only=operation.traits["ids_only"], **plain_calls
        )
        check.that(
            "call arguments",
            operation.using(pad=pad).given(restrict),
            by_hand.given(restrict),
            _generated_encode_calls(),
            excuse=excuse,
        )


@rule("agreement.decode", {"token strings": "ids"})
def test_token_strings_join_to_decoded_text(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Converting ids to token strings and joining those gives the same text as decoding."""
    for operation in tokenizer.operations(Tokenizer.decode_tokens):
        ids = [id for id, text in vocabulary.utf8_tokens.items() if text in ("a", " a")]
        ids += [vocabulary.ids[name] for name in map(model.token, ("bos", "eos")) if name in vocabulary.ids]
        id_lists = [list(members) for size in (1, 2, 3) for members in product(ids, repeat=size)]
        decode = tokenizer.operation(Tokenizer.decode, skips=operation.traits["skips"])
        check.that("token strings", operation, decode, Sweep(id_lists.copy, shrinker=cut))


@rule("agreement.decode", {"cleaned text": "ids"})
def test_requested_clean_up_removes_spaces_before_punctuation(
    tokenizer: Loaded, vocabulary: Vocabulary, check: Check
) -> None:
    """If the caller turns on the clean-up of spaces, it removes those before punctuation and no others."""
    for operation in tokenizer.operations(Tokenizer.decode_cleaned):
        ids = [id for id, text in vocabulary.utf8_tokens.items() if text in (" a", " ", ".", " ,")]
        id_lists = [list(members) for members in product(ids, repeat=3)]
        by_hand = tokenizer.operation(Tokenizer.decode, skips=False).then(
            steps.without_spaces_before, marks=".,"
        )
        check.that("cleaned text", operation, by_hand, Sweep(id_lists.copy, shrinker=cut))
