"""Opens a runtime's server with the scripted model, in a small vocabulary or in the model's own."""

import json
import re
from functools import cache
from itertools import islice
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import script_encoder
from llm_conformance.fixtures.scripted.small_vocabulary import can_reduce_vocabulary, with_small_vocabulary
from llm_conformance.harness.api import Loaded, Runtime
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of

# The small vocabulary keeps the tokens of these, so that common inputs are split as in the model's own.
COMMON_WORDS = (
    "One Two Three Question Answer Sequel Rules Result Thought Here Say Fine More Finds The system user "
    "assistant tool developer look_up look_up_all get-time Run2 count file_path items name type word zone "
    "mode fast slow function parameters arguments properties required description string integer number "
    "boolean object array null true false enum const anyOf oneOf allOf minimum maximum pattern default title"
)
COMMON_CALL = {"name": "look_up", "arguments": {"word": "a", "items": [{"count": -12}], "type": {}}}


def open_server(runtime: Runtime, model: Model, small: bool = True, **parameters: Any) -> Loaded:
    """With `small`, the vocabulary is reduced if it can be. `Loaded.served` is the model that results."""
    if small and runtime.provides(Server) and not runtime.is_external_server and _small_model(model):
        parameters["stand_in"] = _small_model(model)
    return runtime.open(model, Server, **parameters)


def search_step(server: Loaded) -> int:
    """Of a long list of generated inputs, the server gets one in this many."""
    return server.load.slowness


@cache
def _small_model(model: Model) -> Model | None:
    if not can_reduce_vocabulary(model):
        return None
    scripted, encode = scripted_model_of(model), script_encoder(model)
    template_words = re.findall(r"[A-Za-z]+", f"{model.chat_template} {model.tool_template}")
    words = sorted({*COMMON_WORDS.split(), *template_words})
    texts = [*words, *(f" {word}" for word in words), json.dumps(COMMON_CALL) + "\n", "#語é😀"]
    needed = {id for text in texts for id in encode(text)}
    needed |= {*scripted.common_word_ids, *islice(scripted.ids_ending_mid_character, 1)}
    configured = (
        model.setting(f"{file}: eos_token_id") for file in ("config.json", "generation_config.json")
    )
    needed |= {
        id for ids in configured for id in (ids if isinstance(ids, list) else [ids]) if type(id) is int
    }
    return with_small_vocabulary(model, list(needed))
