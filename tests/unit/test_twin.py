"""A twin keeps the config settings that affect the forward pass, and drops the rest."""

import json

import pytest
import support
from tokenizers import Tokenizer

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins import checkpoint as twin
from llm_conformance.fixtures.twins import tokenizer as twin_tokenizer


def published_config(name):
    return json.loads(support.shared(f"models/{name}/config.json").read_text())


def test_llama_keeps_its_rope_scaling_head_grouping_and_tied_embeddings():
    config = resolve_model_argument("llama32").json("config.json")
    small = twin.shrink(config)
    for key in "rope_scaling", "rope_theta", "tie_word_embeddings":
        assert small[key] == config[key]
    assert small["num_attention_heads"] / small["num_key_value_heads"] == 32 / 8


def test_phi3_keeps_longrope_and_loses_its_remote_code():
    small = twin.shrink(published_config("microsoft/Phi-3-mini-128k-instruct"))
    assert len(small["rope_scaling"]["long_factor"]) == twin.HEAD_DIM // 2
    assert small["pad_token_id"] == small["eos_token_id"]
    assert small["sliding_window"] > small["max_position_embeddings"]
    assert "auto_map" not in small


def test_a_sliding_window_shorter_than_the_context_is_shrunk():
    assert twin.shrink({"model_type": "phi3", "sliding_window": 2047})["sliding_window"] == twin.WINDOW


@pytest.mark.parametrize(
    ("model_type", "new", "old"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 5e5}, {"rope_theta": 5e5}),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
            },
            {
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_theta": 2e6,
                "rope_local_base_freq": 2e4,
            },
        ),
    ],
)
def test_rope_parameters_and_the_legacy_keys_give_the_same_twin(model_type, new, old):
    config = {"model_type": model_type}
    assert twin.shrink(config | {"rope_parameters": new}) == twin.shrink(config | old)


def test_the_seed_determines_the_weights(tmp_path):
    def weights(seed):
        twin.write_random_tiny_checkpoint(tmp_path, twin.default_config("phi3"), seed)
        return (tmp_path / "model.safetensors").read_bytes()

    assert weights(0) == weights(0) != weights(1)


def test_every_id_survives_decoding_and_encoding(tmp_path):
    twin_tokenizer.write_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ids = list(range(twin_tokenizer.VOCAB_SIZE))
    text = tokenizer.decode(ids, skip_special_tokens=False)
    assert text.isascii()
    assert tokenizer.encode(text).ids == ids
