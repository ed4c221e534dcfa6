"""What a server reveals about its software and its weights."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from llm_conformance.adapters.http_protocols.transport import ServerError, fetch

# For each runtime, a pattern for a response. Its group, if there is one, is the version. A llama.cpp that was
# built without its git history has no real build number.
FINGERPRINTS = {
    "llama.cpp": r'"system_fingerprint": ?"b(?:(\d{4,})|\d+)-[0-9a-z]+"',
    "mlx-lm": r'"system_fingerprint": ?"(\d+\.\d+\.\d+)-\d+\.\d+\.\d+[^"]*-(?:Linux|macOS)',
    "vllm": r'"system_fingerprint": ?"vllm-(\d+\.\d+\.\d+)',
    "ollama": r'"system_fingerprint": ?"fp_ollama"',
    "transformers": r'"model": ?"[^"]+@main"',
}
RUNTIME_BY_OWNER = {"llamacpp": "llama.cpp", "vllm": "vllm"}  # `owned_by` in /v1/models
VERSION_PATHS = {"ollama": "/api/version", "vllm": "/version"}
# Request fields with which a runtime does not take the prompt from its cache. No other request has this salt.
UNCACHED_FIELDS: dict[str, dict[str, Any]] = {
    "llama.cpp": {"cache_prompt": False},
    "vllm": {"cache_salt": "llm-conformance"},
}
# In this order, since a name such as "bf16-Q4_K_M" has the precision of its source too.
BITS_IN_NAME = (
    r"\bi?q(\d)(?:\b|_)",
    r"\b(\d)-?bit\b",
    r"\b(?:int|w|(?:mx|nv)?fp)([48])(?!\d)",
    r"\b(?:b?f|fp)(16|32)\b",
)


def software_of(server: dict[str, Any], model_entry: dict[str, Any], response: str) -> str:
    """NAME or NAME==VERSION, or "" if the server does not identify itself."""
    name, version = RUNTIME_BY_OWNER.get(str(model_entry.get("owned_by")), ""), ""
    for runtime, pattern in FINGERPRINTS.items():
        if match := re.search(pattern, response):
            name, version = runtime, "".join(match.groups(""))
    with contextlib.suppress(ServerError, OSError, ValueError, LookupError, TypeError, RecursionError):
        if name in VERSION_PATHS and not version:
            version = "".join(re.findall(r"^\d+\.\d+\.\d+", _get(server, VERSION_PATHS[name])["version"]))
        # `transformers serve` adds no revision to the name of a folder, but lists its routes.
        elif not name and model_entry.get("owned_by") == "local":
            name = "transformers" if "/load_model" in _get(server, "/openapi.json")["paths"] else ""
    return f"{name}=={version}" if version else name


def _get(server: dict[str, Any], path: str) -> Any:
    root = server | {"url": server["url"].rstrip("/").removesuffix("/v1")}
    return json.loads(fetch(root, path, seconds=server["probe_seconds"])[1])


def bits_per_weight(name: str, model_entry: dict[str, Any]) -> float | None:
    """The lower of what the model's name says, and what llama-server's size of the file implies."""
    words = name.rpartition("/")[2].lower()
    found = [float(match[1]) for pattern in BITS_IN_NAME if (match := re.search(pattern, words))][:1]
    with contextlib.suppress(LookupError, TypeError, ArithmeticError):
        found.append(round(8 * model_entry["meta"]["size"] / model_entry["meta"]["n_params"], 1))
    return min(found, default=None)
