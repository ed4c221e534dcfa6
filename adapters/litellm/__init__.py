"""The LiteLLM proxy in front of llama-server. It translates Responses and Messages into chat completions."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.protocol import Adapter, Context, Load, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import launched

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

# It is not in a package, because every module of an adapter gets imported, and this one starts servers.
GATEWAY_SCRIPT = Path(__file__).parent / "gateway" / "start_gateway.py"
# Without the first, LiteLLM downloads a price list when it starts.
ENVIRON = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}

ADAPTER = Adapter(
    "litellm",
    "llm-conformance install litellm  (or pass --runtime litellm==VERSION)",
    module="litellm",
    requirements=("litellm",),
    extras=("proxy",),
    without=("litellm-enterprise",),  # paid features, under another licence
    borrows=(client,),
    notes=("LiteLLM ran in front of llama-server, whose own faults show through it.",),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
    backend="llama.cpp",
)


@provides(roles.Server)
def provide_server(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_gguf

    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (backend := shutil.which("llama-server", path=search_path)):
        raise Missing("LiteLLM is tested in front of llama-server, which is not on PATH")
    return launched(
        scripted_gguf(model),
        [GATEWAY_SCRIPT.name, f"{NAME}.gguf", "$PORT"],
        log_flags=[backend],
        concurrency=2,
        environ=ENVIRON,
        side_files={GATEWAY_SCRIPT.name: GATEWAY_SCRIPT.read_text(encoding="utf-8")},
    )
