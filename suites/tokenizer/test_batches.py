"""Padding, truncation and offsets, as trainers use them."""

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
    named,
    plain_summary,
    rule,
)
from llm_conformance.suites.shared.text import texts, trainers
from llm_conformance.suites.shared.text.expected import ids_of

SIDES = ("left", "right")


def _layouts() -> list[dict[str, Any]]:
    lengths: list[dict[str, Any]] = [
        {},
        {"multiple": 8},
        {"length": 6},
        *({"length": 4, "truncate": side} for side in SIDES),
    ]
    return [
        {"special": special, "side": side, **more}
        for special, side, more in product((False, True), SIDES, lengths)
    ]


@named
def _batches(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    plain = {"texts": ["One", "One two three four five 語 six seven", ""]}
    drawn = st.builds(
        lambda some, layout: {"texts": some} | layout,
        texts.batches_of_texts(vocabulary).strategy,
        st.sampled_from(_layouts()),
    )
    return Sweep(lambda: [plain | layout for layout in _layouts()]), Generated(drawn, 60)


@rule("agreement.encode", {"padded batches": "padding"})
def test_padding(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """Padding and truncation, on either side, keep each row's ids and its special tokens, and the attention
    mask covers just those. A mask of the special tokens marks all that the text did not give.
    """
    for operation in tokenizer.operations(Tokenizer.encode_padded):
        own = [each("pad") for each in tokenizer.operations(Tokenizer.pad_id)]
        pad = next((id for id in [*own, *vocabulary.added] if isinstance(id, int)), None)
        if pad is None:
            check.skip("the vocabulary has no token to pad with")
            continue
        calls = {
            "bare": tokenizer.operation(Tokenizer.encode, adds=False).function,
            "framed": tokenizer.operation(Tokenizer.encode, default=True).function,
        }
        marks = {"marks_special": True} if operation.traits["marks_special"] else {}
        by_hand = Pipeline(tokenizer).then(trainers.pad_one_by_one, pad=pad, **calls, **marks)
        check.that("padded batches", operation.using(pad=pad), by_hand, *_batches(vocabulary))


@named
def _spans(oracle: Oracle) -> Any:
    def expected(text: str) -> Any:
        """From the bytes of each token. One that holds a part of a character spans all of that character."""
        if isinstance(ids := ids_of(oracle)(text), NotJudged):
            return ids
        pieces = [oracle.vocabulary.pieces.get(id, b"") for id in ids]
        if (spelled := b"".join(pieces)) not in (text.encode(), b" " + text.encode()):
            return NotJudged("text-is-normalized", "the tokens do not hold the very bytes of the text")
        character = [at for at, each in enumerate(text) for _ in each.encode()]
        ends = list(accumulate(map(len, pieces), initial=len(character) - len(spelled)))
        rows = []
        for at, id in enumerate(ids):
            held = character[max(0, ends[at]) : ends[at + 1]]
            start, end = (held[0], held[-1] + 1) if held else (0, 0)
            piece = text[start:end]
            rows.append([id, [start, end], [end - len(piece.lstrip()), start + len(piece.rstrip())]])
        return rows

    return expected


def _other_ids(failure: Failure) -> NotJudged | None:
    if not failure.raised and [row[0] for row in failure.actual] != [row[0] for row in failure.expected]:
        return NotJudged("other-ids", "the ids differ, which the claim on ordinary text reports")
    return None


@rule("agreement.encode", {"offsets": "text"})
def test_offsets(tokenizer: Loaded, oracle: Oracle, vocabulary: Vocabulary, check: Check) -> None:
    """A token's offsets are those of the characters that it holds."""

    def explain(failure: Failure) -> str:
        if failure.raised:
            return plain_summary(failure)
        pairs = zip(failure.actual, failure.expected, strict=True)
        (id, *got), (_, right, _) = next(
            (one, other) for one, other in pairs if not trainers.spans_fit([one], [other])
        )
        return f"The token {vocabulary.show(id)!r} has the offsets {got}, and its characters are at {right}."

    check.that(
        "offsets",
        tokenizer.operations(Tokenizer.offsets),
        _spans(oracle),
        texts.texts(vocabulary, 300),
        relation=trainers.spans_fit,
        excuse=_other_ids,
        show=lambda f: ([[id, *whole] for id, whole, _ in f.expected], f.actual),
        explain=explain,
    )
