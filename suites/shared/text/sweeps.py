"""The finite domains of a tokenizer. A sweep does not depend on the seed."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Effort, FirstFailing, Sweep, cut
from llm_conformance.suites.shared.text.texts import IN_BAND, SPACES, names, near_misses

# One character of each class that pre-tokenizers tell apart.
CLASSES = [*"aA1 \n\r\t.'語\u0301", "'s"]


@cache
def unicode(effort: Effort) -> Sweep:
    """Every scalar value, assigned or not: no table at hand says what a runtime takes for a letter."""

    def probes() -> Iterator[str]:
        points = effort.pick(range(0, 0x20000, 13), range(0x20000), range(0x110000))
        # Alone, a character has the same bytes in any class. Digits and a contraction show its class.
        return (f"1{c}23 {c}'s\n" for c in map(chr, points) if not "\ud800" <= c <= "\udfff")

    return Sweep(probes, pack=64, shrinker=cut)


@cache
def seams(vocabulary: Vocabulary, effort: Effort) -> Sweep:
    """Every short text over the character classes, and each odd fragment at the start, middle and end."""

    def members() -> Iterator[str]:
        for length in range(effort.pick(2, 3, 4) + 1):
            yield from map("".join, itertools.product(CLASSES, repeat=length))
        for odd in [*SPACES, *IN_BAND, *near_misses(vocabulary)]:
            yield from (odd, f"a{odd}", f"{odd}a", f"a{odd}a", f"{odd}{odd}1", f" {odd} ")

    return Sweep(members, shrinker=cut)


@cache
def neighbours(vocabulary: Vocabulary) -> Sweep:
    """Each added token between every pair of neighbours."""

    def members() -> Iterator[str]:
        for name in names(vocabulary)[:40]:
            around = ["", "a", " ", "\n", " a ", name[0], name[-1], name]
            yield from (before + name + after for before, after in itertools.product(around, repeat=2))
        yield from names(vocabulary)[40:]

    return Sweep(members, shrinker=cut)


@cache
def entries(vocabulary: Vocabulary, effort: Effort, remote: bool) -> list[Sweep]:
    """The text of every vocabulary entry. Nightly each goes alone, unless a call is a `remote` request."""
    words = list(vocabulary.words.values())[:: effort.pick(13, 1, 1)]
    if effort is Effort.NIGHTLY and not remote:
        return [Sweep(lambda: words, shrinker=cut)]
    # A digit keeps packed words apart, but for those that it would itself change.
    alone = {word: None for word in words if word[-1:].isspace() or word[:1].isdigit() or word[-1:].isdigit()}
    return [
        Sweep(lambda: alone, shrinker=cut),
        Sweep(lambda: (f"{word}7" for word in words if word not in alone), pack=64, shrinker=cut),
    ]


@cache
def whole_ids(vocabulary: Vocabulary, alone: bool) -> Sweep:
    """Every id that is text by itself."""
    return Sweep(lambda: ([id] for id in vocabulary.words), pack=1 if alone else 64, shrinker=cut)


@cache
def odd_ids(vocabulary: Vocabulary) -> Sweep:
    """Every other id that the model can emit, and the single bytes, each alone."""
    single = set(vocabulary.byte_ids.values())
    return Sweep(
        lambda: ([id] for id in range(vocabulary.rows) if id in single or id not in vocabulary.words)
    )


@cache
def id_seams(vocabulary: Vocabulary) -> Sweep:
    """Every short list of the tokens at which decoders flush, hold back or trim."""
    ids = {text: id for id, text in vocabulary.words.items()}
    few = [ids[text] for text in ("a", " a", " ", "  ", "\n", " .", "語") if text in ids]
    return Sweep(
        lambda: (list(each) for size in (2, 3) for each in itertools.product(few, repeat=size)), shrinker=cut
    )


@cache
def id_neighbours(vocabulary: Vocabulary) -> Sweep:
    """Each added token's id, alone and around the ids of a word, a space and a line break."""
    ids = {text: id for id, text in vocabulary.words.items()}
    around = [[], *([ids[text]] for text in ("a", " a", " ", "\n") if text in ids)]
    return Sweep(
        lambda: (
            [*before, vocabulary.ids[name], *after]
            for name in names(vocabulary)[:40]
            for before, after in itertools.product(around, repeat=2)
        ),
        shrinker=cut,
    )


def chat_roles() -> list[list[str]]:
    return [
        [*system, *["user", "assistant"] * exchanges, "user"]
        for exchanges, system in itertools.product(range(3), [[], ["system"]])
    ]


@cache
def plain_chats() -> Sweep:
    """One to three turns, with and without a system message, then messages with odd edges."""

    def members() -> Iterator[list[dict[str, str]]]:
        for roles in chat_roles():
            yield [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
        pairs = map("".join, itertools.product("a1 \n.", repeat=2))
        for content in ["", *pairs, *(f"{edge}a{edge}" for edge in SPACES + IN_BAND)]:
            yield [{"role": "user", "content": content}]

    return Sweep(members)


@cache
def long_runs(effort: Effort) -> Sweep:
    """Repeated patterns, just longer than the sizes at which runtimes cut text into chunks."""
    runs = [*"a \n1!é語😀", "\r\n", "ab "]
    lines = ["a" + "".join(gap) for size in (2, 3) for gap in itertools.product(" \n", repeat=size)]
    prose = "It's 1234 m,  or so.\n\n"
    patterns = {
        2**12: runs,
        2**15: effort.pick(runs[:2], runs[:5] + lines, runs + lines),
        2**16: effort.pick([], [], runs + lines),
        100_000: effort.pick([], [prose], [*runs, prose]),
        2**18: effort.pick([], [], [*runs, prose]),
        500_000: effort.pick([], [], [*runs[:5], prose]),
        2**20 - 64: effort.pick([], runs[:2], [*runs[:5], prose]),
    }
    members = [
        {"pattern": pattern, "times": (size + 61) // len(pattern)}
        for size in patterns
        for pattern in patterns[size]
    ]
    return Sweep(lambda: members, batch=1, shrinker=_fewer_times)


def _fewer_times(run: dict[str, Any], first_failing: FirstFailing) -> dict[str, Any]:
    """Bisect the length to within a hundredth. Each step can take a second, and no strategy drew the run."""
    passing = 0
    while run["times"] - passing > 1 + run["times"] // 100:
        middle = (passing + run["times"]) // 2
        if shorter := first_failing([run | {"times": middle}]):
            run = shorter
        else:
            passing = middle
    return run
