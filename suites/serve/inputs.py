"""What the scripted model is made to say. Requests are slow, so inputs are few and dense."""

import re
from itertools import islice
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.api import Effort, Generated, Given, Sequences, Sweep, cut, named
from llm_conformance.suites.shared.server.answers import Answers
from llm_conformance.suites.shared.text import texts

# What JSON and server-sent events give a meaning to, and what a clean-up of spaces would touch.
FRAMING = ['"', "\\", "\\u0041", "\r\n", "\n\n", "data: [DONE]", "\n:", "\x00", "\u2028", " .", " 's", "  "]
WIDTHS = "é語😀"  # characters of two, three and four bytes


@named
def common_words(answers: Answers) -> tuple[int, ...]:
    """Long enough to cut into, and none holds a part of another."""
    words = {
        text[1:3]: id
        for id, text in islice(answers.vocabulary.words.items(), 20_000)
        if re.fullmatch(" [a-z]{5,6}", text)
    }
    return tuple(sorted(id for id in words.values() if answers.can_say([id]))[:32])


@named
def awkward_texts(answers: Answers, effort: Effort) -> Sweep:
    more = effort.pick(
        [], [], [*texts.SPACES, *texts.IN_BAND, *texts.MARKS, *texts.EMOJI, *texts.PUNCTUATION]
    )
    members = [*map(answers.encode, FRAMING + more), *(answers.in_bytes(each.encode()) for each in WIDTHS)]
    return Sweep(lambda: members, pack=8, shrinker=cut)


@named
def last_characters(answers: Answers) -> Sweep:
    """A server holds back what may be the start of a character or of a marker, and must let it go."""
    odd = [each for each in texts.IN_BAND if len(each) == 1 and each > "\uf000"]
    members = [answers.in_bytes(each.encode()) for each in [" ", "\n", "<", WIDTHS[-1], *odd]]
    return Sweep(lambda: members)


@named
def runs(answers: Answers, effort: Effort) -> Sweep:
    lengths = effort.pick([36], [36], [36, 100])
    return Sweep(lambda: [[common_words(answers)[0]] * length for length in lengths])


@named
def stray_bytes(answers: Answers) -> Sweep:
    """Each part of a character, at the end and before a word. Alone, and after sound bytes."""
    whole, word = WIDTHS[1].encode(), [common_words(answers)[0]]
    parts = [answers.in_bytes(part) for part in (whole[1:2], whole[:2])]
    members = [part + rest for part in parts for rest in ([], word) if part]
    members.append(answers.in_bytes(b"\n" + whole[1:2]) + word)
    read = ((id, piece.decode(errors="surrogateescape")) for id, piece in answers.vocabulary.pieces.items())
    unfinished = (id for id, text in read if re.fullmatch(r"\w+[\udcc2-\udcf4]", text))
    return Sweep(lambda: [*members, *([id] for id in islice(unfinished, 1))])


@named
def added_tokens(answers: Answers, effort: Effort) -> Sweep:
    """Each between two words: those that have a name, one that is reserved, and an id that is no token."""
    vocabulary, (before, after) = answers.vocabulary, common_words(answers)[:2]
    ids = [vocabulary.ids[name] for name in texts.names(vocabulary)]
    ids = [id for id in ids if id not in answers.stops]
    ids = ids[:: max(1, len(ids) // effort.pick(2, 2, 64))]
    ids += [id for id, token in vocabulary.added.items() if token.reserved][-1:]
    ids += range(vocabulary.size, vocabulary.rows)[-1:]
    return Sweep(lambda: [[before, id, after] for id in ids])


@named
def id_lists(answers: Answers, stray: bool) -> Sequences:
    source = texts.any_id_lists if stray else texts.id_lists
    return Sequences(source(answers.vocabulary).strategy, 3)


@named
def leading_whitespace(answers: Answers) -> Given:
    word = common_words(answers)[0]
    return Given([[word], [*answers.in_bytes(b"\n"), word]])


@named
def placed_stops(answers: Answers) -> Sweep:
    """A stop string in each place that it can have. Lists are few: transformers takes seconds for each."""
    a, b, c = ids = list(common_words(answers)[:3])
    one, two, three = map(answers.vocabulary.show, ids)
    several = [three, one + one + two, WIDTHS[0], "Say"]  # the last is in the prompt
    inside, nearly = [two[2:-1], one[3:] + three[:3]], [two + "#", three[-2:] + "#"]
    cases: list[tuple[list[int], Any]] = [
        (ids, two),  # one token, and given as a string
        (ids, inside),
        ([a, c, b], inside),
        (ids, nearly),
        (ids, ["A"]),
        ([a, a, a, b, c], several),  # it begins within a false start, and is listed after a later one
        ([a, *answers.in_bytes(WIDTHS[0].encode()), b], several),
    ]
    members = [answers.script([answers.first, *said], stop=stop) for said, stop in cases]
    members.append(answers.script([answers.first, *ids], stop=nearly, max_tokens=3))
    return Sweep(lambda: members)


@named
def limits(answers: Answers) -> Sweep:
    """At the first token, around the stop token, and in the middle of a character."""
    ids = [answers.first, *common_words(answers)[:2]]
    members = [answers.script(ids, max_tokens=limit) for limit in (1, len(ids), len(ids) + 1)]
    members.append(answers.script([*ids[:2], *answers.in_bytes(WIDTHS[0].encode())], max_tokens=3))
    return Sweep(lambda: members)


def _scripts(answers: Answers) -> SearchStrategy[dict[str, Any]]:
    """Few different pieces, so that stop strings overlap them and each other."""
    pieces = [[id] for id in common_words(answers)[:3]] + [
        answers.encode(each) for each in ("\n", "#", WIDTHS[1])
    ]

    @st.composite
    def script(draw: st.DrawFn) -> dict[str, Any]:
        parts = draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=6))
        ids = [id for part in parts for id in part]
        text, strings = answers.vocabulary.text(ids) or "#", []
        for _ in range(draw(st.integers(0, 3))):
            start = draw(st.integers(0, len(text) - 1))
            strings.append(
                text[start : start + draw(st.integers(1, 12))] + draw(st.sampled_from(["", "", "~"]))
            )
        left_out = sum(map(len, parts[len(parts) - draw(st.integers(0, len(parts))) :]))
        limit = {"max_tokens": 1 + len(ids) - left_out} if draw(st.booleans()) else {}
        return answers.script([answers.first, *ids], stop=strings, **limit)

    return script()


@named
def any_stops(answers: Answers) -> Generated:
    return Generated(_scripts(answers), 3, shrink_calls=40)


def _request(script: dict[str, Any], chat: bool, stream: bool, **more: Any) -> dict[str, Any]:
    return {"script": script, "chat": chat, "stream": stream, **more}


@named
def crowds(answers: Answers) -> Generated:
    """The last request is waited for, whatever the others do."""
    stops = st.sampled_from([[], ["A"], [answers.vocabulary.show(common_words(answers)[1])]])
    script = st.builds(lambda drawn, stop: drawn | {"stop": stop}, _scripts(answers), stops)
    flag = st.booleans()
    any_one = st.builds(_request, script, flag, flag, hangs_up=st.sampled_from([False, False, True]))
    last = st.builds(_request, script, flag, flag)
    return Generated(
        st.builds(lambda some, one: [*some, one], st.lists(any_one, min_size=1, max_size=5), last), 2, 20
    )


@named
def plain_crowds(answers: Answers) -> Given:
    """One prompt under different limits, beside others, with and without a client that leaves."""
    words = list(common_words(answers))
    ids, other = [answers.first, *words[:7]], [answers.first, *words[7:14]]
    differing = [
        answers.script(ids),
        answers.script(ids, max_tokens=4),
        answers.script(ids, stop=[answers.vocabulary.show(words[1])]),
        answers.script(other),
    ]
    crowds = [[_request(each, stream, stream) for each in differing] for stream in (False, True)]
    crowds[1].insert(0, _request(answers.script(other), True, True, hangs_up=True))
    return Given(crowds)


@named
def sessions(answers: Answers) -> Given:
    """Prompts that repeat, share a prefix or go on with an earlier answer, and those after a hang-up."""
    words = list(common_words(answers))
    # They share more than the 16 tokens of a block of vLLM's cache.
    ids, fork = [answers.first, *words[:17]], [answers.first, *words[:15], *words[20:22]]
    short = answers.script(ids, max_tokens=4)
    # Its first word cannot merge with the prompt's last.
    open_ended = answers.script(words[:12], max_tokens=4)
    return Given(
        [
            [_request(script, True, False) for script in (short, answers.script(fork), short)],
            *([_request(open_ended, False, False, said=n) for n in said] for said in ((0, 3, 0), (0, 4))),
            [
                *(_request(answers.script(fork), True, stream, hangs_up=True) for stream in (True, False)),
                _request(short, True, True),
            ],
        ]
    )
