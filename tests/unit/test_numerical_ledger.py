"""Each ledger entry for a cache or for generation is offered other faults, and must take none."""

import json
from dataclasses import replace

import numpy as np
import pytest

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.facts import has_facts
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import Reference
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.ledger import BUILT_IN, read_ledger
from llm_conformance.harness.rules import input_kind
from llm_conformance.harness.search.triage import USUAL_ERROR
from llm_conformance.harness.workers.gaps import read_gaps
from llm_conformance.suites.model.answers import show_next_token
from llm_conformance.suites.model.measure import error

WITH_LOGITS = ("chunks", "history", "batch history", "session", "batch", "arrivals", "prompt")
ENTRIES = [
    entry
    for entry in read_ledger(BUILT_IN)
    if input_kind(entry.property, entry.claim, entry.runtime) in (*WITH_LOGITS, "speeches", "penalty")
]
# Between two unrelated rows of a twin's logits: the least of 100 pairs, and the median.
DISTANCES = sorted(error(*pair) for pair in np.random.default_rng(0).standard_normal((100, 2, 128)))
UNRELATED = (DISTANCES[0], DISTANCES[50])
# The cause of these is in code that every model runs. Any other entry must name its models.
ON_EVERY_MODEL = {
    "llama-cpp-reports-drafted-tokens-as-certain",
    "mlx-lm-draft-penalty-skips-prompt",
    "mlx-lm-penalty-writes-past-logits",
    "mlx-lm-server-draft-cache-one-short",
    "mlx-lm-server-penalty-skips-cached-tokens",
    "mlx-lm-server-whole-prompt-cached",
    "torchtune-generate-pads-with-id-0",
    "torchtune-rng-sized-by-embedding",
    "transformers-assisted-decoding-refeeds-prompt",
    "transformers-processors-index-past-logits",
    "transformers-quantized-rows-not-selected",
}


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: f"{entry.id} in {entry.property}")


def takes(entry, failure):
    return entry.matches(failure) and failure.size <= (entry.max_error or USUAL_ERROR)


def takes_logits(entry, e):
    """Whether it takes logits that are so far off in some answer, however its claim shows that."""
    for answer in (0, 1):
        shown = {
            "error": e,
            "e": e,
            "answer": answer,
            "step": 0,
            "tokens": [9],
            "reused": 1,
            "likeliest": [9],
        }
        if takes(entry, Failure(Claim(entry.claim, None, None), entry.input, [], shown)):
            return True
    return False


def with_logits(entry):
    """Those of `ignores_settings` are offered real logits, below."""
    kind = input_kind(entry.property, entry.claim, entry.runtime)
    return (
        kind in WITH_LOGITS and entry.property != "cache.hit" and entry.signature.name != "ignores_settings"
    )


def model_with(tmp_path, **config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return resolve(str(tmp_path))


@each(ENTRIES)
def test_another_exception_is_not_taken(entry):
    others = [Raised("RuntimeError", "planted"), Raised("hang", "no answer"), Raised("crash", "SIGSEGV")]
    if entry.id == "mlx-lm-penalty-writes-past-logits":  # which corrupts the heap
        others.pop()
    for raised in others:
        assert not takes(entry, Failure(Claim(entry.claim, None, None), entry.input, [], raised)), raised


@each(list(filter(with_logits, ENTRIES)))
def test_nan_and_missing_rows_are_not_taken(entry):
    assert not takes_logits(entry, None)
    assert not takes_logits(entry, "NaN")


@each(list(filter(with_logits, ENTRIES)))
def test_unrelated_logits_are_not_taken_unless_the_fault_is_as_large_and_its_size_is_pinned(entry):
    if not any(takes_logits(entry, e) for e in UNRELATED):
        return
    assert not takes_logits(entry, 2.5 * UNRELATED[1])
    adapter = installed_adapters()[entry.runtime].ADAPTER
    if not releases.within(adapter, [releases.tested(adapter) or "0"], entry.versions):
        return  # a fault that is fixed, whose entry applies to no current release
    twins = [resolve(f"tiny:{name}") for name in read_gaps(adapter.gaps).architectures]
    # RecurrentGemma keeps state from its last call, so its faults have no exact size.
    pinned = {twin.name for twin in twins if entry.is_about(twin) and has_facts(twin, entry.pinned_on)}
    assert pinned or entry.pinned_error
    assert pinned - {"tiny:recurrent_gemma"} <= entry.pinned_error.keys()


@each([entry for entry in ENTRIES if entry.id not in ON_EVERY_MODEL])
def test_a_model_without_the_cause_is_not_covered(entry, tmp_path):
    """Qwen2.5 has plain attention, though its config names a window."""
    plain = model_with(tmp_path, model_type="qwen2", sliding_window=4096, use_sliding_window=False)
    assert not entry.is_about(plain)
    assert not entry.is_about(resolve("tiny:qwen2"))


@pytest.mark.parametrize(
    ("id", "config", "covered"),
    [
        ("transformers-recurrent-rows-not-selected", {"model_type": "llama"}, False),
        ("transformers-recurrent-rows-not-selected", {"model_type": "qwen3_next"}, True),
        ("mlx-lm-batch-window-mask-after-a-step", {"model_type": "llama"}, False),
        ("mlx-lm-batch-window-mask-after-a-step", {"model_type": "llama", "sliding_window": 512}, True),
        ("mlx-lm-server-keeps-no-prompt-when-alone", {"model_type": "step3p5", "sliding_window": 512}, True),
        ("mlx-lm-sliding-window-ignored", {"model_type": "phi3"}, False),
    ],
)
def test_a_published_model_inherits_an_entry_by_its_cause(tmp_path, id, config, covered):
    model = model_with(tmp_path, **config)
    assert any(entry.is_about(model) for entry in ENTRIES if entry.id == id) == covered


@pytest.mark.parametrize(
    ("reading", "taken"),
    [
        ({"sliding_window": None}, True),
        ({"sliding_window": 9}, False),
        ({"sliding_window": None, "rope_theta": 500}, False),
    ],
)
@each([entry for entry in ENTRIES if "sliding_window" in getattr(entry.signature, "settings", ())])
def test_an_ignored_setting_explains_only_its_own_logits(tmp_path, entry, reading, taken):
    model = model_with(tmp_path, model_type="phi3", sliding_window=2047)
    folder = numpy_twin(model).path
    right, got = (
        Reference(folder, read_twin_config(folder) | change).logits(entry.input)[-1:]
        for change in ({}, reading)
    )
    failure = Failure(Claim(entry.claim, None, None, show=show_next_token), entry.input, right, got)
    assert takes(replace(entry, signature=entry.signature.for_model(model)), failure) == taken
