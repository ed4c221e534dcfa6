"""Tells a tie in a model's top-k, which rounding decides, from a fault of its cache."""

from dataclasses import replace

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.harness.api import Failure, NotJudged, Pipeline
from llm_conformance.suites.model.controls import Cache, related
from llm_conformance.suites.model.histories import as_steps, is_history

OTHER_SEEDS = (1, 2)
TIE = NotJudged("top-k-tie", "experts or keys tie in a top-k, so the logits have no single right value")


def excuse_tie(cache: Cache, failure: Failure) -> NotJudged | None:
    """A tie needs a choice: with the same weights, the difference must go once the top-k takes everything.

    So would a fault in the code that chooses. Unlike that, a tie also goes under other weights, or
    makes uncached passes disagree with each other.
    """
    if failure.raised or not _holds_in_variant(cache, failure, select_all=True):
        return None
    by_chance = any(_holds_in_variant(cache, failure, seed=seed) for seed in OTHER_SEEDS)
    if by_chance or any(_oracle_varies(cache, chunks) for chunks in _chunks_by_row(failure)):
        return TIE
    return None


def _holds_in_variant(cache: Cache, failure: Failure, **change: int) -> bool:
    claim, oracle = failure.claim, failure.claim.expected
    try:
        other = cache.twin.variant(**cache.twin_size, **change)
        if isinstance(oracle, Pipeline):
            oracle = replace(oracle, loaded=other)
        actual, expected = replace(claim.pipeline, loaded=other)(failure.input), oracle(failure.input)
    except (Unsupported, CannotJudge):  # there is no such twin, so no tie is shown
        return False
    return related(claim.relation, actual, expected)


def _oracle_varies(cache: Cache, chunks: list[list[int]]) -> bool:
    """Equal tokens can tie under any weights. Then uncached passes of different lengths disagree."""
    if cache.holds_first:
        chunks = [list(cache.holds_first), *chunks]
    uncached = replace(cache, against_itself=False).oracle()
    whole, *parts = (uncached(chunks[:end]) for end in range(len(chunks), 0, -1))
    if any(isinstance(each, Raised) for each in (whole, *parts)):
        return False
    return not all(cache.relation(part, whole[: len(part)]) for part in parts)


def _chunks_by_row(failure: Failure) -> list[list[list[int]]]:
    """What was fed to each row of a cache. Generation may have cut its tokens anywhere."""
    if isinstance(failure.input, dict):
        answers = [each for each in failure.actual if isinstance(each, dict) and "prompt" in each]
        return [[[token] for token in each["prompt"] + each["tokens"]] for each in answers]
    fed = [value for step, value in as_steps(failure.input) if step == "extend"]
    if is_history(failure.input):
        return [fed]
    return [[rows[at] for rows in fed if at < len(rows)] for at in range(max(map(len, fed), default=0))]
