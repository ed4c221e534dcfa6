"""Signatures for faults on texts and id lists. docs/ledger.md describes each."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import regex

from llm_conformance.fixtures.assembled import tokenizer_json
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.formats.tables import splitter_of
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.claim import is_within
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.reports.parting import is_ids

TEXTUAL = ("text", "texts", "ids", "id lists", "prompt", "messages", "run", "files")


@dataclass(frozen=True, kw_only=True)
class OnTokens:
    """For signatures that read a model's vocabulary."""

    model: Model | None = field(default=None, repr=False)

    def for_model(self, model: Model) -> Self:
        return replace(self, model=model)

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.model
        return vocabulary_of(self.model)

    def compile(self, pattern: str) -> Any:
        """A pattern in which @special and the like stand for those tokens of the model."""
        if not regex.search("@(added|special|stripping|pad|config_pad)", pattern):
            return regex.compile(pattern)
        assert self.model
        added = self.vocabulary.added
        pads, ends = declared_ids(self.model, "pad"), self.model.text_config.get("eos_token_id")
        groups: dict[str, Any] = {
            "added": list(added),
            "special": [id for id, token in added.items() if token.special],
            "stripping": [id for id, token in added.items() if token.strips],
            "pad": pads or declared_ids(self.model, "eos"),
            "config_pad": pads or (ends[:1] if isinstance(ends, list) else [ends]),
        }
        for name, ids in groups.items():
            texts = [regex.escape(added[id].text) for id in ids if id in added]
            pattern = pattern.replace(f"@{name}", f"(?:{'|'.join(texts) or '(?!)'})")
        return regex.compile(pattern)

    def cut_out(self, value: Any, pattern: Any) -> Any:
        """Remove a pattern from every text in a value, and from every id list the ids that spell it."""

        def from_ids(ids: list[int]) -> list[int]:
            pieces = [self.vocabulary.spell([id]) for id in ids]
            text = b"".join(pieces).decode(errors="surrogateescape")
            found = pattern.finditer(text)
            spans = [
                [len(text[:at].encode(errors="surrogateescape")) for at in each.span()] for each in found
            ]
            ends = itertools.accumulate(map(len, pieces))
            return [
                id
                for id, piece, end in zip(ids, pieces, ends, strict=True)
                if not any(start < end and end - len(piece) < stop for start, stop in spans)
            ]

        return _walk(value, lambda text: pattern.sub("", text), from_ids)


@dataclass(frozen=True, kw_only=True)
class Shaped(OnTokens):
    """Keys that say how the output differs from the expected one. An exception fits none of them."""

    differs_in: str | None = None  # both spell one text, once this pattern is deleted from each
    # The one text is the other with characters left out. What it "repeats" is in the expected text too.
    only: Literal["", "adds", "repeats", "drops"] = ""
    swaps: Sequence[int] = ()  # the one id stands in the place of the other

    @cached_property
    def _differs_in(self) -> Any:
        return self.compile(self.differs_in or "")

    def fits(self, expected: Any, actual: Any) -> bool:
        if self.swaps:
            return _swapped(expected, actual, *self.swaps)
        if self.differs_in is None and not self.only:
            return True
        right, wrong = (self._spelled(each) for each in (expected, actual))
        if right is None or wrong is None or type(expected) is not type(actual):
            return False
        if self.only and not is_within(*((wrong, right) if self.only == "drops" else (right, wrong))):
            return False
        if self.only == "repeats" and not set(wrong) <= set(right):
            return False
        return self.differs_in is None or self._differs_in.sub("", right) == self._differs_in.sub("", wrong)

    def _spelled(self, value: Any) -> str | None:
        if is_ids(value):
            value = self.vocabulary.spell(value).decode(errors="replace")
        elif isinstance(value, list) and len(value) == 2:  # a server's text and finish_reason
            value = value[0]
        if not isinstance(value, str):
            return None
        # Runtimes differ in how many U+FFFD stand for bad bytes, and in the dummy space.
        return value.replace("\ufffd", "").lstrip(" " * self.vocabulary.dummy_space)


@dataclass(frozen=True)
class Shows(Shaped, Signature):
    """Each given pattern is found in its part of the finding. A part that is not text is read as JSON."""

    name = "shows"
    input: str = ""
    expected: str = ""
    actual: str = ""

    def __post_init__(self) -> None:
        for pattern in (self.input, self.expected, self.actual, self.differs_in or ""):
            regex.compile(pattern)
        if not (self.input or self.expected or self.actual):
            raise ValueError("it needs a pattern for input, expected or actual")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        found = _found(self.input, input) and _found(self.expected, expected) and _found(self.actual, actual)
        return found and self.fits(expected, actual)


@dataclass(frozen=True)
class TextTrigger(Shaped, Signature):
    """The input holds or spells `pattern`, and the output shows `actual`."""

    name = "text"
    kinds = TEXTUAL
    pattern: str
    actual: str = ""
    keeps_rest: bool = False  # of a list of ids, the output still has the ordinary tokens outside the pattern

    def __post_init__(self) -> None:
        regex.compile(self.pattern), regex.compile(self.actual), regex.compile(self.differs_in or "")

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        rest = self.without(input)
        if self.keeps_rest and is_ids(rest):
            kept = self.vocabulary.spell(id for id in rest if id not in self.vocabulary.added)
            if not is_within(kept.decode(errors="ignore").strip(), self._spelled(actual) or ""):
                return False
        return rest != input and _found(self.actual, actual) and self.fits(expected, actual)

    def without(self, input: Any) -> Any:
        return self.cut_out(input, self._trigger)


@dataclass(frozen=True)
class Rewrites(OnTokens, Signature):
    """The output is the expected text with `pattern` turned `to` something else, or to nothing."""

    name = "rewrites"
    kinds = TEXTUAL
    pattern: str
    to: str = ""

    def __post_init__(self) -> None:
        regex.compile(self.pattern)

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(expected, str) and isinstance(actual, str) and self._trigger.search(expected)):
            return False
        # Runtimes differ in dummy spaces, and in how many U+FFFD stand for bad bytes.
        loose = str.maketrans("", "", " \ufffd")
        # A pattern such as @pad can stand for several tokens, of which the runtime takes one.
        texts = {found[0] for found in self._trigger.finditer(expected)}
        rewritten = [
            self._trigger.sub(self.to, expected),
            *(expected.replace(each, self.to) for each in texts),
        ]
        return actual.translate(loose) in [each.translate(loose) for each in rewritten]

    def without(self, input: Any) -> Any:
        return self.cut_out(input, self._trigger)


@dataclass(frozen=True)
class KeepsWhitespace(OnTokens, Signature):
    """The output is the expected text, but for whitespace after a token that should swallow it."""

    name = "keeps_whitespace"
    kinds = TEXTUAL

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(r"(?<=@stripping)\s+")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if type(expected) is not type(actual):  # an exception
            return False
        texts = [
            self.vocabulary.text(each) if isinstance(each, list) else each for each in (expected, actual)
        ]
        if not all(isinstance(text, str) for text in texts) or texts[0] == texts[1]:
            return False
        right, wrong = (self._trigger.sub("", text).lstrip(" ") for text in texts)
        return right == wrong and bool(self._trigger.search(texts[1]))

    def without(self, input: Any) -> Any:
        return self._trigger.sub("", input) if isinstance(input, str) else input


@dataclass(frozen=True)
class NotNormalized(OnTokens, Signature):
    """The output spells the text as it was given, where the model's normalizer would have changed it."""

    name = "not_normalized"
    kinds = TEXTUAL

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (is_ids(expected) and is_ids(actual)):
            return False
        right, wrong = (self.vocabulary.text(ids) for ids in (expected, actual))
        return wrong is not None and wrong != right and self._normalized(wrong) == right

    def without(self, input: Any) -> Any:
        return _walk(input, self._normalized, list)

    def _normalized(self, text: str) -> str:
        assert self.model
        return self.vocabulary.text(oracle_of(self.model).encode(text) or []) or text


@dataclass(frozen=True)
class NewerLetters(OnTokens, Signature):
    """The text is cut otherwise at a letter or digit that the `regex` package knows, and the oracle not."""

    name = "newer_letters"
    kinds = TEXTUAL

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        both = isinstance(expected, list) and isinstance(actual, list)
        return (
            both
            and self.without(input) != input
            and self.vocabulary.spell(expected) == self.vocabulary.spell(actual)
        )

    def without(self, input: Any) -> Any:
        splitter = splitter_of((r"[\p{L}\p{N}]",))

        def keep_if_known(found: Any) -> str:
            return found[0] if len(splitter.pre_tokenize_str(f".{found[0]}")) == 2 else ""

        return _walk(input, lambda text: regex.sub(r"(?![\0-\x7f])[\p{L}\p{N}]", keep_if_known, text), list)


@dataclass(frozen=True)
class PartialCharacters(OnTokens, Signature):
    """The ids are the expected ones, but for those whose tokens hold only a part of some character."""

    name = "partial_characters"
    kinds = ("text",)
    exact = True

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (is_ids(expected) and is_ids(actual) and len(expected) == len(actual)):
            return False
        pairs = zip(expected, actual, strict=True)
        return all(right == wrong or self.vocabulary.text([right]) is None for right, wrong in pairs)


class ByMerges(OnTokens):
    """For signatures that tokenize as a runtime does which takes only the vocabulary and the merges."""

    @cached_property
    def _by_merges(self) -> Any:
        import tokenizers

        file = self.model and tokenizer_json(self.model)
        assert file
        model = tokenizers.Tokenizer.from_file(str(file.path)).model
        model.ignore_merges = False
        return model


@dataclass(frozen=True)
class Gpt2PreTokenizer(ByMerges, Signature):
    """The ids are those that GPT-2's pre-tokenizer gives in place of the model's own."""

    name = "gpt2_pre_tokenizer"
    kinds = ("text", "messages")
    exact = True

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return is_ids(expected) and actual == self._retokenized(expected)

    def without(self, input: Any) -> Any:
        return _walk(input, self._without_differences, list)

    def _retokenized(self, ids: list[int]) -> list[int]:
        from tokenizers.pre_tokenizers import ByteLevel

        vocabulary, splitter, result = self.vocabulary, ByteLevel(add_prefix_space=False), list[int]()
        matched_first = vocabulary.added.keys() | vocabulary.matched_spaces
        for is_added, run in itertools.groupby(ids, matched_first.__contains__):
            if is_added:
                result += run
            else:
                words = splitter.pre_tokenize_str(vocabulary.spell(run).decode(errors="replace"))
                result += [token.id for word, _ in words for token in self._by_merges.tokenize(word)]
        return result

    def _without_differences(self, text: str) -> str:
        """Keeps the tokens that both pre-tokenizers give at the same place."""

        def placed(ids: list[int]) -> list[tuple[int, int]]:
            ends = itertools.accumulate(len(self.vocabulary.spell([id])) for id in ids)
            return list(zip(ends, ids, strict=True))

        assert self.model
        ids = oracle_of(self.model).encode(text) or []
        theirs = set(placed(self._retokenized(ids)))
        kept = [id for end, id in placed(ids) if (end, id) in theirs]
        return text if kept == ids else self.vocabulary.spell(kept).decode(errors="ignore")


@dataclass(frozen=True)
class WholePieces(ByMerges, Signature):
    """The text is cut otherwise at a token that no merges lead to, and that the oracle takes whole."""

    name = "whole_pieces"
    kinds = TEXTUAL

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        both = isinstance(expected, list) and isinstance(actual, list)
        return both and actual == [id for each in expected for id in self._merged(each)]

    def without(self, input: Any) -> Any:
        return _walk(input, self._without_whole, list)

    def _merged(self, id: int) -> list[int]:
        if id not in self.vocabulary.pieces:
            return [id]
        return [token.id for token in self._by_merges.tokenize(self._by_merges.id_to_token(id))]

    def _without_whole(self, text: str) -> str:
        assert self.model
        ids = oracle_of(self.model).encode(text) or []
        kept = [id for id in ids if self._merged(id) == [id]]
        return text if kept == ids else self.vocabulary.spell(kept).decode(errors="ignore")


@dataclass(frozen=True)
class IdTrigger(Shaped, Signature):
    """The input holds one of some ids, and the output shows `actual`."""

    name = "ids"
    kinds = ("ids", "id lists", "prompt", "penalty", "files")
    actual: str = ""
    ranges: list[list[int]] = field(default_factory=list)  # inclusive
    which: Literal["", "no token", "part of a character"] = ""

    def __post_init__(self) -> None:
        regex.compile(self.actual), regex.compile(self.differs_in or "")
        if self.which not in ("", "no token", "part of a character"):
            raise ValueError('which is "no token" or "part of a character"')
        if not (self.ranges or self.which) or any(len(bounds) != 2 for bounds in self.ranges):
            raise ValueError("it needs `which`, or `ranges` as a list of [first, last] pairs")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return self.without(input) != input and _found(self.actual, actual) and self.fits(expected, actual)

    def without(self, input: Any) -> Any:
        return _walk(input, str, lambda ids: [id for id in ids if not self._triggers(id)])

    def _triggers(self, id: int) -> bool:
        if self.which == "no token":
            return id not in self.vocabulary.pieces and id not in self.vocabulary.added
        if self.which == "part of a character":
            return id in self.vocabulary.pieces and id not in self.vocabulary.words
        return any(first <= id <= last for first, last in self.ranges)


def _swapped(expected: Any, actual: Any, right: int, wrong: int) -> bool:
    ids, got = ([each] if type(each) is int else each for each in (expected, actual))
    if not (isinstance(ids, list) and isinstance(got, list)):
        return False
    # A claim may keep only some ids of an output, and the wrong one is then not among them.
    return got in ([wrong if id == right else id for id in ids], [id for id in ids if id != right])


def _found(pattern: str, value: Any) -> bool:
    return regex.search(pattern, value if isinstance(value, str) else json.dumps(value)) is not None


def _walk(value: Any, on_text: Callable[[str], str], on_ids: Callable[[list[int]], list[int]]) -> Any:
    if isinstance(value, str):
        return on_text(value)
    if isinstance(value, dict):
        return value | {
            key: _walk(value[key], on_text, on_ids) for key in value.keys() & {"content", "pattern", "prompt"}
        }
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return on_ids(value)
    return [_walk(item, on_text, on_ids) for item in value] if isinstance(value, list) else value
