"""Text must survive encoding and decoding, and every id that a model can generate must decode."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain, islice, product
from typing import Any

from llm_conformance.adapters.protocol import NAMES_SPARE_ROWS, SPLITS, STREAM_TRIMS
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Effort,
    Failure,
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
from llm_conformance.suites.shared.relations import is_below, is_consistent_stream, same_text_ignoring_fffd
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import (
    expected_encoding,
    expected_roundtrip,
    expected_text_from_token_bytes,
    reference_tokenizer_or_none,
)
from llm_conformance.suites.shared.text.summaries import explain_wrong_output
from llm_conformance.suites.tokenizer.decoded_text import claim_options_for_decoded_text

MAX_SLOWDOWN_FOR_8X_INPUT = 25  # for 8 times the input: linear code takes about 8 to 11, quadratic about 64
SKIP_TEXT_THAT_RUNTIME_CHUNKS = NotJudged(
    "split-on-purpose", "the runtime documents that it splits text of this length into chunks"
)


@rule(
    "roundtrip.text",
    dict.fromkeys(["ordinary text", "special tokens", "default flags"], "text"),
    reports_loading=Tokenizer,
)
def test_text_survives_encode_and_decode(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Decoding a text's ids gives the text back, apart from changes that the model's files require. This also
    holds next to special tokens, and with the runtime's default flags.
    """
    allowed = claim_options_for_decoded_text(model, also_allow=lambda text, actual: actual == text)
    encode, decode = (
        tokenizer.operation(Tokenizer.encode, adds=False),
        tokenizer.operation(Tokenizer.decode, skips=False),
    )
    ordinary = [sweeps.pre_tokenizer_edge_case_texts(vocabulary, check.effort), texts.texts(vocabulary)]
    check.that("ordinary text", encode.then(decode), expected_roundtrip(model), *ordinary, **allowed)

    for operation in tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False):
        with_added_tokens = [
            sweeps.added_tokens_in_every_context(vocabulary),
            texts.texts_with_added_tokens(vocabulary),
        ]
        check.that(
            "special tokens",
            operation.then(decode),
            expected_roundtrip(model, operation.traits["parses"]),
            *with_added_tokens,
            **allowed,
        )

    encode_default = tokenizer.operation(Tokenizer.encode, default=True)
    decode_default = tokenizer.operation(Tokenizer.decode, default=True)
    if encode_default.traits["adds"] not in (False, "declared") and not decode_default.traits["skips"]:
        encode_default = encode  # special.bos checks the BOS and EOS that a runtime adds by its own choice
    by_default = encode_default.then(decode_default)
    if by_default.name != encode.then(decode).name:
        with_bos_eos = bool(encode_default.traits["adds"]) and not decode_default.traits["skips"]
        if check.effort is Effort.DEFAULT:  # flags rarely depend on how the text is split
            ordinary = [
                sweeps.pre_tokenizer_edge_case_texts(vocabulary, Effort.QUICK),
                texts.texts(vocabulary, 300),
            ]
        check.that(
            "default flags", by_default, expected_roundtrip(model, None, with_bos_eos), *ordinary, **allowed
        )


@rule("roundtrip.text", {"declared loss": "text"})
def test_warn_if_tokenizer_file_is_lossy(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """If the model's files themselves change text, that is reported once, as a warning on the library that
    defines their format.
    """
    oracle = reference_tokenizer_or_none(model)
    if not (
        oracle and vocabulary.reasons_roundtrip_is_lossy and str(oracle.library) == tokenizer.runtime.path
    ):
        return
    probes = chain(
        sweeps.pre_tokenizer_edge_case_texts(vocabulary, check.effort).members(),
        sweeps.texts_for_every_code_point(Effort.QUICK).members(),
    )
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
        explain=lambda _: (
            "Encoding and then decoding changes some text, because of how the model's tokenizer file is "
            f"configured: {'; '.join(vocabulary.reasons_roundtrip_is_lossy)}."
        ),
    )


@rule("roundtrip.every_id", {"single ids": "ids", "any ids": "ids"})
def test_every_token_id_decodes(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Every id that the model can generate decodes without an error and without extra text."""

    def is_allowed_placeholder(ids: list[int], actual: str) -> bool:
        """An added token may decode to nothing, and a reserved one to the runtime's own name for it."""
        token = vocabulary.added.get(ids[0]) if len(ids) == 1 else None
        looks_like_placeholder = re.fullmatch(r"<\|\w+\|>", actual)
        if token is None and tokenizer.limit(NAMES_SPARE_ROWS) and len(ids) == 1:
            return bool(looks_like_placeholder) and ids[0] not in vocabulary.pieces
        return token is not None and (not actual or bool(token.reserved and looks_like_placeholder))

    allowed = claim_options_for_decoded_text(
        model, may_drop_space=vocabulary.decoding_may_drop_leading_space, also_allow=is_allowed_placeholder
    )
    for operation in tokenizer.operations(Tokenizer.decode):
        unpacked = check.effort is Effort.NIGHTLY and not operation.traits["remote"]
        ids = [
            sweeps.byte_special_and_unassigned_ids(vocabulary),
            sweeps.ids_of_valid_utf8_tokens(vocabulary, check.effort, check.options.seed, unpacked),
        ]
        check.that(
            "single ids",
            operation,
            expected_text_from_token_bytes(vocabulary),
            *ids,
            **allowed | {"relation": same_text_ignoring_fffd},
        )
    mixed = tokenizer.operation(Tokenizer.decode, skips=False)
    check.that(
        "any ids",
        mixed,
        lambda _: None,
        texts.random_unrestricted_id_lists(vocabulary),
        relation=same_text_ignoring_fffd,
    )


@rule("roundtrip.stream", {"streaming": "ids"})
def test_streaming_decode_matches_full_decode(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Each of a runtime's streaming decoders produces the same text as decoding all ids at once."""
    tokenizer.operation(Tokenizer.stream)
    allowed = claim_options_for_decoded_text(
        model,
        may_drop_space=vocabulary.decoding_may_drop_leading_space or bool(tokenizer.limit(STREAM_TRIMS)),
    )
    for operation in tokenizer.operations(Tokenizer.stream):
        sources: list[Source] = [
            sweeps.byte_special_and_unassigned_ids(vocabulary),
            sweeps.streaming_edge_case_id_lists(vocabulary),
            sweeps.added_token_ids_in_every_context(vocabulary),
        ]
        sources += [
            texts.random_valid_utf8_id_lists(vocabulary),
            texts.id_lists_with_added_tokens(vocabulary),
            texts.random_unrestricted_id_lists(vocabulary),
        ]
        if check.effort.pick(False, not operation.traits["slow"], True):
            sources.append(
                sweeps.ids_of_valid_utf8_tokens(vocabulary, check.effort, check.options.seed, False)
            )
        expected = _expected_streamed_text(vocabulary, operation.traits["never_flushes"])
        check.that(
            "streaming", operation, expected, *sources, **allowed | {"relation": same_text_ignoring_fffd}
        )


@rule("roundtrip.stream", {"stream state": "ids"})
def test_streaming_decoder_is_prompt_and_keeps_records(
    tokenizer: Loaded, vocabulary: Vocabulary, check: Check
) -> None:
    """It holds back at most the last word, and its record of the text and ids is that of its own stream."""
    for operation in tokenizer.operations(Tokenizer.stream_state):
        ids = {text: id for id, text in vocabulary.utf8_tokens.items() if text in ("a", " a", " ", ".", "\n")}
        id_lists = [list(members) for size in (1, 3) for members in product(ids.values(), repeat=size)]
        byte_ids = [vocabulary.token_id_by_byte.get(byte, -1) for byte in "語".encode()]
        if " a" in ids and -1 not in byte_ids:
            id_lists += [[ids[" a"], *byte_ids[:count]] for count in (1, 2, 3)]
        check.that(
            "stream state",
            operation,
            lambda ids: {"ids": ids, "incomplete": vocabulary.text(ids) is None},
            Sweep(id_lists.copy),
            relation=is_consistent_stream,
            explain=explain_wrong_output(_describe_inconsistent_stream),
        )


def _describe_inconsistent_stream(failure: Failure) -> str:
    state = failure.actual
    return (
        f"Streaming the ids {failure.input} emits {state['before_flush']!r} before the stream ends, and "
        f"{state['streamed']!r} in all. The decoder records the text {state['text']!r} and the ids "
        f"{state['ids']}."
    )


@cache
def _expected_streamed_text(vocabulary: Vocabulary, never_flushes: bool) -> Callable[[list[int]], str | None]:
    def expected(ids: list[int]) -> str | None:
        text = expected_text_from_token_bytes(vocabulary)(ids)
        # A decoder with no final flush must hold back what could be an incomplete character.
        return None if never_flushes and text and text.endswith("\ufffd") else text

    return expected


@rule("roundtrip.long_runs", dict.fromkeys(["growth", "long ids", "long text"], "run"))
def test_long_repeated_texts_encode_correctly(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Long, repetitive texts give the right ids in roughly linear time. Up to a megabyte is either encoded or
    rejected with a documented error, and 8 times the input takes less than 25 times as long.
    """
    encode, decode = (
        tokenizer.operation(Tokenizer.encode, adds=False),
        tokenizer.operation(Tokenizer.decode, skips=False),
    )
    clock = "perf_counter" if encode.traits["remote"] else "process_time"
    timed = Pipeline(tokenizer).then(
        steps.slowdown, encode=encode.function, limit=MAX_SLOWDOWN_FOR_8X_INPUT, clock=clock
    )
    # One character of each class, and one that most vocabularies can encode only as bytes.
    patterns = "a " if check.effort is Effort.QUICK else "a !語😀"
    runs = [Given([{"pattern": pattern, "times": 8000}]) for pattern in patterns]
    linear = check.that(
        "growth",
        timed,
        lambda _: MAX_SLOWDOWN_FOR_8X_INPUT,
        *runs,
        relation=is_below,
        stop_at_first=True,
        explain=explain_wrong_output(_describe_slowdown),
    )
    if not linear:
        check.note("Encoding time is not linear in the input, so the longest texts were not tried.")
    long_runs = sweeps.long_repeated_texts(check.effort if linear else Effort.QUICK)

    def is_split_on_purpose(run: dict[str, Any]) -> bool:
        limit, length = tokenizer.limit(SPLITS), len(run["pattern"]) * run["times"]
        is_single_run = len({character.isspace() for character in run["pattern"]}) == 1
        return bool(limit) and length > limit["run" if is_single_run else "text"]

    def keeps_prefix_space(run: dict[str, Any], actual: Any, _: Any) -> bool:
        return vocabulary.adds_prefix_space and actual == steps.length_and_hash(
            " " + run["pattern"] * run["times"]
        )

    # If the right ids are not known, the text must at least survive the round trip.
    oracle = reference_tokenizer_or_none(model)
    by_ids = [run for run in long_runs.members() if oracle and not is_split_on_purpose(run)]
    if limit := tokenizer.limit(SPLITS):
        by_ids.append({"pattern": "a", "times": limit["run"]})  # the longest run that must not be split
    by_text = [run for run in long_runs.members() if run not in by_ids]
    pipeline = Pipeline(tokenizer).then(steps.encode_run, encode=encode.function)
    if oracle:
        expected_ids_fingerprint = _expected_length_and_hash(expected_encoding(oracle), check.effort)
        check.that(
            "long ids",
            pipeline,
            lambda run: (
                SKIP_TEXT_THAT_RUNTIME_CHUNKS if is_split_on_purpose(run) else expected_ids_fingerprint(run)
            ),
            replace(long_runs, members=by_ids.copy),
            explain=explain_wrong_output(_describe_wrong_ids_for_long_text),
            stop_at_first=True,
        )
    if tokenizer.limit(SPLITS) or not oracle:
        check.that(
            "long text",
            pipeline.using(decode=decode.function),
            _expected_length_and_hash(expected_roundtrip(model), check.effort),
            replace(long_runs, members=by_text.copy),
            explain=explain_wrong_output(_describe_long_text_roundtrip_failure),
            allows=keeps_prefix_space,
            stop_at_first=True,
        )


def _describe_slowdown(failure: Failure) -> str:
    return (
        f"Encoding time is not linear on a long run of {failure.input['pattern']!r}. Text that is 8 times "
        f"longer takes {failure.actual:.0f} times as long, and the limit is {MAX_SLOWDOWN_FOR_8X_INPUT}."
    )


def _describe_wrong_ids_for_long_text(failure: Failure) -> str:
    return (
        f"{_describe_repeated_text(failure.input)} is encoded to different ids than the model's tokenizer "
        f"file gives. {_describe_length_difference(failure, 'tokens')}"
    )


def _describe_long_text_roundtrip_failure(failure: Failure) -> str:
    return (
        f"{_describe_repeated_text(failure.input)} is changed by encoding and decoding it. "
        f"{_describe_length_difference(failure, 'characters')}"
    )


def _describe_repeated_text(run: dict[str, Any]) -> str:
    return f"The text {run['pattern']!r} repeated {run['times']:,} times"


def _describe_length_difference(failure: Failure, unit: str) -> str:
    expected, actual = failure.expected["length"], failure.actual["length"]
    if expected == actual:
        return f"The number of {unit} is correct, but some of them differ."
    return f"Expected {expected:,} {unit}, got {actual:,}."


@cache
def _expected_length_and_hash(
    expected: Callable[[str], Any], effort: Effort
) -> Callable[[dict[str, Any]], Any]:
    def fingerprint(text: str) -> Any:
        value = expected(text)
        return value if isinstance(value, NotJudged) else steps.length_and_hash(value)

    @cache
    def cached_fingerprint(pattern: str, times: int) -> Any:
        key = ["run", pattern, times]
        [value] = disk_cached(effort, expected, key, lambda: [fingerprint(pattern * times)])
        return value

    return lambda run: cached_fingerprint(run["pattern"], run["times"])
