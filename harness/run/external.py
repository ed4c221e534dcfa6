"""What differs for a server that the user started: which rules apply to it, and what they cost."""

from collections import Counter

from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.rules import Rule
from llm_conformance.harness.workers.pipeline import Loaded
from llm_conformance.harness.workers.runtime import Runtime

NEEDS_REAL_MODEL = "this check needs a running server with the real model: pass --url"
NEEDS_SCRIPTED_MODEL = (
    "this check must choose the model's output, so it needs the model that `llm-conformance scripted` writes"
)


def external_server(runtime: Runtime, model: Model) -> Loaded | None:
    return runtime.open(model, Server) if runtime.is_external_server and runtime.provides(Server) else None


def rules_and_reason(rules: list[Rule], server: Loaded | None) -> tuple[list[Rule], str]:
    """The rules for what the server runs, or else the reason why there are none."""
    is_real = bool(server and server.load.deployment)
    applicable = [rule for rule in rules if rule.real_model == is_real]
    if applicable or not rules:
        return applicable, ""
    return [], NEEDS_SCRIPTED_MODEL if is_real else NEEDS_REAL_MODEL


class SpendingMeter:
    """Attributes a server's requests and tokens to cells."""

    def __init__(self) -> None:
        self._attributed: dict[Loaded, Counter[str]] = {}

    def since_last_reading(self, server: Loaded) -> dict[str, int]:
        total = Counter[str](server.operation(Server.spent)())
        server.load.arguments["spent"].update(dict(total))  # a restarted worker goes on from here
        new, self._attributed[server] = total - self._attributed.get(server, Counter()), total
        return dict(new)
