"""The stock mlx_lm.server, with the scripted model."""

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
    from llm_conformance.fixtures.scripted.files import scripted_folder

    return launched(scripted_folder(model), ["-m", "mlx_lm", "server", "--model", NAME, *LOOPBACK])
