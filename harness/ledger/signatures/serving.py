"""Signatures of faults in servers. docs/ledger.md describes each."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

import regex

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.claim import is_within
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import OnTokens


@dataclass(frozen=True)
class OnStops(OnTokens, Signature):
    """For a fault that some of a script's stop strings bring out."""

    kinds = ("script",)
    raw = True

    def explains(self, script: dict[str, Any], stop: str, right: str, got: str) -> bool:
        raise NotImplementedError

    def triggers(self, script: dict[str, Any], stop: str) -> bool:
        return stop in self.said(script)

    def said(self, script: dict[str, Any]) -> str:
        ids = takewhile(self.vocabulary.pieces.__contains__, script["ids"][: script["max_tokens"]])
        return self.vocabulary.spell(list(ids)).decode(errors="ignore")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        endings = isinstance(actual, list) and isinstance(expected, list) and isinstance(actual[0], str)
        return endings and any(
            self.explains(input, stop, right, actual[0]) for stop in _stops(input) for right, _ in expected
        )

    def without(self, input: Any) -> Any:
        kept = [stop for stop in _stops(input) if not self.triggers(input, stop)]
        return input if kept == _stops(input) else input | {"stop": kept}


def _stops(script: dict[str, Any]) -> list[str]:
    return [script["stop"]] if isinstance(script["stop"], str) else script["stop"]


class StopKept(OnStops):
    name = "stop_kept"

    def explains(self, script: dict[str, Any], stop: str, right: str, got: str) -> bool:
        """It ends with the token in which the stop string does."""
        texts = (self.said(script | {"max_tokens": count}) for count in range(script["max_tokens"] + 1))
        last = next((text for text in texts if text.startswith(right + stop)), None)
        return got.rstrip("\ufffd") == last


class StopAsTokens(OnStops):
    name = "stop_as_tokens"

    def explains(self, script: dict[str, Any], stop: str, right: str, got: str) -> bool:
        within = is_within(got.rstrip("\ufffd"), self.said(script))
        return within and got.startswith(right) and self.triggers(script, stop)

    def triggers(self, script: dict[str, Any], stop: str) -> bool:
        assert self.model
        said, own = self.said(script), oracle_of(self.model).encode(stop) or []
        starts = [at for at in range(len(script["ids"])) if script["ids"][at : at + len(own)] == own]
        places = [len(self.said(script | {"max_tokens": at})) for at in starts]
        return stop in said and said.index(stop) not in places


class StopStartLost(OnStops):
    name = "stop_start_lost"

    def explains(self, script: dict[str, Any], stop: str, right: str, got: str) -> bool:
        """A server may hold whole tokens back, for as long as each ends in the start of some stop string."""
        texts = [self.said(script | {"max_tokens": count}) for count in range(script["max_tokens"] + 1)]
        held = [text for text in texts for each in _stops(script) if _ends_in_start(text, each)]
        sent = [text for text in texts if right.startswith(text) and text not in held][-1]
        lost = right[len(got) :].rstrip("\ufffd")
        return (
            right != got
            and right.startswith(got)
            and (stop.startswith(lost) or (got == sent and _ends_in_start(right, stop)))
        )

    def triggers(self, script: dict[str, Any], stop: str) -> bool:
        return _ends_in_start(self.said(script), stop)


def _ends_in_start(text: str, stop: str) -> bool:
    return any(text.endswith(stop[:length]) for length in range(1, len(stop)))


class StopAsString(OnStops):
    name = "stop_as_string"

    def explains(self, script: dict[str, Any], stop: str, right: str, got: str) -> bool:
        return script["stop"] == stop and got == self.said(script)

    def without(self, input: Any) -> Any:
        return input | {"stop": _stops(input)}


@dataclass(frozen=True)
class WholeAnswerResent(Signature):
    name = "whole_answer_resent"
    kinds = ("requests",)
    raises: str

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return (
            self.without(input) != input and isinstance(actual, str) and bool(re.search(self.raises, actual))
        )

    def without(self, input: Any) -> Any:
        return [
            each | {"said": 0} if each.get("said") == each["script"]["max_tokens"] else each for each in input
        ]


@dataclass(frozen=True)
class OtherFrame(OnTokens, Signature):
    """The prompt holds the messages, in another chat template than the model's."""

    name = "other_frame"
    kinds = ("messages", "text")
    exact = True
    # The templates that it may be in. Each has a pattern for the `turn` of any role, or for those of one role
    # under its name, and one for the `end`. {} stands for a message, and a space for any whitespace.
    frames: Sequence[Mapping[str, str]] = ()

    def __post_init__(self) -> None:
        for frame in self.frames:
            _prompt_pattern(frame, [(role, "a") for role in ("system", "assistant", "user")])

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(expected, list) and isinstance(actual, list)) or actual == expected[1:]:
            return False
        right, got = (self.vocabulary.spell(ids).decode(errors="replace") for ids in (expected, actual))
        turns = [("user", input)] if isinstance(input, str) else [(m["role"], m["content"]) for m in input]
        if right == got:
            return False
        if self.frames:
            return any(self._is_in(frame, turns, right, got) for frame in self.frames)
        bare = not self.vocabulary.added.keys() & actual[1:]
        return is_within(
            "".join(word for _, text in turns[-1 if bare else 0 :] for word in text.split()), got
        )

    def _is_in(self, frame: Mapping[str, str], turns: list[tuple[str, str]], right: str, got: str) -> bool:
        assert self.model
        pattern, got = _prompt_pattern(frame, turns), _as_decoded(got)
        # A template may begin with BOS's own token, or come after it.
        readings = map(pattern.fullmatch, (got, got.removeprefix(self.model.token("bos") or "")))
        markers = self.vocabulary.added_in(turns[-1][1])
        # A claim may add words to the last message. The expected prompt then has them too.
        return any(
            len(self.vocabulary.added_in(last)) <= len(markers)
            and "".join(last.split()) in "".join(_as_decoded(right).split())
            for found in readings
            if found and (last := found["last"]) is not None
        )


def _prompt_pattern(frame: Mapping[str, str], turns: list[tuple[str, str]]) -> Any:
    """Matches these messages in that template. The group `last` has the last, with any words around it."""
    parts = []
    for index, (role, text) in enumerate(turns, start=1):
        message = regex.escape(_as_decoded(text).strip())
        if index == len(turns):
            message = f"(?P<last>.*?{message}.*?)"
        turn = frame.get(role, frame.get("turn", "")).replace(" ", r"\s*").replace("{role}", role)
        turn = turn.replace("{}", rf"\s*{message}\s*")
        parts.append(f"(?:{turn})" if message else f"(?:{turn})?")  # an empty message may be left out
    return regex.compile(r"\s*".join(["(?s)", *parts, frame.get("end", "").replace(" ", r"\s*"), ""]))


def _as_decoded(text: str) -> str:
    """Without the differences that a tokenizer's normalizer or its space mark make."""
    return unicodedata.normalize("NFC", text).replace("▁", " ")


@dataclass(frozen=True)
class LacksFirstId(Signature):
    name = "lacks_first_id"
    kinds = ("messages", "text")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return isinstance(expected, list) and actual == expected[1:]


@dataclass(frozen=True)
class HeldBack(OnTokens, Signature):
    """A server holds tokens back while their text is broken, and loses some of what it held."""

    name = "held_back"
    kinds = ("ids",)
    which: Literal["last", "any"] = "last"

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(expected, str) and isinstance(actual, str)) or self.without(input) == input:
            return False
        # A claim may have the model say something before its input.
        said = self.vocabulary.spell(input).decode(errors="replace")
        lead = expected.removesuffix(said) if expected.endswith(said) else ""
        kept = lead + self.vocabulary.spell(self.without(input)).decode(errors="ignore")
        return is_within(kept, actual) and is_within(actual.replace("\ufffd", ""), expected)

    def without(self, input: Any) -> Any:
        kept: list[int] = []
        held: list[int] = []
        for id in input:
            held.append(id)
            if not self._waits(held):
                kept += held * (self.which == "last" or self.vocabulary.text(held) is not None)
                held = []
        return kept

    def _waits(self, held: list[int]) -> bool:
        """Broken text is also held within a run of byte tokens, and where a stop string may be beginning."""
        _, broken, rest = self.vocabulary.spell(held).decode(errors="replace").rpartition("\ufffd")
        if self.vocabulary.spelling == "sentencepiece" and len(self.vocabulary.spell(held[-1:])) == 1:
            return bool(broken)
        names = self.vocabulary.ids if self.which == "any" else ()
        ends = [rest[at:] for at in range(len(rest))]
        return bool(broken) and (not rest or any(name.startswith(end) for name in names for end in ends))
