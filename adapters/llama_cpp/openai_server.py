"""The stock llama-server, with the scripted model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Server)
def server_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_gguf

    # Its threads spin while they wait, which on few cores takes the time from the client.
    flags = ["--jinja", "--offline", "--device", "none", "--threads", "1", "--log-verbosity", "1"]
    return launched(scripted_gguf(model), ["-m", f"{NAME}.gguf", *LOOPBACK, *flags], program=context.program)
