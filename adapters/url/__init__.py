"""Any OpenAI-protocol server that the user has started with the scripted model."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Context, Load, Url, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.served import SCRIPTED_MODEL_NOTE, ServerLoad
from llm_conformance.adapters.shared.transport import ServerError, fetch, redact_api_key

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

API_KEY_VARIABLE = "LLM_CONFORMANCE_API_KEY"
SERVED_MODEL_VARIABLE = "LLM_CONFORMANCE_SERVED_MODEL"
PROBE_TIMEOUT_FRACTION = 1 / 8  # of --timeout, for listing models and for each endpoint's first token


def identify(url: str) -> tuple[str, ...]:
    """A server need not identify itself, so this reports the protocol's version."""
    return "v1", url


ADAPTER = Adapter(
    "url",
    "serve the model that `llm-conformance scripted` writes, and pass its address with --url",
    identify=identify,
    borrows=(client,),
    url=Url("--url", API_KEY_VARIABLE),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
)


@provides(roles.Server)
def provide_server(model: Model, context: Context) -> Load:
    """Tells a worker process how to connect to the server at --url."""
    server = {
        "url": context.url,
        "key_variable": API_KEY_VARIABLE,
        "probe_seconds": PROBE_TIMEOUT_FRACTION * context.timeout,
    }
    name = os.environ.get(SERVED_MODEL_VARIABLE) or context.call(
        find_served_model, server=server, model_name=model.name
    )
    server["model"] = name
    return ServerLoad(connect, server, (SCRIPTED_MODEL_NOTE,), memoize=True, slowness=3, server=server)


def connect(**server: Any) -> dict[str, Any]:
    return server


def find_served_model(server: dict[str, Any], model_name: str) -> str:
    """The model in /v1/models that is named after the folder, or else the only one listed.

    No other listed model is tried, because requests to it might cost money.
    """
    names = []
    # If more than the model list is broken, the first completion request will report it.
    with contextlib.suppress(ServerError, OSError, ValueError, LookupError, TypeError, RecursionError):
        _, listing = fetch(server, "/models", seconds=server["probe_seconds"])
        names = [redact_api_key(server, str(entry["id"])) for entry in json.loads(listing)["data"]]
    folder = Path(model_name).absolute().name
    matching = [name for word in (folder, "scripted") for name in names if word in name]
    if matching:
        return matching[0]
    return names[0] if len(names) == 1 else model_name
