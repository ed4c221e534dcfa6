"""Padding, truncation and offsets, as training code uses them."""

from itertools import accumulate, product
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.oracle import Oracle
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Loaded,
    NotJudged,
    Pipeline,
    Sweep,
    default_failure_summary,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared.text import texts, trainers
from llm_conformance.suites.shared.text.expected import expected_encoding, pad_id_or_substitute
from llm_conformance.suites.shared.text.summaries import explain_wrong_output

PADDING_SIDES = ("left", "right")


def _padding_settings() -> list[dict[str, Any]]:
    lengths: list[dict[str, Any]] = [
        {},
        {"multiple": 8},
        {"length": 6},
        *({"length": 4, "truncate": side} for side in PADDING_SIDES),
    ]
    return [
        {"special": special, "side": side, **length_settings}
        for special, side, length_settings in product((False, True), PADDING_SIDES, lengths)
    ]


@memoize_with_disk_cache_key
def _padding_test_batches(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    example = {"texts": ["One", "One two three four five 語 six seven", ""]}
    generated = st.builds(
        lambda batch_texts, settings: {"texts": batch_texts} | settings,
        texts.batches_of_texts(vocabulary).strategy,
        st.sampled_from(_padding_settings()),
    )
    return Sweep(lambda: [example | settings for settings in _padding_settings()]), Generated(generated, 60)


def _describe_padding_difference(failure: Failure) -> str:
    if len(failure.actual) != len(failure.expected):
        return f"Padding a batch of {len(failure.expected)} texts gives {len(failure.actual)} rows."
    parts = {"ids": "ids", "mask": "attention mask", "special": "special tokens mask"}
    rows = zip(failure.input["texts"], failure.actual, failure.expected, strict=True)
    for text, actual, expected in rows:
        for key, part in parts.items():
            if actual.get(key) != expected.get(key):
                return (
                    f"Padding or truncating a batch gives the wrong {part} for the text {text!r}. "
                    f"Expected {expected.get(key)}, got {actual.get(key)}."
                )
    return default_failure_summary(failure)


@rule("agreement.encode", {"padded batches": "padding"})
def test_batch_padding_and_truncation(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """Padding and truncation, on either side, keep each row's ids and its BOS and EOS. The attention mask
    covers exactly those ids. The special tokens mask marks every id that did not come from the text.
    """
    for operation in tokenizer.operations(Tokenizer.encode_padded):
        pad = pad_id_or_substitute(tokenizer, vocabulary)
        calls = {
            "bare": tokenizer.operation(Tokenizer.encode, adds=False).function,
            "framed": tokenizer.operation(Tokenizer.encode, default=True).function,
        }
        marks = {"marks_special": True} if operation.traits["marks_special"] else {}
        by_hand = Pipeline(tokenizer).then(trainers.pad_one_by_one, pad=pad, **calls, **marks)
        check.that(
            "padded batches",
            operation.using(pad=pad),
            by_hand,
            *_padding_test_batches(vocabulary),
            explain=explain_wrong_output(_describe_padding_difference),
        )


@memoize_with_disk_cache_key
def _expected_offsets(oracle: Oracle) -> Any:
    def expected(text: str) -> Any:
        """Computed from each token's bytes. A token with part of a character spans the whole character."""
        if isinstance(ids := expected_encoding(oracle)(text), NotJudged):
            return ids
        pieces = [oracle.vocabulary.pieces.get(id, b"") for id in ids]
        if (joined := b"".join(pieces)) not in (text.encode(), b" " + text.encode()):
            return NotJudged(
                "text-is-normalized", "the tokenizer normalizes this text, so offsets are ambiguous"
            )
        character_of_byte = [index for index, char in enumerate(text) for _ in char.encode()]
        ends = list(accumulate(map(len, pieces), initial=len(character_of_byte) - len(joined)))
        rows = []
        for index, id in enumerate(ids):
            characters = character_of_byte[max(0, ends[index]) : ends[index + 1]]
            start, end = (characters[0], characters[-1] + 1) if characters else (0, 0)
            piece = text[start:end]
            rows.append([id, [start, end], [end - len(piece.lstrip()), start + len(piece.rstrip())]])
        return rows

    return expected


def _skip_if_token_ids_differ(failure: Failure) -> NotJudged | None:
    if not failure.raised and [row[0] for row in failure.actual] != [row[0] for row in failure.expected]:
        return NotJudged(
            "other-ids",
            "offsets are not compared, because the token ids already differ, which is reported separately",
        )
    return None


@rule("agreement.encode", {"offsets": "text"})
def test_token_character_offsets(
    tokenizer: Loaded, oracle: Oracle, vocabulary: Vocabulary, check: Check
) -> None:
    """A token's offsets point to the characters that it was made from."""

    def explain(failure: Failure) -> str:
        rows = zip(failure.actual, failure.expected, strict=True)
        (id, *actual_span), (_, expected_span, _) = next(
            (actual, expected)
            for actual, expected in rows
            if not trainers.offsets_match([actual], [expected])
        )
        return (
            f"The offsets of the token {vocabulary.token_text(id)!r} are wrong: it is at characters "
            f"{expected_span} of the text, but the runtime reports {actual_span}."
        )

    check.that(
        "offsets",
        tokenizer.operations(Tokenizer.offsets),
        _expected_offsets(oracle),
        texts.texts(vocabulary, 300),
        relation=trainers.offsets_match,
        excuse=_skip_if_token_ids_differ,
        show=lambda failure: ([[id, *span] for id, span, _ in failure.expected], failure.actual),
        explain=explain_wrong_output(explain),
    )
