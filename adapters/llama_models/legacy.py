"""Releases of llama-models whose tokenizer takes its path as text."""

from __future__ import annotations

import inspect
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import llama_models as todays
from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, provides

if TYPE_CHECKING:
    from llama_models.llama3.tokenizer import Tokenizer

    from llm_conformance.fixtures.model import Model


def takes_text() -> bool:
    from llama_models.llama3.tokenizer import Tokenizer

    return inspect.signature(Tokenizer).parameters["model_path"].annotation is str


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    plain = todays.tokenizer_of(model, context)
    return (
        replace(plain, function=load) if plain.function is todays.load and context.call(takes_text) else plain
    )


def load(ranks: Path) -> Tokenizer:
    from llama_models.llama3.tokenizer import Tokenizer

    return Tokenizer(str(ranks))
