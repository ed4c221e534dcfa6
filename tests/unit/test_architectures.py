"""The shrinker's rules, and the inputs of the cache properties. No runtime is needed."""

import json
from types import SimpleNamespace

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.adapters.shared.twins import checkpoint, given_config
from llm_conformance.fixtures.assets import Theirs
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW, shrink, without_code
from llm_conformance.harness.ledger.signatures.caches import AfterStep, PastPosition, WarmFeed
from llm_conformance.suites.model.histories import ORDINARY_IDS, history_of, plan_of
from llm_conformance.suites.model.recompute import recompute_history

LARGE = {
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
def test_heads_stay_separate_grouped_or_shared(key_heads, shrunk):
    twin = shrink(LARGE | {"num_key_value_heads": key_heads})
    assert (twin["num_attention_heads"], twin["num_key_value_heads"]) == (4, shrunk)
    assert twin["hidden_size"] == 4 * twin["head_dim"]


def test_each_kind_of_layer_is_kept_and_index_lists_follow():
    kinds = (["sliding"] * 5 + ["full"]) * 2
    twin = shrink(LARGE | {"layer_types": kinds, "mlp_only_layers": [0], "sliding_window": 4096})
    assert twin["layer_types"] == ["sliding", "sliding", "full", "sliding", "full"]
    assert (twin["num_hidden_layers"], twin["mlp_only_layers"]) == (5, [0])
    assert twin["sliding_window"] == WINDOW


def test_a_model_without_a_window_gets_none():
    assert shrink(LARGE | {"sliding_window": None})["sliding_window"] is None


def test_special_ids_move_out_of_the_way():
    twin = shrink(LARGE | {"image_token_index": 100})
    for id in [*twin["eos_token_id"], twin["image_token_index"]]:
        assert 0 <= id < ORDINARY_IDS.start
    assert ORDINARY_IDS.stop <= twin["vocab_size"]


def test_longrope_keeps_its_switch_beyond_every_case_and_one_factor_per_frequency():
    rope = {"type": "longrope", "short_factor": list(range(64)), "original_max_position_embeddings": 4096}
    twin = shrink(LARGE | {"rope_scaling": rope})["rope_scaling"]
    assert twin["short_factor"] == list(range(0, 64, 4))
    assert twin["original_max_position_embeddings"] == 4096


def test_sparse_attention_selects_and_has_heads_enough_not_to_tie():
    twin = shrink(LARGE | {"index_n_heads": 64, "index_topk": 2048})
    assert (twin["index_n_heads"], twin["index_topk"]) == (32, WINDOW)


def test_a_published_vision_config_is_shrunk_inside_too():
    file = support.shared("models/meta-llama/Llama-3.2-11B-Vision-Instruct/config.json")
    config = json.loads(file.read_bytes())
    text = shrink(config)["text_config"]
    assert (text["num_hidden_layers"], text["cross_attention_layers"]) == (4, [1, 2])
    assert text["rope_scaling"] == config["text_config"]["rope_scaling"]


def test_nothing_that_names_code_reaches_a_twin():
    hostile = {"auto_map": {"AutoConfig": "x.Y"}, "model_file": "x.py", "_attn_implementation": "org/kernel"}
    assert without_code(LARGE | hostile | {"text_config": hostile}) == LARGE | {"text_config": {}}


@pytest.mark.parametrize(
    "code", [{"model_file": "x.py"}, {"text_config": {"_attn_implementation_internal": "org/kernel"}}]
)
def test_real_weights_that_name_code_are_not_loaded(tmp_path, code):
    (tmp_path / "config.json").write_text(json.dumps(LARGE | code))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Unsupported, match="never run"):
        checkpoint(Model("theirs", Theirs(tmp_path)), SimpleNamespace(real_weights=True))


def test_a_users_encoder_is_not_judged_as_a_decoder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": ["BertModel"]}))
    with pytest.raises(Unsupported, match="no decoder-only"):
        given_config(Model("theirs", Theirs(tmp_path)))
    assert given_config(Model("tiny:bert", architecture="bert")) == {"model_type": "bert"}


def test_an_unshrinkable_type_says_why():
    with pytest.raises(Unsupported, match="fixed token ids"):
        shrink({"model_type": "phi3small"})


STEPS = ["extend", "extend", "trim", "reset", "save", "load", "fork", "switch"]
HISTORIES = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 12)), max_size=12).map(history_of)
SIGNATURES = [WarmFeed("one"), WarmFeed("several"), WarmFeed("any"), PastPosition(8), AfterStep("save")]


@support.SEEDED
@given(HISTORIES.filter(bool))
def test_a_history_can_be_replayed_with_or_without_a_known_trigger(steps):
    assert history_of(plan_of(steps)) == steps
    for case in [steps, *(signature.without(steps) for signature in SIGNATURES)]:
        fed = [value for step, value in case if step == "extend"]
        assert recompute_history(None, case, oracle=lambda _, held: held) == fed
    for signature in SIGNATURES:
        assert not signature.matches(signature.without(steps), None, {"error": 1.0})
