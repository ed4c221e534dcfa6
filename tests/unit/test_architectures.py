"""Tests how configs are shrunk to twins, and the inputs of the cache properties. No runtime is needed."""

import json
from types import SimpleNamespace

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.adapters.shared.twins import checkpoint, twin_source_config
from llm_conformance.fixtures.assets import UserFiles
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins.architectures import WINDOW, shrink, without_code
from llm_conformance.harness.ledger.signatures.caches import (
    CacheGrowsPastPosition,
    FeedsNonEmptyCache,
    UsesCacheOperation,
)
from llm_conformance.suites.model.histories import ORDINARY_IDS, history_from_plan, plan_from_history
from llm_conformance.suites.model.recompute import recompute_history

LARGE_CONFIG = {
    "model_type": "new",
    "vocab_size": 150_000,
    "hidden_size": 8192,
    "num_hidden_layers": 12,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "eos_token_id": [149_998, 149_999],
}


@pytest.mark.parametrize(("key_heads", "shrunk"), [(64, 4), (8, 2), (1, 1)])
def test_multi_head_grouped_and_multi_query_attention_are_preserved(key_heads, shrunk):
    twin = shrink(LARGE_CONFIG | {"num_key_value_heads": key_heads})
    assert (twin["num_attention_heads"], twin["num_key_value_heads"]) == (4, shrunk)
    assert twin["hidden_size"] == 4 * twin["head_dim"]


def test_each_layer_type_is_kept_and_layer_indices_are_renumbered():
    layer_types = (["sliding"] * 5 + ["full"]) * 2
    twin = shrink(LARGE_CONFIG | {"layer_types": layer_types, "mlp_only_layers": [0], "sliding_window": 4096})
    assert twin["layer_types"] == ["sliding", "sliding", "full", "sliding", "full"]
    assert (twin["num_hidden_layers"], twin["mlp_only_layers"]) == (5, [0])
    assert twin["sliding_window"] == WINDOW


@pytest.mark.parametrize("key", ["attention_window_size", "loop_window_size", "window_size"])
def test_a_window_is_shrunk_under_other_names_too(key):
    assert shrink(LARGE_CONFIG | {key: 64})[key] == WINDOW


def test_a_model_without_a_window_gets_none():
    assert shrink(LARGE_CONFIG | {"sliding_window": None})["sliding_window"] is None


def test_special_ids_are_moved_below_the_ids_of_test_inputs():
    twin = shrink(LARGE_CONFIG | {"image_token_index": 100})
    for id in [*twin["eos_token_id"], twin["image_token_index"]]:
        assert 0 <= id < ORDINARY_IDS.start
    assert ORDINARY_IDS.stop <= twin["vocab_size"]


def test_longrope_keeps_its_original_length_and_one_factor_per_frequency():
    rope = {"type": "longrope", "short_factor": list(range(64)), "original_max_position_embeddings": 4096}
    twin = shrink(LARGE_CONFIG | {"rope_scaling": rope})["rope_scaling"]
    assert twin["short_factor"] == list(range(0, 64, 4))
    assert twin["original_max_position_embeddings"] == 4096


def test_sparse_attention_gets_a_small_top_k_and_enough_heads_to_avoid_ties():
    twin = shrink(LARGE_CONFIG | {"index_n_heads": 64, "index_topk": 2048})
    assert (twin["index_n_heads"], twin["index_topk"]) == (32, WINDOW)


def test_the_nested_text_config_of_a_vision_model_is_shrunk():
    config = resolve_model_argument("llama32_vision").json("config.json")
    text = shrink(config)["text_config"]
    assert (text["num_hidden_layers"], text["cross_attention_layers"]) == (4, [1, 2])
    assert text["rope_scaling"] == config["text_config"]["rope_scaling"]


def test_settings_that_name_code_are_removed():
    code_settings = {
        "auto_map": {"AutoConfig": "x.Y"},
        "model_file": "x.py",
        "_attn_implementation": "org/kernel",
    }
    assert without_code(LARGE_CONFIG | code_settings | {"text_config": code_settings}) == LARGE_CONFIG | {
        "text_config": {}
    }


@pytest.mark.parametrize(
    "code", [{"model_file": "x.py"}, {"text_config": {"_attn_implementation_internal": "org/kernel"}}]
)
def test_a_checkpoint_with_custom_code_is_not_loaded(tmp_path, code):
    (tmp_path / "config.json").write_text(json.dumps(LARGE_CONFIG | code))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Unsupported, match="never run"):
        checkpoint(Model("theirs", UserFiles(tmp_path)), SimpleNamespace(real_weights=True))


def test_a_users_encoder_is_not_judged_as_a_decoder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": ["BertModel"]}))
    with pytest.raises(Unsupported, match="decoder-only"):
        twin_source_config(Model("theirs", UserFiles(tmp_path)))
    assert twin_source_config(Model("tiny:bert", architecture="bert")) == {"model_type": "bert"}


def test_a_type_that_cannot_be_shrunk_gives_the_reason():
    with pytest.raises(Unsupported, match="token ids"):
        shrink({"model_type": "phi3small"})


STEPS = ["extend", "extend", "trim", "reset", "save", "load", "fork", "switch"]
HISTORIES = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 12)), max_size=12).map(
    history_from_plan
)
SIGNATURES = [
    FeedsNonEmptyCache("one"),
    FeedsNonEmptyCache("several"),
    FeedsNonEmptyCache("any"),
    CacheGrowsPastPosition(8),
    UsesCacheOperation("save"),
]


@support.SEEDED
@given(HISTORIES.filter(bool))
def test_a_history_can_be_replayed_with_or_without_a_known_trigger(steps):
    assert history_from_plan(plan_from_history(steps)) == steps
    for case in [steps, *(signature.without_trigger(steps) for signature in SIGNATURES)]:
        fed = [value for step, value in case if step == "extend"]
        assert recompute_history(None, case, oracle=lambda _, tokens: tokens) == fed
    for signature in SIGNATURES:
        assert not signature.matches(signature.without_trigger(steps), None, {"error": 1.0})
