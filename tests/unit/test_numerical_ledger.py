"""No ledger entry for a cache or generation fault may match a different fault."""

import json
from dataclasses import replace

import numpy as np
import pytest

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.facts import model_has_facts
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import ReferenceModel
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS, read_ledger
from llm_conformance.harness.rules import claim_input_type
from llm_conformance.harness.search.triage import DEFAULT_MAX_KNOWN_LOGIT_ERROR
from llm_conformance.harness.workers.gaps import read_declared_gaps
from llm_conformance.suites.model.measure import logit_error
from llm_conformance.suites.model.outputs import report_next_token_mismatch

INPUT_KINDS_WITH_LOGITS = ("chunks", "history", "batch history", "session", "batch", "arrivals", "prompt")
ENTRIES = [
    entry
    for entry in read_ledger(BUILT_IN_LEDGERS)
    if claim_input_type(entry.property, entry.claim, entry.runtime)
    in (*INPUT_KINDS_WITH_LOGITS, "speeches", "penalty", "attention steps")
]
# The logit error between two unrelated rows of logits: the minimum and the median of 100 pairs.
RANDOM_PAIR_ERRORS = sorted(
    logit_error(*pair) for pair in np.random.default_rng(0).standard_normal((100, 2, 128))
)
UNRELATED_ERRORS = (RANDOM_PAIR_ERRORS[0], RANDOM_PAIR_ERRORS[50])
# These faults are in code that every model runs. Any other entry must name its models.
ENTRIES_FOR_ALL_MODELS = {
    "llama-cpp-reports-drafted-tokens-as-certain",
    "mlx-lm-draft-penalty-skips-prompt",
    "mlx-lm-loaded-batch-window-fails",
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


def for_each_entry(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: f"{entry.id} in {entry.property}")


def entry_matches(entry, failure):
    return entry.matches(failure) and failure.size <= (entry.max_error or DEFAULT_MAX_KNOWN_LOGIT_ERROR)


def matches_logit_error(entry, size):
    """Whether the entry matches this logit error in some output, under any of the keys that claims store."""
    for index in (0, 1):
        shown = {
            "error": size,
            "e": size,
            "answer": index,
            "step": 0,
            "tokens": [9],
            "reused": 1,
            "likeliest": [9],
        }
        if entry_matches(entry, Failure(Claim(entry.claim, None, None), entry.input, [], shown)):
            return True
    return False


def compares_logits(entry):
    """Entries with the signature `ignores_settings` are tested on real logits below instead."""
    kind = claim_input_type(entry.property, entry.claim, entry.runtime)
    return (
        kind in INPUT_KINDS_WITH_LOGITS
        and entry.property != "cache.hit"
        and entry.signature.name != "ignores_settings"
    )


def model_from_config(tmp_path, **config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return resolve_model_argument(str(tmp_path))


@for_each_entry(ENTRIES)
def test_an_entry_does_not_match_a_different_exception(entry):
    others = [Raised("RuntimeError", "injected"), Raised("hang", "no answer"), Raised("crash", "SIGSEGV")]
    if entry.id == "mlx-lm-penalty-writes-past-logits":  # this fault corrupts the heap, so it can crash
        others.pop()
    for raised in others:
        assert not entry_matches(entry, Failure(Claim(entry.claim, None, None), entry.input, [], raised)), (
            raised
        )


@for_each_entry(list(filter(compares_logits, ENTRIES)))
def test_an_entry_does_not_match_nan_or_missing_rows(entry):
    assert not matches_logit_error(entry, None)
    assert not matches_logit_error(entry, "NaN")


@for_each_entry(list(filter(compares_logits, ENTRIES)))
def test_an_entry_that_matches_unrelated_logits_must_pin_its_error(entry):
    if not any(matches_logit_error(entry, size) for size in UNRELATED_ERRORS):
        return
    assert not matches_logit_error(entry, 2.5 * UNRELATED_ERRORS[1])
    adapter = installed_adapters()[entry.runtime].ADAPTER
    if not releases.version_is_in_range(adapter, [releases.tested_version(adapter) or "0"], entry.versions):
        return  # the fault is fixed, so the entry applies to no current release
    twins = [
        resolve_model_argument(f"tiny:{name}") for name in read_declared_gaps(adapter.gaps).architectures
    ]
    # RecurrentGemma keeps state from its last call, so its faults have no exact size.
    pinned = {
        twin.name for twin in twins if entry.applies_to_model(twin) and model_has_facts(twin, entry.pinned_on)
    }
    assert pinned or entry.pinned_error
    assert pinned - {"tiny:recurrent_gemma"} <= entry.pinned_error.keys()


@for_each_entry([entry for entry in ENTRIES if entry.id not in ENTRIES_FOR_ALL_MODELS])
def test_an_entry_does_not_apply_to_an_unaffected_model(entry, tmp_path):
    """Qwen2.5 uses full attention, although its config has a sliding_window."""
    unaffected = model_from_config(
        tmp_path, model_type="qwen2", sliding_window=4096, use_sliding_window=False
    )
    assert not entry.applies_to_model(unaffected)
    assert not entry.applies_to_model(resolve_model_argument("tiny:qwen2"))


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
def test_an_entry_applies_to_a_published_model_with_the_same_cause(tmp_path, id, config, covered):
    model = model_from_config(tmp_path, **config)
    assert any(entry.applies_to_model(model) for entry in ENTRIES if entry.id == id) == covered


@pytest.mark.parametrize(
    ("misread_settings", "matches"),
    [
        ({"sliding_window": None}, True),
        ({"sliding_window": 9}, False),
        ({"sliding_window": None, "rope_theta": 500}, False),
    ],
)
@for_each_entry([entry for entry in ENTRIES if "sliding_window" in getattr(entry.signature, "settings", ())])
def test_ignores_settings_matches_only_the_logits_without_that_setting(
    tmp_path, entry, misread_settings, matches
):
    model = model_from_config(tmp_path, model_type="phi3", sliding_window=2047)
    folder = numpy_twin(model).path
    expected, actual = (
        ReferenceModel(folder, read_twin_config(folder) | change).logits(entry.input)[-1:]
        for change in ({}, misread_settings)
    )
    failure = Failure(
        Claim(entry.claim, None, None, show=report_next_token_mismatch), entry.input, expected, actual
    )
    assert entry_matches(replace(entry, signature=entry.signature.for_model(model)), failure) == matches
