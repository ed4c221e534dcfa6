"""Any OpenAI-protocol server that someone else has started with the scripted model."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Context, Load, Url, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.served import NOTE, request_sh
from llm_conformance.adapters.shared.transport import ServerError, fetch, without_key

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

KEY = "LLM_CONFORMANCE_API_KEY"
SERVED_MODEL = "LLM_CONFORMANCE_SERVED_MODEL"
PROBE_SHARE = 1 / 8  # of --timeout: for the list of models, and for the first token from each route


def identify(url: str) -> tuple[str, ...]:
    """A server need not say what it is, so the version is the protocol's."""
    return "v1", url


ADAPTER = Adapter(
    "url",
    "serve what `llm-conformance scripted` writes, and give --url",
    identify=identify,
    borrows=(client,),
    url=Url("--url", KEY),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
)


@provides(roles.Server)
def server_of(model: Model, context: Context) -> Load:
    server = {"url": context.url, "key_variable": KEY, "probe_seconds": PROBE_SHARE * context.timeout}
    name = os.environ.get(SERVED_MODEL) or context.call(served_name, server=server, given=model.name)
    return Load(connect, server | {"model": name}, (NOTE,), memoize=True, shell=request_sh)


def connect(**server: Any) -> dict[str, Any]:
    return server


def served_name(server: dict[str, Any], given: str) -> str:
    """The listed model that is named after the folder, or the only one. No other is tried: that may cost."""
    names = []
    # The first request for an answer says what is wrong with the server, if more is than its list.
    with contextlib.suppress(ServerError, OSError, ValueError, LookupError, TypeError, RecursionError):
        _, listing = fetch(server, "/models", seconds=server["probe_seconds"])
        names = [without_key(server, str(each["id"])) for each in json.loads(listing)["data"]]
    folder = Path(given).absolute().name
    fitting = [name for word in (folder, "scripted") for name in names if word in name]
    return next(iter(fitting), names[0] if len(names) == 1 else given)
