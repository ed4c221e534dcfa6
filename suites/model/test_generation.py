"""What a runtime computes from a checkpoint, and what its generation makes of particular ids."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import ModelConfig, ShortHead, Twin
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.config import only_in_rope_parameters
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES, WINDOW, numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import Reference, lacks
from llm_conformance.fixtures.weights import read_weights
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Failure,
    Generated,
    Given,
    Loaded,
    Runtime,
    Sweep,
    rule,
)
from llm_conformance.suites.model.answers import same_next_token, show_next_token
from llm_conformance.suites.model.controls import PROBE, cache_classes, config_of
from llm_conformance.suites.model.histories import ORDINARY_IDS, tokens
from llm_conformance.suites.model.measure import TOLERANCE

# Runtimes round Gemma's embedding scale and its GELU differently.
GEMMA_TOLERANCE = 5e-3
# Each length up to twice the window, and some at which RoPE's slowest frequencies count.
LENGTHS = Sweep(lambda: (list(islice(tokens(), size)) for size in (*range(1, 2 * WINDOW + 2), 50, 200)))
PROMPTS = Generated(st.lists(st.sampled_from(ORDINARY_IDS), min_size=1, max_size=3 * WINDOW), 16)


@rule("agreement.logits", {"next token": "prompt"})
def test_logits(runtime: Runtime, model: Model, check: Check) -> None:
    """One checkpoint gives the same distribution in every runtime. It is that of a float64 pass in numpy."""
    if check.options.real_weights or model.model_type not in MODEL_TYPES:
        raise Unsupported(f"runtimes share a checkpoint only for the twins of {', '.join(MODEL_TYPES)}")
    if _misreads_rope(runtime, model):
        check.blocked_by("agreement.config", "the runtime does not read rope_parameters")
        return
    twin, folder = runtime.open(model, Twin), numpy_twin(model).path
    if lack := lacks(read_twin_config(folder)):
        raise Unsupported(f"the reference pass has no {lack}")
    # The reference stands outside the runtime, so in float32 it needs none of the controls.
    exact = (check.options.dtype, check.options.device) == ("float32", "cpu")
    tolerance = TOLERANCE if exact else cache_classes(twin, model)[0].tolerance
    if architecture(model.model_type).gemma_block:
        tolerance = max(tolerance, GEMMA_TOLERANCE)
    check.that(
        "next token",
        twin.operations(Twin.uncached),
        _next_logits(folder),
        LENGTHS,
        PROMPTS,
        relation=partial(same_next_token, tolerance=tolerance),
        show=show_next_token,
        explain=lambda failure: f"After {len(failure.input)} token(s) the logits are not the checkpoint's.",
    )


def _misreads_rope(runtime: Runtime, model: Model) -> bool:
    if not (only_in_rope_parameters(model.config) and runtime.provides(ModelConfig)):
        return False
    read = runtime.open(model, ModelConfig).operation(ModelConfig.read)
    return any(
        read(name) not in (None, value) for name, value in only_in_rope_parameters(model.config).items()
    )


@lru_cache(maxsize=16)  # runtimes share the answers
def _next_logits(folder: Path) -> Callable[[list[int]], Any]:
    reference = Reference(folder)
    return lambda prompt: reference.logits(prompt)[-1:].round(5).tolist()


@rule("pad.no_collision", {"ordinary prompt": "prompt", "generation": "prompt"})
def test_generation_pad(runtime: Runtime, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """With its default options, generation takes no id of ordinary text for padding."""
    if not runtime.provides(Twin):
        return
    twin = runtime.open(model, Twin)
    if not twin.operations(Twin.next_logits):
        return
    cache = cache_classes(twin, model)[0]
    uncached, relation = (
        cache.twin.operation(Twin.uncached),
        partial(same_next_token, tolerance=cache.tolerance),
    )
    for operation in cache.twin.operations(Twin.next_logits):
        right = not isinstance(plain := operation(PROBE), Raised) and relation(plain, uncached(PROBE))
        if not right and cache.blocks_generation(check):
            continue
        options: ClaimOptions = {"relation": relation, "show": show_next_token, "explain": _explain_ordinary}
        if not check.control("ordinary prompt", operation, uncached, PROBE, **options):
            continue
        # A fallback is a small number, which the twin has too. The pad that its own config names is
        # not one, and the model's is judged under `files`.
        ids = [id for id in range(ORDINARY_IDS.stop) if id in vocabulary.pieces and id != _own_pad(twin)]
        check.that(
            "generation",
            operation,
            uncached,
            Sweep(lambda ids=ids: ([id, PROBE[0]] for id in ids), pack=8),  # type: ignore[misc]
            relation=relation,
            show=show_next_token,
            explain=partial(_explain_masked, vocabulary),
        )


def _own_pad(twin: Loaded) -> int | None:
    config = config_of(twin)
    return (config | (config.get("text_config") or {})).get("pad_token_id")


def _explain_ordinary(failure: Failure) -> str:
    what = f"fails: {failure.raised}" if failure.raised else "gives other logits than the uncached pass."
    return f"On an ordinary prompt, generation with default options {what}"


def _explain_masked(vocabulary: Vocabulary, failure: Failure) -> str:
    if failure.raised:
        return _explain_ordinary(failure)
    id = failure.input[0]
    return (
        f"With default options, generation does not see id {id}, which is the text {vocabulary.show(id)!r}. "
        "It seems to be taken for padding: pass the model's pad id."
    )


@rule("weights.input_only_ids", {"penalty applies": "penalty", "penalties": "penalty"})
def test_input_only_ids(runtime: Runtime, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """An id with an embedding row and no head row survives penalties and generation."""
    embedding_rows, head_rows = _row_counts(model)
    ids = [id for id in vocabulary.added if head_rows <= id < embedding_rows]
    if not ids:
        raise Unsupported("every token of this model has a head row")
    if not runtime.provides(ShortHead):
        raise Unsupported(f"{runtime.name} runs no model with more embedding rows than head rows")
    loaded = runtime.open(model, ShortHead, embedding_rows=embedding_rows, head_rows=head_rows)
    word = PROBE[0]
    try:
        for operation in loaded.operations(ShortHead.changed_logits):
            for options in operation.traits["options"]:
                if set(options) & set(operation.traits["effects"]):
                    ordinary = {"prompt": [word, PROBE[1], word], "options": options}
                    details: ClaimOptions = {"relation": any_changed, "explain": _explain_no_penalty}
                    check.control("penalty applies", operation, lambda _: "some ids", ordinary, **details)
            # The word comes again, so that whatever looks for repeats finds the id after it.
            cases = [
                {"prompt": [word, id, word], "options": options}
                for options in operation.traits["options"]
                for id in sorted({min(ids), max(ids)})
            ]
            check.that(
                "penalties",
                operation,
                lambda _: [word],
                Given(cases),
                relation=only_these,
                explain=_explain_penalty,
            )
    finally:
        runtime.close()  # an index past the end of the logits may have written into the heap


def only_these(changed: list[int], allowed: list[int]) -> bool:
    return set(changed) <= set(allowed)


def any_changed(changed: list[int], _: object) -> bool:
    return len(changed) > 0


def _explain_no_penalty(failure: Failure) -> str:
    what = f"fails: {failure.raised}" if failure.raised else "changes no logit."
    return f"On a prompt of ordinary ids that repeat, {next(iter(failure.input['options']))} {what}"


def _explain_penalty(failure: Failure) -> str:
    options = ", ".join(f"{name}={value}" for name, value in failure.input["options"].items())
    what = f"fails: {failure.raised}" if failure.raised else "changes the logit of another token."
    id = failure.input["prompt"][1]
    return f"With {options or 'no options'}, a prompt that holds id {id}, which has no head row, {what}"


def _row_counts(model: Model) -> tuple[int, int]:
    """The rows of the embedding and of the head: as stored, or else as the config implies."""
    weights = read_weights(model)
    embedding, head = weights.rows(weights.embedding), weights.rows(weights.head)
    if embedding and head:
        return embedding, head
    declared = model.text_config.get("vocab_size", 0)
    return declared + architecture(model.model_type).input_only_rows, declared
