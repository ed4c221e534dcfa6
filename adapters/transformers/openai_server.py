"""The stock `transformers serve`, with the scripted model."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

NEEDS = ("accelerate", "fastapi", "openai", "pydantic", "uvicorn")  # of its `serving` extra


def absent() -> list[str]:
    if importlib.util.find_spec("transformers.cli") is None:
        raise NotImplementedError("`transformers serve` is judged from release 5 on")
    return [name for name in NEEDS if importlib.util.find_spec(name) is None]


@provides(roles.Server)
def server_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_folder

    if lacking := context.call(absent):
        raise Missing(f"`transformers serve` needs {', '.join(lacking)}: pip install 'transformers[serving]'")
    command = ["-m", "transformers.cli.transformers", "serve", NAME, *LOOPBACK, "--device", "cpu"]
    return replace(launched(scripted_folder(model), command), requirements=NEEDS)
