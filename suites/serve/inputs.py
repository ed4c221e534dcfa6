"""Outputs for the scripted model to generate, in the ids of the model's own vocabulary."""

from functools import partial
from itertools import islice
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.api import (
    Effort,
    FindFirstFailingInput,
    Generated,
    Given,
    Sequences,
    Shrinker,
    Sweep,
    cut,
    memoize_with_disk_cache_key,
)
from llm_conformance.suites.shared.server.scripted_model import ScriptedModel
from llm_conformance.suites.shared.text import texts

# Text that is special in JSON or in server-sent events, or that clean_up_tokenization_spaces would change.
SYNTAX_TEXTS = [
    *('"', "\\", "\\u0041", "\r\n", "\n\n", "data: [DONE]", "\n:", "\x00", "\u2028"),
    *(" .", " 's", "  "),
]
TWO_BYTE_CHARACTER, THREE_BYTE_CHARACTER, FOUR_BYTE_CHARACTER = "é", "語", "😀"


def _cut_between_characters(
    scripted: ScriptedModel, ids: list[int], first_failing: FindFirstFailingInput
) -> Any:
    """A cut inside a character would replace a fault on valid text with one on stray bytes."""

    def first_valid_failing(candidates: list[list[int]]) -> Any:
        return first_failing([each for each in candidates if scripted.vocabulary.text(each) is not None])

    return cut(ids, first_valid_failing)


def _shrinker(scripted: ScriptedModel, allow_invalid_utf8: bool) -> Shrinker:
    return cut if allow_invalid_utf8 else partial(_cut_between_characters, scripted)


@memoize_with_disk_cache_key
def tricky_texts(scripted: ScriptedModel, effort: Effort) -> Sweep:
    nightly = [
        *texts.WHITESPACE_TEST_CHARACTERS,
        *texts.STRINGS_TOKENIZERS_USE_INTERNALLY,
        *texts.COMBINING_TEST_CHARACTERS,
        *texts.EMOJI_TEST_STRINGS,
        *texts.PUNCTUATION_TEST_STRINGS,
    ]
    members = [scripted.encode(text) for text in SYNTAX_TEXTS + effort.pick([], [], nightly)]
    for character in (TWO_BYTE_CHARACTER, THREE_BYTE_CHARACTER, FOUR_BYTE_CHARACTER):
        members.append(scripted.encode_as_bytes(character.encode()))
    return Sweep(lambda: members, pack=8, shrinker=_shrinker(scripted, allow_invalid_utf8=False))


@memoize_with_disk_cache_key
def final_characters(scripted: ScriptedModel) -> Sweep:
    """A server buffers what may be the start of a character or a marker, and must flush it at the end."""
    unusual = [text for text in texts.STRINGS_TOKENIZERS_USE_INTERNALLY if len(text) == 1 and text > "\uf000"]
    characters = [" ", "\n", "<", FOUR_BYTE_CHARACTER, *unusual]
    members = [scripted.encode_as_bytes(character.encode()) for character in characters]
    return Sweep(lambda: members)


@memoize_with_disk_cache_key
def repeated_tokens(scripted: ScriptedModel, effort: Effort) -> Sweep:
    lengths = effort.pick([36], [36], [36, 100])
    return Sweep(lambda: [[scripted.common_word_ids[0]] * length for length in lengths])


@memoize_with_disk_cache_key
def invalid_utf8(scripted: ScriptedModel) -> Sweep:
    """Fragments of a character: at the end, before a word, after a valid byte, and at the end of a token."""
    character, word = THREE_BYTE_CHARACTER.encode(), [scripted.common_word_ids[0]]
    fragments = [scripted.encode_as_bytes(fragment) for fragment in (character[1:2], character[:2])]
    members = [fragment + rest for fragment in fragments for rest in ([], word) if fragment]
    members.append(scripted.encode_as_bytes(b"\n" + character[1:2]) + word)
    return Sweep(lambda: [*members, *([id] for id in islice(scripted.ids_ending_mid_character, 1))])


@memoize_with_disk_cache_key
def added_tokens(scripted: ScriptedModel, effort: Effort) -> Sweep:
    """Named added tokens, one reserved token and one id without a token, each between two words."""
    vocabulary, (before, after) = scripted.vocabulary, scripted.common_word_ids[:2]
    ids = [vocabulary.ids[name] for name in texts.added_token_texts(vocabulary)]
    ids = [id for id in ids if id not in scripted.stop_ids]
    ids = ids[:: max(1, len(ids) // effort.pick(2, 2, 64))]
    ids += [id for id, token in vocabulary.added.items() if token.reserved][-1:]
    ids += range(vocabulary.size, vocabulary.rows)[-1:]
    return Sweep(lambda: [[before, id, after] for id in ids])


@memoize_with_disk_cache_key
def random_id_lists(scripted: ScriptedModel, allow_invalid_utf8: bool) -> Sequences:
    source = texts.random_unrestricted_id_lists if allow_invalid_utf8 else texts.random_valid_utf8_id_lists
    return Sequences(source(scripted.vocabulary).strategy, 16, _shrinker(scripted, allow_invalid_utf8))


@memoize_with_disk_cache_key
def random_characters(scripted: ScriptedModel, allow_invalid_utf8: bool) -> Sequences:
    """Common words, and texts as one token per byte, which every vocabulary has."""
    characters = st.sampled_from(SYNTAX_TEXTS) | st.characters(codec="ascii") | st.characters(codec="utf-8")
    contents = characters.map(str.encode)
    if allow_invalid_utf8:
        fragments = st.builds(
            lambda c, end: c.encode()[:end],
            st.characters(min_codepoint=0x800, codec="utf-8"),
            st.integers(1, 2),
        )
        contents = st.one_of(contents, fragments, st.binary(min_size=1, max_size=1))
    words = st.sampled_from(scripted.common_word_ids).map(lambda id: [id])
    pieces = st.lists(words | contents.map(scripted.encode_as_bytes), min_size=1, max_size=5)
    id_lists = pieces.map(lambda lists: [id for ids in lists for id in ids])
    return Sequences(id_lists, 56, _shrinker(scripted, allow_invalid_utf8))


@memoize_with_disk_cache_key
def leading_whitespace(scripted: ScriptedModel) -> Given:
    word = scripted.common_word_ids[0]
    return Given([[word], [*scripted.encode_as_bytes(b"\n"), word]])


@memoize_with_disk_cache_key
def stop_string_positions(scripted: ScriptedModel) -> Sweep:
    """A stop string in each possible position."""
    a, b, c = ids = scripted.common_word_ids[:3]
    one, two, three = map(scripted.vocabulary.token_text, ids)
    several = [three, one + one + two, TWO_BYTE_CHARACTER, "Say"]  # "Say" occurs only in the prompt
    inside_tokens, near_misses = [two[2:-1], one[3:] + three[:3]], [two + "#", three[-2:] + "#"]
    cases: list[tuple[list[int], Any]] = [
        (ids, two),  # exactly one token, and passed as a string instead of a list
        (ids, inside_tokens),
        ([a, c, b], inside_tokens),
        (ids, near_misses),
        (ids, ["A"]),
        ([a, a, a, b, c], several),  # the match starts inside a partial match, and is not listed first
        ([a, *scripted.encode_as_bytes(TWO_BYTE_CHARACTER.encode()), b], several),
    ]
    members = [scripted.script([scripted.first_token_id, *output], stop=stop) for output, stop in cases]
    members.append(scripted.script([scripted.first_token_id, *ids], stop=near_misses, max_tokens=3))
    return Sweep(lambda: members)


@memoize_with_disk_cache_key
def max_tokens_edge_cases(scripted: ScriptedModel) -> Sweep:
    """The limit falls on the first token, just before and on the stop token, and inside a character."""
    ids = [scripted.first_token_id, *scripted.common_word_ids[:2]]
    members = [scripted.script(ids, max_tokens=limit) for limit in (1, len(ids), len(ids) + 1)]
    members.append(
        scripted.script([*ids[:2], *scripted.encode_as_bytes(TWO_BYTE_CHARACTER.encode())], max_tokens=3)
    )
    return Sweep(lambda: members)


def _script_strategy(scripted: ScriptedModel) -> SearchStrategy[dict[str, Any]]:
    """Uses only a few different pieces of text, so that stop strings overlap the text and each other."""
    pieces = [[id] for id in scripted.common_word_ids[:3]]
    pieces += [scripted.encode(text) for text in ("\n", "#", THREE_BYTE_CHARACTER)]

    @st.composite
    def scripts(draw: st.DrawFn) -> dict[str, Any]:
        chosen = draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=6))
        ids = [id for piece in chosen for id in piece]
        text, stop_strings = scripted.vocabulary.text(ids) or "#", []
        for _ in range(draw(st.integers(0, 3))):
            start = draw(st.integers(0, len(text) - 1))
            excerpt = text[start : start + draw(st.integers(1, 12))]
            stop_strings.append(excerpt + draw(st.sampled_from(["", "", "~"])))
        pieces_kept = len(chosen) - draw(st.integers(0, len(chosen)))
        limit = {"max_tokens": 1 + sum(map(len, chosen[:pieces_kept]))} if draw(st.booleans()) else {}
        return scripted.script([scripted.first_token_id, *ids], stop=stop_strings, **limit)

    return scripts()


@memoize_with_disk_cache_key
def random_stop_strings(scripted: ScriptedModel) -> Generated:
    return Generated(_script_strategy(scripted), 64, max_shrink_calls=40)


@memoize_with_disk_cache_key
def random_limits(scripted: ScriptedModel) -> Generated:
    return Generated(
        _script_strategy(scripted).map(lambda script: script | {"stop": []}), 24, max_shrink_calls=20
    )


def _request_case(script: dict[str, Any], chat: bool, stream: bool, **options: Any) -> dict[str, Any]:
    """One of several requests, as cases store it. There are three options.

    `protocol`: a chat is sent in this one, if the server has it and it can hold the request.
    `hangs_up`: the client disconnects early. `said`: this many of the script's tokens are appended to the
    prompt, as if the request continued an earlier completion.
    """
    return {"script": script, "chat": chat, "stream": stream, **options}


@memoize_with_disk_cache_key
def random_concurrent_requests(scripted: ScriptedModel) -> Generated:
    """The last request is never cancelled, so that there is always a response to check."""
    stop_lists = st.sampled_from([[], ["A"], [scripted.vocabulary.token_text(scripted.common_word_ids[1])]])
    scripts = st.builds(lambda script, stop: script | {"stop": stop}, _script_strategy(scripted), stop_lists)
    flag, protocols = st.booleans(), st.sampled_from(["chat", "responses", "messages"])
    may_hang_up = st.builds(
        _request_case, scripts, flag, flag, protocol=protocols, hangs_up=st.sampled_from([False, False, True])
    )
    waits = st.builds(_request_case, scripts, flag, flag, protocol=protocols)
    groups = st.builds(
        lambda others, last: [*others, last], st.lists(may_hang_up, min_size=1, max_size=5), waits
    )
    return Generated(groups, 12, max_shrink_calls=20)


@memoize_with_disk_cache_key
def concurrent_requests(scripted: ScriptedModel) -> Given:
    """One prompt with different limits beside another prompt, with and without a client that disconnects."""
    word_ids = scripted.common_word_ids
    ids, other_ids = [scripted.first_token_id, *word_ids[:7]], [scripted.first_token_id, *word_ids[7:14]]
    scripts = [
        scripted.script(ids),
        scripted.script(ids, max_tokens=4),
        scripted.script(ids, stop=[scripted.vocabulary.token_text(word_ids[1])]),
        scripted.script(other_ids),
    ]
    completions = [_request_case(script, chat=False, stream=False) for script in scripts]
    streamed_chats = [_request_case(script, chat=True, stream=True) for script in scripts]
    cancelled = _request_case(scripted.script(other_ids), chat=True, stream=True, hangs_up=True)
    return Given([completions, [cancelled, *streamed_chats]])


@memoize_with_disk_cache_key
def sequential_requests(scripted: ScriptedModel) -> Given:
    """Prompts that repeat, share a prefix, continue an earlier completion, or follow a cancelled request."""
    word_ids = scripted.common_word_ids
    # These two share more than the 16 tokens of one block in vLLM's prefix cache.
    short = scripted.script([scripted.first_token_id, *word_ids[:17]], max_tokens=4)
    fork = scripted.script([scripted.first_token_id, *word_ids[:15], *word_ids[20:22]])
    # It starts with a space, so its first token cannot merge with the prompt's last.
    continued = scripted.script(word_ids[:12], max_tokens=4)
    return Given(
        [
            [_request_case(script, chat=True, stream=False) for script in (short, fork, short)],
            [_request_case(continued, chat=False, stream=False, said=count) for count in (0, 3, 0)],
            [_request_case(continued, chat=False, stream=False, said=count) for count in (0, 4)],
            [
                _request_case(fork, chat=True, stream=True, hangs_up=True),
                _request_case(fork, chat=True, stream=False, hangs_up=True),
                _request_case(short, chat=True, stream=True),
            ],
        ]
    )
