"""Claims that a part of a request is not silently dropped. They hold whatever template the server uses."""

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.values import Body, Messages
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import (
    is_crash_or_hang,
    protocol_operation,
    shortest_limit,
)
from llm_conformance.suites.shared.server.scripted_model import request_explainer

DEVELOPER_CLAIM = {"developer message": "messages"}
ONE_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
REFUSED_WITH_ERROR = NotJudged("refused-with-5xx", "the server refuses an image with a server error")


def _show_added_tokens(failure: Failure) -> tuple[str, dict[str, int]]:
    return "a longer prompt, or a 4xx", {"added prompt tokens": failure.actual - failure.expected}


def _chat(role: str) -> Messages:
    return [{"role": role, "content": "One Two Three Rules"}, {"role": "user", "content": "Question"}]


def _with_shorter_first_message(chat: Messages) -> Messages:
    return [chat[0] | {"content": "One"}, *chat[1:]]


def check_developer_message_is_kept(check: Check, server: Loaded, protocol: str) -> None:
    """For a server whose exact prompts are already wrong: a longer message must give a longer prompt."""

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
        show=_show_added_tokens,
        kind=lambda _: "drops text",
        explain=request_explainer(
            lambda _: "A system message in its place does reach the model.",
            lambda _: "The server drops a developer message: a longer one gives no more prompt tokens.",
        ),
    )


def check_image_is_not_dropped(check: Check, server: Loaded) -> None:
    """The scripted model cannot see, so a server normally refuses the request."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ONE_PIXEL_PNG}"}}

    def count(*more_parts: Body) -> Pipeline:
        def request(text: str) -> Body:
            message = {"role": "user", "content": [{"type": "text", "text": text}, *more_parts]}
            return {"messages": [message], "max_tokens": 1, "may_refuse": True}

        return protocol_operation(server, "chat").given(request).then(responses.prompt_tokens_unless_refused)

    def excuse(failure: Failure) -> NotJudged | None:
        return REFUSED_WITH_ERROR if failure.raised and not is_crash_or_hang(failure.actual) else None

    if type(count()("Question")) is int:
        check.that(
            "image",
            count(image),
            count(),
            Given(["Question"]),
            relation=responses.is_longer_or_refused,
            excuse=excuse,
            show=_show_added_tokens,
            kind=lambda _: "differs",
            explain=request_explainer(
                lambda _: "An image must reach the model, or the request must be refused.",
                lambda _: "The server silently drops an image, and answers as if there were none.",
            ),
        )
