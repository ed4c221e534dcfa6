"""The first requests to a server: they find the model's name, and show whether it generates anything."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from llm_conformance.adapters.http_protocols.transport import ServerError, fetch, redact_api_key
from llm_conformance.adapters.shared.client import send_request
from llm_conformance.adapters.url import identity

API_KEY_VARIABLE = "LLM_CONFORMANCE_API_KEY"
SERVED_MODEL_VARIABLE = "LLM_CONFORMANCE_SERVED_MODEL"
CONNECT_SECONDS = 3
MAX_TIMEOUTS = 2  # one endpoint may hang while the others work
MAX_NAMES_SHOWN = 8
CHAT = {"messages": [{"role": "user", "content": "Name a colour."}]}
PROMPT_BY_PROTOCOL: dict[str, dict[str, Any]] = {
    "completions": {"prompt": "Red, green and"},
    **dict.fromkeys(("chat", "responses", "messages"), CHAT),
}


def contact(server: dict[str, Any], model_name: str, served_name: str | None) -> dict[str, Any]:
    """The served `name`, the `text` of a first response and the server's identity, or else a `problem`."""
    server["connect_seconds"] = CONNECT_SECONDS
    entries: list[dict[str, Any]] = []
    try:
        # If more than the model list is broken, the first request for text will report it.
        with contextlib.suppress(
            ServerError, TimeoutError, ValueError, LookupError, TypeError, RecursionError
        ):
            listing = json.loads(fetch(server, "/models", seconds=server["probe_seconds"])[1])["data"]
            entries = [entry | {"id": redact_api_key(server, str(entry["id"]))} for entry in listing]
        names = [entry["id"] for entry in entries]
        server["model"] = served_name or choose_name(names, model_name)
        reply = _first_reply(server)
    except ServerError as error:
        return {"problem": f"{str(error).rstrip('.')}. {_advice(error, server['model'], names)}".rstrip()}
    except OSError as error:
        return {"problem": f"{error}. Check the address, and that the server is running."}
    entry = next((entry for entry in entries if entry["id"] == server["model"]), {})
    return {
        "name": server["model"],
        "text": f"{reply['reasoning']} {reply['text']}",
        "software": identity.software_of(server, entry, reply["raw"]["content"]),
        "bits": identity.bits_per_weight(server["model"], entry),
        "spent": server["spent"],
    }


def choose_name(names: list[str], model_name: str) -> str:
    """The listed model that is named after MODEL, or else the only one listed.

    No other listed model is tried, because requests to it might cost money.
    """
    folder = Path(model_name.partition("@")[0]).absolute().name.lower()
    for matches in (
        lambda name: name == model_name.lower(),
        lambda name: name.rpartition("/")[2] == folder,
        lambda name: folder in name,
        lambda name: "scripted" in name,
        lambda name: True,
    ):
        if len(found := [name for name in names if matches(name.lower())]) == 1:
            return found[0]
    return next((name for name in names if "scripted" in name), model_name)


def _first_reply(server: dict[str, Any]) -> Any:
    """From the first protocol that generates text. Otherwise it raises the most telling error."""
    errors: list[ServerError] = []
    timeouts, empty = 0, None
    for protocol, prompt in PROMPT_BY_PROTOCOL.items():
        request = prompt | {"protocol": protocol, "temperature": 0}
        request["max_tokens"] = 16 if protocol == "responses" else 6
        try:
            reply = send_request(server, request, server["probe_seconds"])
        except ServerError as error:
            errors.append(error)
        except TimeoutError:
            if (timeouts := timeouts + 1) == MAX_TIMEOUTS:
                break
        else:
            if (reply["reasoning"] + reply["text"]).strip():
                return reply
            empty = reply
    if empty:
        return empty
    if timeouts:
        raise ServerError(
            f"a request for a few tokens got no response within {server['probe_seconds']:g} s. "
            "If the server is slow, or loads its model on demand, raise --timeout"
        )
    chat_first = [errors[1], errors[0], *errors[2:]]
    raise min(chat_first, key=lambda error: error.code in (404, 405, 501))


def _advice(error: ServerError, name: str, names: list[str]) -> str:
    if error.code in (401, 403):
        return f"Put a valid API key in ${API_KEY_VARIABLE}."
    if names and name not in names:
        listed = ", ".join(names[:MAX_NAMES_SHOWN]) + (", ..." if len(names) > MAX_NAMES_SHOWN else "")
        return f"It does not list the model {name}. Set ${SERVED_MODEL_VARIABLE} to one of: {listed}"
    if not names and error.code in (301, 302, 307, 308, 400, 404, 405, 501):
        return f"Check that the URL ends in /v1, and that ${SERVED_MODEL_VARIABLE} names the served model."
    return ""
