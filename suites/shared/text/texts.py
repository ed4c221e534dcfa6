"""Hypothesis strategies for texts, id lists and chats, built from the model's own vocabulary.

Uniformly random text would rarely hit the boundaries at which tokenizers go wrong.
"""

import itertools
import re
from functools import cache, partial

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    FindFirstFailingInput,
    Generated,
    Sequences,
    cut,
    memoize_with_disk_cache_key,
)

# Whitespace by any definition: Unicode's, Python's and C's differ, and so do tokenizers.
WHITESPACE_TEST_CHARACTERS = [
    *" \n\t\r\x0b\x0c\x1c\x1d\x1e\x1f\x85\xa0\u1680\u180e\u2028\u2029\u202f\u205f\u3000\ufeff"
]
WHITESPACE_TEST_CHARACTERS += map(chr, range(0x2000, 0x200C))
ENGLISH_CONTRACTION_SUFFIXES = [
    mark + case(end)
    for mark in "'’"
    for end in ("s", "t", "re", "ve", "m", "ll", "d")
    for case in (str.lower, str.upper)
]
PUNCTUATION_TEST_STRINGS = [*"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", "...", "--", "==", "。", "“", "—", "¿"]
DIGIT_TEST_CHARACTERS = [*"0123456789", "٣", "३", "３", "²", "½", "Ⅷ"]
TEST_LETTERS_FROM_MANY_SCRIPTS = [*"aAzZéÉßİıſKǅΩяאعकก한あア語", "ﬁ", "Ａ", "𝐀", "𠀀"]
COMBINING_TEST_CHARACTERS = [
    *"\u0301\u0308\u0323\u093e\u0e31\u064e\u20e3\u200d\ufe0f\U0001f3fd\u1161\xad\u202e"
]
EMOJI_TEST_STRINGS = ["😀", "❤", "🇯🇵", "👩\u200d🔬"]
# Characters and strings that tokenizers use internally, but that can also occur in ordinary text.
STRINGS_TOKENIZERS_USE_INTERNALLY = [
    *"\x00\x01\x7f\x80\ufffd\uffff\ue000▁ĠĊĀ",
    "##",
    "</w>",
    "<0x41>",
    "<0x",
    "\\n",
    "%s",
    "{{",
]
# Most of Unicode is unassigned, so a uniformly random character would rarely be in a vocabulary.
RANDOM_CHARACTER_STRATEGY = st.sampled_from([0x7F, 0xFF, 0xFF, 0xFFFF, 0x10FFFF]).flatmap(
    lambda last: st.characters(codec="utf-8", max_codepoint=last)
)


def _strings_from_alphabet(alphabet: list[str], max_length: int) -> SearchStrategy[str]:
    return st.lists(st.sampled_from(alphabet), min_size=1, max_size=max_length).map("".join)


@cache
def special_token_lookalikes(vocabulary: Vocabulary) -> list[str]:
    """Texts that resemble the model's special tokens but are ordinary text."""
    found = []
    for name in list(vocabulary.control_tokens)[:8]:
        found += [name[:-1], name[1:], name.swapcase(), f"{name[0]} {name[1:]}", name[: len(name) // 2]]
        if parts := re.fullmatch(r"(\W+).*?(\W+)", name):
            opening, closing = parts.groups()
            found += [opening, closing, *(opening + inner + closing for inner in ("", "x", "a name", "\n"))]
    return [text for text in dict.fromkeys(found) if not vocabulary.added_tokens_in(text)]


@cache
def added_token_texts(vocabulary: Vocabulary) -> list[str]:
    """The texts of the added tokens, special or not, except reserved ones and those the files disagree on."""
    non_special = [
        token.text
        for token in vocabulary.added.values()
        if not (token.special or token.files_disagree_on_special or token.reserved)
    ]
    return [*vocabulary.control_tokens, *non_special]


@cache
def text_fragment_strategy(vocabulary: Vocabulary) -> SearchStrategy[str]:
    words = st.sampled_from(list(vocabulary.utf8_tokens.values()))
    return st.one_of(
        st.sampled_from(TEST_LETTERS_FROM_MANY_SCRIPTS),
        words,
        st.builds(lambda left, right: left[len(left) // 2 :] + right[: len(right) // 2 + 1], words, words),
        _strings_from_alphabet(WHITESPACE_TEST_CHARACTERS[:4], 4),
        st.builds(
            str.__mul__, st.sampled_from(WHITESPACE_TEST_CHARACTERS), st.sampled_from([1, 1, 2, 3, 8, 17])
        ),
        _strings_from_alphabet(DIGIT_TEST_CHARACTERS, 7),
        st.sampled_from(ENGLISH_CONTRACTION_SUFFIXES),
        st.builds(
            str.__add__, st.sampled_from(["", " "]), _strings_from_alphabet(PUNCTUATION_TEST_STRINGS, 3)
        ),
        st.sampled_from(COMBINING_TEST_CHARACTERS + EMOJI_TEST_STRINGS),
        st.sampled_from(STRINGS_TOKENIZERS_USE_INTERNALLY),
        st.sampled_from(special_token_lookalikes(vocabulary) or [""]),
        RANDOM_CHARACTER_STRATEGY,
    )


def _concatenated_strings_strategy(parts: SearchStrategy[str], max_parts: int = 10) -> SearchStrategy[str]:
    return st.lists(parts, max_size=max_parts).map("".join)


@memoize_with_disk_cache_key
def texts(vocabulary: Vocabulary, examples: int = 1000) -> Sequences:
    return Sequences(_concatenated_strings_strategy(text_fragment_strategy(vocabulary)), examples)


@memoize_with_disk_cache_key
def texts_with_added_tokens(vocabulary: Vocabulary) -> Sequences:
    """Added tokens, with arbitrary text around and between them."""
    context = _concatenated_strings_strategy(text_fragment_strategy(vocabulary), 2)
    token = st.builds(str.__add__, st.sampled_from(added_token_texts(vocabulary) or [""]), context)
    return Sequences(
        st.builds(str.__add__, context, st.lists(token, min_size=1, max_size=3).map("".join)), 400
    )


@memoize_with_disk_cache_key
def batches_of_texts(vocabulary: Vocabulary) -> Generated:
    text = _concatenated_strings_strategy(
        text_fragment_strategy(vocabulary) | st.sampled_from(added_token_texts(vocabulary) or [""]), 5
    )
    return Generated(st.lists(text, min_size=1, max_size=4), 80)


def _id_lists_from_fragments(
    vocabulary: Vocabulary, *extra_fragments: SearchStrategy[list[int]]
) -> SearchStrategy[list[int]]:
    """Id lists made of ordinary tokens, whitespace and punctuation tokens, and characters as byte tokens."""
    ids = {text: id for id, text in vocabulary.utf8_tokens.items()}
    boundary_ids = [
        ids[text]
        for pair in itertools.product(
            ["", " "], [*WHITESPACE_TEST_CHARACTERS, *PUNCTUATION_TEST_STRINGS, *ENGLISH_CONTRACTION_SUFFIXES]
        )
        if (text := "".join(pair)) in ids
    ]
    characters = (
        st.sampled_from(
            TEST_LETTERS_FROM_MANY_SCRIPTS
            + EMOJI_TEST_STRINGS
            + WHITESPACE_TEST_CHARACTERS
            + STRINGS_TOKENIZERS_USE_INTERNALLY
        )
        | RANDOM_CHARACTER_STRATEGY
    )
    parts = st.one_of(
        _single_id_list_strategy(list(vocabulary.utf8_tokens)),
        _single_id_list_strategy(boundary_ids),
        characters.map(lambda text: [vocabulary.token_id_by_byte.get(byte) for byte in text.encode()]).map(
            lambda found: [] if None in found else found
        ),
        *extra_fragments,
    )
    return st.lists(parts, max_size=8).map(lambda lists: [id for part in lists for id in part])


def _single_id_list_strategy(ids: list[int]) -> SearchStrategy[list[int]]:
    return st.sampled_from(ids).map(lambda id: [id]) if ids else st.just([])


@memoize_with_disk_cache_key
def random_valid_utf8_id_lists(vocabulary: Vocabulary) -> Sequences:
    """Ordinary ids that decode to valid UTF-8, including sequences that no encoder would produce."""
    return Sequences(_id_lists_from_fragments(vocabulary), 600)


@memoize_with_disk_cache_key
def id_lists_with_added_tokens(vocabulary: Vocabulary) -> Sequences:
    token = _single_id_list_strategy([vocabulary.ids[name] for name in added_token_texts(vocabulary)])
    return Sequences(_id_lists_from_fragments(vocabulary, token, token.map(list)), 300)


@memoize_with_disk_cache_key
def random_unrestricted_id_lists(vocabulary: Vocabulary) -> Sequences:
    """Anything a model can generate, including invalid UTF-8 and ids that have no token."""
    partial_character = _single_id_list_strategy(
        [id for id in vocabulary.pieces if id not in vocabulary.utf8_tokens]
    )
    anything = st.integers(0, vocabulary.rows - 1).map(lambda id: [id])
    return Sequences(
        _id_lists_from_fragments(vocabulary, partial_character, partial_character.map(list), anything), 400
    )


@memoize_with_disk_cache_key
def batches_of_id_lists(vocabulary: Vocabulary) -> Generated:
    return Generated(st.lists(id_lists_with_added_tokens(vocabulary).strategy, min_size=1, max_size=4), 60)


def _build_chat(system: str | None, exchanges: list[tuple[str, str]], last: str) -> list[dict[str, str]]:
    turns = [] if system is None else [("system", system)]
    for question, answer in exchanges:
        turns += [("user", question), ("assistant", answer)]
    return [{"role": role, "content": text} for role, text in [*turns, ("user", last)]]


def shrink_chat(chat: Messages, first_failing: FindFirstFailingInput) -> Messages:
    """Drop the system message and whole exchanges, then `cut` each message. For calls that are cheap."""
    while True:
        start = int(chat[0]["role"] == "system")
        shorter = [chat[:index] + chat[index + 2 :] for index in range(start, len(chat) - 2, 2)]
        if not (failing := first_failing([chat[1:], *shorter] if start else shorter)):
            break
        chat = failing

    def with_content(index: int, content: str) -> Messages:
        return [*chat[:index], chat[index] | {"content": content}, *chat[index + 1 :]]

    def first_failing_content(index: int, contents: list[str]) -> str | None:
        failing = first_failing([with_content(index, content) for content in contents])
        return failing and failing[index]["content"]

    for index in range(len(chat)):
        chat = with_content(index, cut(chat[index]["content"], partial(first_failing_content, index)))
    return chat


@memoize_with_disk_cache_key
def random_chats(vocabulary: Vocabulary) -> Generated:
    """Chats that end with a user message, since servers treat a final assistant message as a prefill."""
    content = _concatenated_strings_strategy(text_fragment_strategy(vocabulary), 3)
    exchanges = st.lists(st.tuples(content, content), max_size=3)
    return Generated(st.builds(_build_chat, st.none() | content, exchanges, content), 80)


@memoize_with_disk_cache_key
def multi_turn_chats(vocabulary: Vocabulary, with_system: bool) -> Generated:
    """Chats with at least one assistant message. Each assistant message begins with a letter."""
    content = _concatenated_strings_strategy(text_fragment_strategy(vocabulary), 3)
    answer = st.builds(str.__add__, st.sampled_from(TEST_LETTERS_FROM_MANY_SCRIPTS[:4]), content)
    exchanges = st.lists(st.tuples(content, answer), min_size=1, max_size=3)
    system = st.none() | content if with_system else st.none()
    return Generated(st.builds(_build_chat, system, exchanges, content), 40)
