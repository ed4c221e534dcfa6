"""Distinguishes a cache bug from a tie in a model's top-k over experts or keys, which rounding decides."""

from dataclasses import replace

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.harness.api import Failure, NotJudged, Pipeline
from llm_conformance.suites.model.controls import CacheUnderTest, relation_holds
from llm_conformance.suites.model.histories import as_history, is_single_row_history

OTHER_WEIGHT_SEEDS = (1, 2)
TOP_K_TIE = NotJudged(
    "top-k-tie",
    "two experts or attention keys tie in the model's top-k selection, so rounding decides the logits",
)


def excuse_top_k_tie(cache: CacheUnderTest, failure: Failure) -> NotJudged | None:
    """If a tie caused the mismatch, it disappears when the top-k selects everything, with the same weights.

    A bug in the selection code would disappear then too. So the mismatch must also disappear under other
    weights, or uncached passes must disagree with each other on this input.
    """
    if failure.raised or not _passes_on_twin_variant(cache, failure, select_all=True):
        return None
    depends_on_weights = any(
        _passes_on_twin_variant(cache, failure, seed=seed) for seed in OTHER_WEIGHT_SEEDS
    )
    if depends_on_weights or any(_uncached_passes_disagree(cache, row) for row in _chunks_by_row(failure)):
        return TOP_K_TIE
    return None


def _passes_on_twin_variant(cache: CacheUnderTest, failure: Failure, **change: int) -> bool:
    claim, oracle = failure.claim, failure.claim.expected
    try:
        other = cache.twin.variant(**cache.twin_size, **change)
        if isinstance(oracle, Pipeline):
            oracle = replace(oracle, loaded=other)
        actual, expected = replace(claim.pipeline, loaded=other)(failure.input), oracle(failure.input)
    except (Unsupported, CannotJudge):  # that variant cannot be built, so there is no evidence of a tie
        return False
    return relation_holds(claim.relation, actual, expected)


def _uncached_passes_disagree(cache: CacheUnderTest, chunks: list[list[int]]) -> bool:
    """Equal tokens can tie under any weights. Uncached passes of different lengths then disagree."""
    if cache.holds_first:
        chunks = [list(cache.holds_first), *chunks]
    uncached = replace(cache, reference_uses_cache=False).oracle()
    whole, *prefixes = (uncached(chunks[:end]) for end in range(len(chunks), 0, -1))
    if any(isinstance(result, Raised) for result in (whole, *prefixes)):
        return False
    return not all(cache.relation(prefix, whole[: len(prefix)]) for prefix in prefixes)


def _chunks_by_row(failure: Failure) -> list[list[list[int]]]:
    """The chunks that each row was fed. Generation may chunk anywhere, so there each token is a chunk."""
    if isinstance(failure.input, dict):
        outputs = [output for output in failure.actual if isinstance(output, dict) and "prompt" in output]
        return [[[token] for token in output["prompt"] + output["tokens"]] for output in outputs]
    fed = [value for step, value in as_history(failure.input) if step == "extend"]
    if is_single_row_history(failure.input):
        return [fed]
    row_count = max(map(len, fed), default=0)
    return [[rows[index] for rows in fed if index < len(rows)] for index in range(row_count)]
