"""Old releases of llama-models, whose tokenizer takes its path as a str."""

from __future__ import annotations

import inspect
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import llama_models as current
from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, provides

if TYPE_CHECKING:
    from llama_models.llama3.tokenizer import Tokenizer

    from llm_conformance.fixtures.model import Model


def tokenizer_takes_path_as_str() -> bool:
    from llama_models.llama3.tokenizer import Tokenizer

    return inspect.signature(Tokenizer).parameters["model_path"].annotation is str


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    load = current.tokenizer_of(model, context)
    if load.function is current.load_llama3 and context.call(tokenizer_takes_path_as_str):
        return replace(load, function=load_llama3)
    return load


def load_llama3(ranks: Path) -> Tokenizer:
    from llama_models.llama3.tokenizer import Tokenizer

    return Tokenizer(str(ranks))
