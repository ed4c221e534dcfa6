"""What goes into a tokenizer comes out again, and whatever a model emits can be decoded."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import Any

from llm_conformance.adapters.protocol import NAMES_SPARE_ROWS, SPLITS, STREAM_TRIMS
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Effort,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    Source,
    Sweep,
    cut,
    disk_cached,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.relations import below, same_text
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import ids_of, optional_oracle, restored, spelled
from llm_conformance.suites.tokenizer.allowances import decoding

MOST_SLOWDOWN = 25  # for 8 times the input: linear code takes about 8 to 11, quadratic about 64
SPLIT = NotJudged("split-on-purpose", "the runtime documents that it splits so long a text")


@rule(
    "roundtrip.text",
    dict.fromkeys(["ordinary text", "special tokens", "default flags"], "text"),
    reports_loading=Tokenizer,
)
def test_text(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Decoding a text's ids gives the text back, up to what the model's files lose. That holds beside special
    tokens too, and with the runtime's default flags.
    """
    allowed = decoding(model, also=lambda text, actual: actual == text)
    encode, decode = (
        tokenizer.operation(Tokenizer.encode, adds=False),
        tokenizer.operation(Tokenizer.decode, skips=False),
    )
    ordinary = [sweeps.seams(vocabulary, check.effort), texts.texts(vocabulary)]
    check.that("ordinary text", encode.then(decode), restored(model), *ordinary, **allowed)

    for operation in tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False):
        named = [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)]
        check.that(
            "special tokens",
            operation.then(decode),
            restored(model, operation.traits["parses"]),
            *named,
            **allowed,
        )

    encode_default = tokenizer.operation(Tokenizer.encode, default=True)
    decode_default = tokenizer.operation(Tokenizer.decode, default=True)
    if encode_default.traits["adds"] not in (False, "declared") and not decode_default.traits["skips"]:
        encode_default = encode  # a frame of the runtime's own choice is for special.bos to judge
    by_default = encode_default.then(decode_default)
    if by_default.name != encode.then(decode).name:
        framed = bool(encode_default.traits["adds"]) and not decode_default.traits["skips"]
        check.that("default flags", by_default, restored(model, None, framed), *ordinary, **allowed)


@rule("roundtrip.text", {"declared loss": "text"})
def test_declared_loss(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A loss that the files ask for is a warning, given once, on the library that defines them."""
    oracle = optional_oracle(model)
    if not (oracle and vocabulary.losses and str(oracle.library) == tokenizer.runtime.path):
        return
    probes = chain(sweeps.seams(vocabulary, check.effort).members(), sweeps.unicode(Effort.QUICK).members())
    lossy = (
        text for text in probes if (ids := oracle.encode(text)) is not None and oracle.decode(ids) != text
    )
    example = list(islice(lossy, 1))
    check.that(
        "declared loss",
        tokenizer.operation(Tokenizer.encode, adds=False).then(
            tokenizer.operation(Tokenizer.decode, skips=False)
        ),
        lambda text: text,
        Sweep(lambda: example, shrinker=cut),
        warn=lambda failure: not failure.raised,
        explain=lambda _: f"This tokenizer loses text by its own files: {'; '.join(vocabulary.losses)}.",
    )


@rule("roundtrip.every_id", {"single ids": "ids", "any ids": "ids"})
def test_every_id(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Every id that the model can emit decodes, without a crash and without invented text."""

    def has_own_name(ids: list[int], actual: str) -> bool:
        """An added token may decode to nothing, and a reserved one to the runtime's own name for the slot."""
        token = vocabulary.added.get(ids[0]) if len(ids) == 1 else None
        own_name = re.fullmatch(r"<\|\w+\|>", actual)
        if token is None and tokenizer.limit(NAMES_SPARE_ROWS) and len(ids) == 1:
            return bool(own_name) and ids[0] not in vocabulary.pieces
        return token is not None and (not actual or bool(token.reserved and own_name))

    allowed = decoding(model, trims=vocabulary.trims, also=has_own_name)
    for operation in tokenizer.operations(Tokenizer.decode):
        alone = check.effort is Effort.NIGHTLY and not operation.traits["remote"]
        ids = [sweeps.odd_ids(vocabulary), sweeps.whole_ids(vocabulary, alone)]
        check.that("single ids", operation, spelled(vocabulary), *ids, **allowed | {"relation": same_text})
    mixed = tokenizer.operation(Tokenizer.decode, skips=False)
    check.that("any ids", mixed, lambda _: None, texts.any_id_lists(vocabulary), relation=same_text)


@rule("roundtrip.stream", {"streaming": "ids"})
def test_stream(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Streamed pieces join to the text of the whole, in each of a runtime's decoders."""
    tokenizer.operation(Tokenizer.stream)
    allowed = decoding(model, trims=vocabulary.trims or bool(tokenizer.limit(STREAM_TRIMS)))
    for operation in tokenizer.operations(Tokenizer.stream):
        sources: list[Source] = [
            sweeps.odd_ids(vocabulary),
            sweeps.id_seams(vocabulary),
            sweeps.id_neighbours(vocabulary),
        ]
        sources += [
            texts.id_lists(vocabulary),
            texts.id_lists_with_names(vocabulary),
            texts.any_id_lists(vocabulary),
        ]
        if check.effort.pick(False, not operation.traits["slow"], True):
            sources.append(sweeps.whole_ids(vocabulary, False))
        expected = _streamed(vocabulary, operation.traits["never_flushes"])
        check.that("streaming", operation, expected, *sources, **allowed | {"relation": same_text})


@cache
def _streamed(vocabulary: Vocabulary, never_flushes: bool) -> Callable[[list[int]], str | None]:
    def expected(ids: list[int]) -> str | None:
        text = spelled(vocabulary)(ids)
        # A decoder with no call for the end of the text must hold back what may be half a character.
        return None if never_flushes and text and text.endswith("\ufffd") else text

    return expected


@rule("roundtrip.long_runs", dict.fromkeys(["growth", "long ids", "long text"], "run"))
def test_long_runs(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Long and repetitive texts give the right ids, in about linear time. Up to a megabyte is encoded or
    meets a documented refusal, and 8 times the input costs under 25 times the time.
    """
    encode, decode = (
        tokenizer.operation(Tokenizer.encode, adds=False),
        tokenizer.operation(Tokenizer.decode, skips=False),
    )
    clock = "perf_counter" if encode.traits["remote"] else "process_time"
    timed = Pipeline(tokenizer).then(steps.slowdown, encode=encode.function, limit=MOST_SLOWDOWN, clock=clock)
    # One of each class, and one that most vocabularies can spell only in bytes.
    runs = [Given([{"pattern": pattern, "times": 8000}]) for pattern in "a !語😀"]
    linear = check.that("growth", timed, lambda _: MOST_SLOWDOWN, *runs, relation=below, stop_at_first=True)
    if not linear:
        check.note("Time grows faster than the input here, so the longest texts were not tried.")
    long_runs = sweeps.long_runs(check.effort if linear else Effort.QUICK)

    def split_on_purpose(run: dict[str, Any]) -> bool:
        limit, length = tokenizer.limit(SPLITS), len(run["pattern"]) * run["times"]
        unbroken = len({character.isspace() for character in run["pattern"]}) == 1
        return bool(limit) and length > limit["run" if unbroken else "text"]

    def keeps_dummy_space(run: dict[str, Any], actual: Any, _: Any) -> bool:
        return vocabulary.dummy_space and actual == steps.fingerprint(" " + run["pattern"] * run["times"])

    # Where the ids are not known, the text must at least come back.
    oracle = optional_oracle(model)
    by_ids = [run for run in long_runs.members() if oracle and not split_on_purpose(run)]
    by_text = [run for run in long_runs.members() if run not in by_ids]
    pipeline = Pipeline(tokenizer).then(steps.encode_run, encode=encode.function)
    if oracle:
        right_ids = _fingerprinted(ids_of(oracle), check.effort)
        check.that(
            "long ids",
            pipeline,
            lambda run: SPLIT if split_on_purpose(run) else right_ids(run),
            replace(long_runs, members=by_ids.copy),
            stop_at_first=True,
        )
    if tokenizer.limit(SPLITS) or not oracle:
        check.that(
            "long text",
            pipeline.using(decode=decode.function),
            _fingerprinted(restored(model), check.effort),
            replace(long_runs, members=by_text.copy),
            allows=keeps_dummy_space,
            stop_at_first=True,
        )


@cache
def _fingerprinted(expected: Callable[[str], Any], effort: Effort) -> Callable[[dict[str, Any]], Any]:
    def fingerprint(text: str) -> Any:
        value = expected(text)
        return value if isinstance(value, NotJudged) else steps.fingerprint(value)

    @cache
    def of(pattern: str, times: int) -> Any:
        return disk_cached(effort, expected, ["run", pattern, times], lambda: [fingerprint(pattern * times)])[
            0
        ]

    return lambda run: of(run["pattern"], run["times"])
