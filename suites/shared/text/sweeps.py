"""Exhaustive tokenizer inputs, for domains that are finite. Quick effort samples the large ones by seed."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Effort, FindFirstFailingInput, Sweep, cut
from llm_conformance.suites.shared.text.texts import (
    STRINGS_TOKENIZERS_USE_INTERNALLY,
    WHITESPACE_TEST_CHARACTERS,
    added_token_texts,
    special_token_lookalikes,
)

# One character of each class that pre-tokenizers distinguish.
ONE_CHARACTER_PER_PRE_TOKENIZER_CLASS = [*"aA1 \n\r\t.'語\u0301", "'s"]
# CJK ideographs, Hangul syllables and private use: each block has had one class since Unicode 3.0.
BLOCKS_OF_ONE_CLASS = [(0x3400, 0x4DB5), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0xE000, 0xF8FF)]
QUICK_SAMPLE_SIZE = 10_300  # every 13th of 128,000

Member = TypeVar("Member")


def _sample_if_quick(members: Sequence[Member], effort: Effort, seed: int) -> Sequence[Member]:
    """Evenly spaced members. Consecutive seeds together cover them all."""
    stride = effort.pick(1 + len(members) // QUICK_SAMPLE_SIZE, 1, 1)
    return members[seed % stride :: stride]


@cache
def texts_for_every_code_point(effort: Effort, seed: int = 0) -> Sweep:
    """A text for each code point, even unassigned ones, since runtimes use different Unicode versions."""

    def members() -> Iterator[str]:
        blocks = [] if effort is Effort.NIGHTLY else BLOCKS_OF_ONE_CLASS
        class_is_known = {point for first, last in blocks for point in range(first + 1, last) if point % 64}
        for point in _sample_if_quick(range(effort.pick(0x20000, 0x20000, 0x110000)), effort, seed):
            if point in class_is_known:
                yield chr(point)
            elif not 0xD800 <= point <= 0xDFFF:
                # A character alone encodes the same way in any class. Adjacent digits and 's reveal it.
                yield f"1{chr(point)}23 {chr(point)}'s"

    return Sweep(members, pack=64, shrinker=cut)


@cache
def pre_tokenizer_edge_case_texts(vocabulary: Vocabulary, effort: Effort) -> Sweep:
    """Every short string of character classes, and each unusual fragment at the start, middle and end."""

    def members() -> Iterator[str]:
        for length in range(effort.pick(2, 3, 4) + 1):
            yield from map("".join, itertools.product(ONE_CHARACTER_PER_PRE_TOKENIZER_CLASS, repeat=length))
        for fragment in [
            *WHITESPACE_TEST_CHARACTERS,
            *STRINGS_TOKENIZERS_USE_INTERNALLY,
            *special_token_lookalikes(vocabulary),
        ]:
            yield from (
                fragment,
                f"a{fragment}",
                f"{fragment}a",
                f"a{fragment}a",
                f"{fragment}{fragment}1",
                f" {fragment} ",
            )

    return Sweep(members, shrinker=cut)


@cache
def added_tokens_in_every_context(vocabulary: Vocabulary) -> Sweep:
    """Each added token, with every combination of text before and after it."""

    def members() -> Iterator[str]:
        for name in added_token_texts(vocabulary)[:40]:
            around = ["", "a", " ", "\n", " a ", name[0], name[-1], name]
            yield from (before + name + after for before, after in itertools.product(around, repeat=2))
        yield from added_token_texts(vocabulary)[40:]

    return Sweep(members, shrinker=cut)


@cache
def text_of_every_token(vocabulary: Vocabulary, effort: Effort, remote: bool, seed: int = 0) -> list[Sweep]:
    """The text of every vocabulary entry.

    Entries are packed 64 to a call, except in nightly runs where a call is not a `remote` request.
    """
    words = _sample_if_quick(list(vocabulary.utf8_tokens.values()), effort, seed)
    if effort is Effort.NIGHTLY and not remote:
        return [Sweep(lambda: words, shrinker=cut)]
    # A digit separates packed entries. Entries that the digit could merge with are encoded alone.
    unpacked = {
        word: None for word in words if word[-1:].isspace() or word[:1].isdigit() or word[-1:].isdigit()
    }
    return [
        Sweep(lambda: unpacked, shrinker=cut),
        Sweep(lambda: (f"{word}7" for word in words if word not in unpacked), pack=64, shrinker=cut),
    ]


@cache
def ids_of_valid_utf8_tokens(vocabulary: Vocabulary, effort: Effort, seed: int, unpacked: bool) -> Sweep:
    """Every id whose token is valid UTF-8 by itself."""
    ids = _sample_if_quick(list(vocabulary.utf8_tokens), effort, seed)
    return Sweep(lambda: ([id] for id in ids), pack=1 if unpacked else 64, shrinker=cut)


@cache
def byte_special_and_unassigned_ids(vocabulary: Vocabulary) -> Sweep:
    """Single bytes, partial characters, added tokens and ids with no token, each decoded alone."""
    byte_ids = set(vocabulary.token_id_by_byte.values())
    return Sweep(
        lambda: ([id] for id in range(vocabulary.rows) if id in byte_ids or id not in vocabulary.utf8_tokens)
    )


@cache
def streaming_edge_case_id_lists(vocabulary: Vocabulary) -> Sweep:
    """Every short list of the tokens at which streaming decoders flush, buffer or strip text."""
    ids = {text: id for id, text in vocabulary.utf8_tokens.items()}
    boundary_ids = [ids[text] for text in ("a", " a", " ", "  ", "\n", " .", "語") if text in ids]
    return Sweep(
        lambda: (
            list(ids_tuple) for size in (2, 3) for ids_tuple in itertools.product(boundary_ids, repeat=size)
        ),
        shrinker=cut,
    )


@cache
def added_token_ids_in_every_context(vocabulary: Vocabulary) -> Sweep:
    """Each added token's id, alone and next to the ids of a word, a space and a newline."""
    ids = {text: id for id, text in vocabulary.utf8_tokens.items()}
    around = [[], *([ids[text]] for text in ("a", " a", " ", "\n") if text in ids)]
    return Sweep(
        lambda: (
            [*before, vocabulary.ids[name], *after]
            for name in added_token_texts(vocabulary)[:40]
            for before, after in itertools.product(around, repeat=2)
        ),
        shrinker=cut,
    )


def chat_role_sequences() -> list[list[str]]:
    return [
        [*system, *["user", "assistant"] * exchanges, "user"]
        for exchanges, system in itertools.product(range(3), [[], ["system"]])
    ]


@cache
def simple_chats() -> Sweep:
    """Chats of one to three turns, with and without a system message, then unusual message contents."""

    def members() -> Iterator[list[dict[str, str]]]:
        for roles in chat_role_sequences():
            yield [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
        pairs = map("".join, itertools.product("a1 \n.", repeat=2))
        for content in [
            "",
            *pairs,
            *(f"{edge}a{edge}" for edge in WHITESPACE_TEST_CHARACTERS + STRINGS_TOKENIZERS_USE_INTERNALLY),
        ]:
            yield [{"role": "user", "content": content}]

    return Sweep(members)


@cache
def long_repeated_texts(effort: Effort) -> Sweep:
    """Repeated patterns, just longer than the sizes at which runtimes split text into chunks."""
    runs = [*"a \n1!é語😀", "\r\n", "ab "]
    lines = ["a" + "".join(gap) for size in (2, 3) for gap in itertools.product(" \n", repeat=size)]
    prose = "It's 1234 m,  or so.\n\n"
    patterns = {
        2**12: runs,
        2**15: effort.pick(runs[:2], runs[:5] + lines[:4], runs + lines),
        2**16: effort.pick([], [], runs + lines),
        100_000: effort.pick([], [prose], [*runs, prose]),
        2**18: effort.pick([], ["a"], [*runs, prose]),
        500_000: effort.pick([], [], [*runs[:5], prose]),
        2**20 - 64: effort.pick([], [" "], [*runs[:5], prose]),
    }
    members = [
        {"pattern": pattern, "times": (size + 61) // len(pattern)}
        for size in patterns
        for pattern in patterns[size]
    ]
    return Sweep(lambda: members, batch=1, shrinker=_shrink_repeat_count)


def _shrink_repeat_count(run: dict[str, Any], first_failing: FindFirstFailingInput) -> dict[str, Any]:
    """Bisect the length to within 1%, since each step can take a second."""
    passing = 0
    while run["times"] - passing > 1 + run["times"] // 100:
        middle = (passing + run["times"]) // 2
        if shorter := first_failing([run | {"times": middle}]):
            run = shorter
        else:
            passing = middle
    return run
