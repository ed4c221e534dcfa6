"""The token ids that a chat or a text has, according to the model's own files."""

from functools import cache
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.api import Loaded
from llm_conformance.suites.shared.template import chat_template_renderer, default_template_variable_sets
from llm_conformance.suites.shared.text.expected import declared_bos_eos

Prompt = str | Messages
CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


@cache
def valid_bos_eos(model: Model) -> list[tuple[list[int], list[int]]]:
    """Each valid pair of ids to add before and after a completion's prompt."""
    try:
        return [declared_bos_eos(model)]
    except Unsupported:  # the model's files do not say
        bos = oracle_of(model).vocabulary.ids.get(model.token("bos") or "")
        return [([], [])] if bos is None else [([], []), ([bos], [])]


def valid_prompt_ids(files: Loaded, model: Model, prompt: Prompt, **variables: Any) -> list[list[int]]:
    """Without `variables`, a server may set the template's own as it likes."""
    encode = oracle_of(model).encode
    if isinstance(prompt, str):
        ids = encode(prompt)
        return [before + ids + after for before, after in valid_bos_eos(model)] if ids else []
    variable_sets = [defaults | variables for defaults in default_template_variable_sets(model)]
    rendered = (chat_template_renderer(files, model, **each)(prompt) for each in variable_sets)
    return [ids for text in dict.fromkeys(rendered) if isinstance(text, str) and (ids := encode(text))]


def valid_lengths(files: Loaded, model: Model, prompt: Prompt, **variables: Any) -> list[int]:
    return list(dict.fromkeys(map(len, valid_prompt_ids(files, model, prompt, **variables))))


def context_length(model: Model) -> int | None:
    if model.is_gguf_only:
        values = [model.setting(f"{model.setting('general.architecture')}.context_length")]
    else:
        values = [model.text_config.get(key) for key in CONTEXT_LENGTH_KEYS]
    return next((value for value in values if type(value) is int and value > 0), None)
