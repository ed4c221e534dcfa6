"""Compares the profiles that we rebuild with the published model files."""

import hashlib
import json

import pytest
from support import session, shared

from llm_conformance.adapters.roles import Files, Tokenizer
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.suites.shared.template import chat_template_renderer

PUBLISHED = {"llama32": "Llama-3.2-1B-Instruct", "llama32_vision": "Llama-3.2-11B-Vision-Instruct"}


def test_the_rebuilt_tokenizer_has_the_published_hash():
    content = resolve_model_argument("llama32").file("tokenizer.json").path.read_bytes()
    published = "79e3e522635f3171300913bb421464a87de6222182a0570b9b2ccba2a964b2b4"
    assert hashlib.sha256(content).hexdigest() == published


def assert_subset_of(ours, theirs):
    for key, value in ours.items():
        if key == "text_config":
            assert_subset_of(value, theirs[key])
        elif key != "chat_template":
            assert (key, value) == (key, theirs[key])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("profile", PUBLISHED)
def test_every_config_value_matches_the_published_one(profile, name):
    theirs = json.loads(shared(f"models/meta-llama/{PUBLISHED[profile]}/{name}").read_bytes())
    assert_subset_of(resolve_model_argument(profile).json(name), theirs)


def test_our_template_gives_the_prompt_of_metas_formatter():
    chat = [{"role": role, "content": f"Said by {role}"} for role in ("system", "user", "assistant", "user")]
    with session() as running:
        model = running.model("llama32")
        meta = running.runtime("llama-models").open(model, Tokenizer)
        text = chat_template_renderer(running.runtime("files").open(model, Files), model)(chat)
        assert meta.operation(Tokenizer.encode, parses=True)(text) == meta.operation(Tokenizer.chat)(chat)
