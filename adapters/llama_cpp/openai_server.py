"""The unmodified llama-server, serving the scripted model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.server import COMMAND, LOG_FLAGS
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.served import launched

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Server)
def provide_server(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_gguf

    # llama-server's idle threads busy-wait, which starves the client on a machine with few cores.
    flags = ["--jinja", "--offline", "--threads", "1"]
    return launched(
        scripted_gguf(model),
        [*COMMAND, *flags],
        log_flags=LOG_FLAGS,
        concurrency=2,
        slowness=1,
        program=context.program,
    )
