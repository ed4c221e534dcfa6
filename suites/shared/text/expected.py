"""What a tokenizer should give. Each function is cached, so that its answers are shared by all runtimes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle, oracle_of
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import NotJudged, named
from llm_conformance.suites.shared.text.texts import names

Expected = Callable[[Any], Any]
NO_ORACLE = NotJudged("no-oracle", "the model's tokenizer file does not determine the answer")
DISPUTED_TOKEN = NotJudged("disputed-token", "the text has an added token that runtimes may match or not")


def optional_oracle(model: Model) -> Oracle | None:
    try:
        return oracle_of(model)
    except Unsupported:
        return None


def settled(vocabulary: Vocabulary, text: str, parses: bool | None) -> bool:
    """Whether runtimes owe one answer on this text. With `parses` None, only ordinary text counts."""
    found = vocabulary.added_in(text)
    if parses is None:
        return not found
    # With parsing off, runtimes differ on whether an added token that is not special is still matched.
    return all(token.text in (names(vocabulary) if parses else vocabulary.controls) for token in found)


def _or_not_judged(value: Any) -> Any:
    return NO_ORACLE if value is None else value


@named
def ids_of(oracle: Oracle, parses: bool | None = None) -> Expected:
    vocabulary = oracle.vocabulary
    lacking = set(range(256)) - vocabulary.byte_ids.keys() if vocabulary.spelling == "byte-level" else set()

    def expected(text: str) -> Any:
        if not settled(vocabulary, text, parses):
            return DISPUTED_TOKEN
        # Runtimes differ on whether the neighbours of such a byte may merge.
        if lacking and not lacking.isdisjoint(text.encode()):
            return NotJudged("byte-without-token", "the text has a byte for which there is no token")
        return _or_not_judged(oracle.encode(text, parse=bool(parses)))

    return expected


@cache
def text_of(oracle: Oracle, skip: bool = False) -> Expected:
    def expected(ids: list[int]) -> Any:
        return NO_ORACLE if oracle.vocabulary.text(ids) is None else _or_not_judged(oracle.decode(ids, skip))

    return expected


@cache
def spelled(vocabulary: Vocabulary) -> Expected:
    """The text that some ids spell. It needs no oracle, and is None where any text will do."""

    def expected(ids: list[int]) -> str | None:
        if vocabulary.spelling == "other" or vocabulary.unknown_id in ids:
            return None
        if vocabulary.spelling == "sentencepiece" and len(ids) > 1:
            return vocabulary.text(ids)  # one bad byte may spoil its whole run of byte tokens
        return vocabulary.spell(ids).decode(errors="replace")

    return expected


@cache
def restored(model: Model, parses: bool | None = None, framed: bool = False) -> Expected:
    """A text as it should come back: itself, less what the model's files lose. `framed` adds BOS and EOS."""
    vocabulary, oracle = vocabulary_of(model), optional_oracle(model)
    before, after = declared_frame(model) if framed else ([], [])

    def expected(text: str) -> Any:
        if not settled(vocabulary, text, parses):
            return DISPUTED_TOKEN
        if not vocabulary.losses:
            return f"{vocabulary.text(before)}{text}{vocabulary.text(after)}"
        if oracle:
            ids = oracle.encode(text, parse=bool(parses))
            if ids is None or vocabulary.unknown_id in ids:  # each runtime shows an unknown in its own way
                return NO_ORACLE
            return _or_not_judged(oracle.decode(before + ids + after))
        return text if not framed and _surely_kept(vocabulary, text) else NO_ORACLE

    return expected


def _surely_kept(vocabulary: Vocabulary, text: str) -> bool:
    """Without an oracle, claim only the texts that none of the declared losses can touch."""
    if vocabulary.normalizes or vocabulary.spelling == "other" or vocabulary.added_in(text) or "▁" in text:
        return False
    return all(byte in vocabulary.byte_ids for byte in text.encode())


@cache
def declared_frame(model: Model) -> tuple[list[int], list[int]]:
    """The ids that the files put around each text. Raises Unsupported where they do not settle it."""
    vocabulary, oracle = vocabulary_of(model), optional_oracle(model)
    frame = oracle.frame() if oracle else None
    adds = {
        role: model.setting(f"tokenizer.ggml.add_{role}_token")
        if model.lone_gguf
        else model.tokenizer_config.get(f"add_{role}_token")
        for role in ("bos", "eos")
    }
    if frame is None and adds["bos"] is None:
        raise Unsupported("the model's files do not say whether BOS is added")
    sides = []
    for side, (role, wanted) in enumerate(adds.items()):
        id = vocabulary.ids.get(model.token(role) or "")
        ids = frame[side] if frame else [id] if wanted and id is not None else []
        if wanted is not None and wanted != bool(ids):
            raise Unsupported(f"the model's files disagree on adding {role.upper()}; see the files runtime")
        sides.append(ids)
    return sides[0], sides[1]
