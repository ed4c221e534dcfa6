"""Every sound answer to a script. Where the protocol leaves a choice, each one is listed."""

import json
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cache, cached_property
from itertools import groupby, takewhile
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.conversions.gguf_tokenizer import LOOKS_SPECIAL
from llm_conformance.fixtures.gguf_vocabulary import STOPS_BY_NAME
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.words import encoder_of, words_of
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Failure, NotJudged, plain_summary
from llm_conformance.suites.shared.text.expected import optional_oracle

UNSCRIPTABLE = NotJudged("unscriptable", "the scripted model cannot be made to say that answer")


class Answers:
    def __init__(self, model: Model) -> None:
        self.model, self.vocabulary, self.words = model, vocabulary_of(model), words_of(model)
        self.digest = f"{self.vocabulary.digest}{self.stops}{self.words.selectors}"

    @cached_property
    def stops(self) -> list[int]:
        """Those that the model's files name, and first those that a GGUF conveys too."""
        model = self.model
        named: Any
        if model.lone_gguf:
            named = [model.setting(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        else:
            named = model.generation_config.get("eos_token_id", model.text_config.get("eos_token_id"))
        ids = [id for id in (named if isinstance(named, list) else [named]) if isinstance(id, int)]
        if not ids:
            raise Unsupported("the model's files name no stop token; see the files runtime")
        eos = self.vocabulary.ids.get(model.token("eos") or "")
        return sorted(dict.fromkeys(ids), key=lambda id: (id != eos, not self.is_conveyed(id)))

    def is_conveyed(self, stop: int) -> bool:
        """A GGUF has no list of stop tokens. It has the tokenizer's EOS, and llama.cpp knows some by name."""
        return self.model.lone_gguf or self.vocabulary.show(stop) in (self.model.token("eos"), *STOPS_BY_NAME)

    @cached_property
    def first(self) -> int:
        """Scripts begin with this letter, so that only one claim meets what is done to leading whitespace."""
        return max(id for id, text in self.vocabulary.words.items() if text == "A")  # and not its byte

    def can_say(self, ids: list[int]) -> bool:
        return all(id < self.vocabulary.rows and id not in self.words.selectors for id in ids)

    def script(self, ids: list[int], **limits: Any) -> dict[str, Any]:
        """The model says the ids, and ends its turn with room to spare."""
        return {"ids": [*ids, self.stops[0]], "stop": [], "max_tokens": len(ids) + 3} | limits

    def texts(self, ids: list[int]) -> Any:
        """A special token may be shown, skipped or end the answer. Stray bytes may go, or become U+FFFD."""
        vocabulary, oracle = self.vocabulary, optional_oracle(self.model)
        if not self.can_say(ids) or set(ids) & set(self.stops):
            return UNSCRIPTABLE
        plain = [id for id in ids if id in vocabulary.pieces or not _may_be_skipped(vocabulary, id)]
        forms = [ids, plain, list(takewhile(plain.__contains__, ids))]
        texts = [vocabulary.spell(form).decode(errors="replace") for form in forms]
        broken = any(vocabulary.text(form) is None for form in forms)
        if broken and oracle:  # to SentencePiece's decoder, one stray byte spoils its whole run of bytes
            texts += [text for form in forms if (text := oracle.decode(form)) is not None]
        if broken and vocabulary.spelling == "sentencepiece" and not self.model.file("tokenizer.json"):
            texts += [_without_broken_runs(vocabulary, form) for form in forms]
        spaced = vocabulary.trims and not all(id in vocabulary.pieces for id in ids)  # a dummy space or none
        return {"texts": list(dict.fromkeys(texts)), "ignored": "\ufffd" * broken + " " * spaced}

    def endings(self, script: dict[str, Any]) -> Any:
        """Each [text, finish_reason]. Of two reasons to end that come with one token, either may be given."""
        ids, limit = script["ids"], script["max_tokens"]
        stops = [script["stop"]] if isinstance(script["stop"], str) else script["stop"]
        ends = limit <= len(ids) or set(ids) & set(self.stops)  # a stored script may be another model's
        for count, id in enumerate(ids[:limit] if ends and self.can_say(ids) else [], start=1):
            if id not in self.stops and id not in self.vocabulary.pieces:
                break
            said = self.vocabulary.spell(ids[: count - (id in self.stops)])
            cuts = [said[: said.index(stop)] for stop in map(str.encode, stops) if stop in said]
            reasons = ["stop"] * bool(cuts or id in self.stops) + ["length"] * (count == limit)
            if reasons:
                forms = [
                    cut.decode(errors=errors) for cut in cuts or [said] for errors in ("ignore", "replace")
                ]
                return [[text, reason] for text in dict.fromkeys(forms) for reason in reasons]
        return UNSCRIPTABLE

    def encode(self, text: str) -> list[int]:
        """As it is cut in the middle of an answer."""
        ids = encoder_of(self.model)("A" + text)
        whole = self.vocabulary.text(ids[1:]) == text and all(id in self.vocabulary.pieces for id in ids)
        return ids[1:] if whole else self.in_bytes(text.encode())

    def in_bytes(self, content: bytes) -> list[int]:
        """Nothing, if the vocabulary lacks one of them."""
        found = self.vocabulary.byte_ids
        return [found[byte] for byte in content] if all(byte in found for byte in content) else []

    def spelled(self, ids: list[int]) -> str:
        shown = [repr(self.vocabulary.show(id)).replace("\\\\x", "\\x") for id in ids]
        return " ".join(shown[:12]) + f" and {len(ids) - 12} more tokens" * (len(ids) > 12)

    def asked(self, failure: Failure) -> str:
        script = failure.input
        limits = [f"stop {json.dumps(script['stop'], ensure_ascii=False)}"] * bool(script["stop"])
        limits += [f"max_tokens {script['max_tokens']}"] * (script["max_tokens"] <= len(script["ids"]))
        return (
            f"The model says {self.spelled(script['ids'])}{', with ' * bool(limits)}{' and '.join(limits)}."
        )


answers_of = cache(Answers)


def _without_broken_runs(vocabulary: Vocabulary, ids: list[int]) -> str:
    """In a converted SentencePiece file, one stray byte voids its whole run of byte tokens."""
    first = vocabulary.byte_ids.get(0, 0)  # the 256 byte tokens are consecutive
    runs = groupby(ids, range(first, first + 256).__contains__)
    return "".join("\ufffd" if (text := vocabulary.text(run)) is None else text for _, run in runs)


def _may_be_skipped(vocabulary: Vocabulary, id: int) -> bool:
    """Converters also take what only looks like a special token for one."""
    token = vocabulary.added.get(id)
    if token is None or token.special or token.disputed or token.reserved:
        return True
    return token.text.startswith("<|") or re.fullmatch(LOOKS_SPECIAL, token.text) is not None


def nearest(sound: list[Any], actual: Any) -> Any:
    """The one of several sound answers that a report holds against the wrong one."""
    return max(sound, key=lambda each: SequenceMatcher(None, repr(each), repr(actual)).ratio())


def explaining(say: Callable[[Failure], str], wrong: Callable[[Failure], str]) -> Callable[[Failure], str]:
    """`say` tells what was asked, and `wrong` what came of it where the server did answer."""

    def explain(failure: Failure) -> str:
        raised = failure.raised
        if raised and raised.type in raised.FATAL:
            came = plain_summary(failure)
        else:
            came = f"The request fails: {raised.message.rstrip('.')}." if raised else wrong(failure)
        return f"{say(failure).removesuffix('.')}: {re.sub('^[A-Z](?=[a-z ])', lambda c: c[0].lower(), came)}"

    return explain
