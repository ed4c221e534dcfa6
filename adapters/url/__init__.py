"""Any server that the user has started, with the real model or with its scripted model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.adapters.protocol import Adapter, Context, Deployment, Load, Url, operation, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.served import SCRIPTED_MODEL_NOTE, ServerLoad
from llm_conformance.adapters.url import identity
from llm_conformance.adapters.url.first_contact import API_KEY_VARIABLE, SERVED_MODEL_VARIABLE, contact

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

PROBE_TIMEOUT_FRACTION = 1 / 8  # of --timeout, for listing models and for each endpoint's first token


def identify(url: str) -> tuple[str, ...]:
    """A server need not identify itself, so this reports the protocol's version."""
    return "v1", url


ADAPTER = Adapter(
    "url",
    "start a server, and pass its address with --url",
    identify=identify,
    borrows=(client,),
    url=Url("--url", API_KEY_VARIABLE),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
)


@provides(roles.Server)
def provide_server(model: Model, context: Context) -> Load:
    """Tells a worker process how to connect to the server at --url."""
    server: dict[str, Any] = {
        "url": context.url,
        "key_variable": API_KEY_VARIABLE,
        "probe_seconds": PROBE_TIMEOUT_FRACTION * context.timeout,
    }
    first = context.call(
        contact,
        server=server | {"budget": dict(context.budget), "spent": {}},
        model_name=model.name,
        served_name=os.environ.get(SERVED_MODEL_VARIABLE),
    )
    if "problem" in first:
        raise CannotJudge(f"The server at {context.url} cannot be tested: {first['problem']}")
    server |= {"model": first["name"], "worked_at_start": True}
    behind = context.server or first["software"]
    notes = (
        [f"The known faults of {behind.replace('==', ' ')} were applied to this server."] if behind else []
    )
    if _is_scripted(model) or _is_echo(model, first["text"]):
        return ServerLoad(
            connect,
            server,
            (SCRIPTED_MODEL_NOTE, *notes),
            memoize=True,
            slowness=3,
            server=server,
            behind=behind,
        )
    server |= {"budget": dict(context.budget), "spent": first["spent"]}
    deployment = Deployment(first["bits"], identity.UNCACHED_FIELDS.get(behind.partition("==")[0], {}))
    return ServerLoad(connect, server, tuple(notes), server=server, behind=behind, deployment=deployment)


def connect(**server: Any) -> dict[str, Any]:
    return server


@operation(roles.Server.spent)
def spent(server: dict[str, Any], _: object) -> dict[str, int]:
    return server.get("spent", {})


def _is_scripted(model: Model) -> bool:
    """Whether MODEL is itself a folder that `llm-conformance scripted` wrote."""
    from llm_conformance.fixtures.scripted.files import SCRIPTED_SHAPE

    return SCRIPTED_SHAPE.items() <= model.config.items()


def _is_echo(model: Model, text: str) -> bool:
    """The scripted model answers an ordinary prompt with rare words that encode it."""
    from llm_conformance.fixtures.errors import Unsupported
    from llm_conformance.fixtures.scripted.control_words import control_words_of

    try:
        echo_words = set(control_words_of(model).echo_words.values())
    except Unsupported:
        return False
    words = text.split()
    return 2 * sum(word in echo_words for word in words) > len(words)
