"""The stock llama-server, with the scripted model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.server import COMMAND
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.served import launched

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Server)
def server_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_gguf

    # Its threads spin while they wait, which on few cores takes the time from the client.
    flags = ["--jinja", "--offline", "--threads", "1"]
    return launched(scripted_gguf(model), [*COMMAND, *flags], program=context.program)
