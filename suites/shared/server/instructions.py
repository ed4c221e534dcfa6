"""The claim that a developer message reaches the model, for a server whose exact prompt is already wrong."""

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.values import Body, Messages
from llm_conformance.harness.api import Check, Given, Loaded
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import protocol_operation, shortest_limit
from llm_conformance.suites.shared.server.scripted_model import request_explainer

DEVELOPER_CLAIM = {"developer message": "messages"}


def _chat(role: str) -> Messages:
    return [{"role": role, "content": "One Two Three Rules"}, {"role": "user", "content": "Question"}]


def _with_shorter_first_message(chat: Messages) -> Messages:
    return [chat[0] | {"content": "One"}, *chat[1:]]


def check_developer_message_is_kept(check: Check, server: Loaded, protocol: str) -> None:
    """Whatever template the server uses, a longer message must give a longer prompt."""

    def request(chat: Messages) -> Body:
        return {"messages": chat, "max_tokens": shortest_limit(protocol), "may_refuse": True}

    if not PROTOCOLS[protocol].can_express(request(_chat("developer"))):
        return
    count = protocol_operation(server, protocol).given(request).then(responses.prompt_tokens_unless_refused)
    count_shorter = (
        protocol_operation(server, protocol)
        .given(lambda chat: request(_with_shorter_first_message(chat)))
        .then(responses.prompt_tokens_unless_refused)
    )
    longer, shorter = count(_chat("system")), count_shorter(_chat("system"))
    if not (type(longer) is type(shorter) is int and longer > shorter):
        check.skip("developer messages were not tested, because a system message is already lost or refused")
        return
    check.that(
        "developer message",
        count,
        count_shorter,
        Given([_chat("developer")]),
        relation=responses.is_longer_or_refused,
        show=lambda f: (f"more than {f.expected} prompt tokens", f.actual),
        kind=lambda _: "drops text",
        explain=request_explainer(
            lambda _: "A system message in its place does reach the model.",
            lambda _: "The server drops a developer message: a longer one gives no more prompt tokens.",
        ),
    )
