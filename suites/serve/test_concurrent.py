"""Requests that meet in a server."""

from functools import partial
from itertools import groupby
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Loaded, rule
from llm_conformance.suites.serve import scripts
from llm_conformance.suites.shared.server import readings
from llm_conformance.suites.shared.server.answers import (
    UNSCRIPTABLE,
    Answers,
    answers_of,
    explaining,
    nearest,
)
from llm_conformance.suites.shared.server.routes import Route, routes_of


@rule("serve.concurrent", {"sent together": "requests", "sent in turn": "requests"})
def test_concurrent(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """Requests that are sent together, repeated, or sent after one that was cancelled get the answers that
    they get alone.
    """
    answers = answers_of(model)
    for loaded, own in groupby(routes_of(server, files, model, check), lambda route: route.server):
        _judge(loaded, list(own), answers, check)


def _judge(server: Loaded, routes: list[Route], answers: Answers, check: Check) -> None:
    def route_of(request: dict[str, Any]) -> Route:
        return next((each for each in routes if each.chat == request["chat"]), routes[0])

    def said(request: dict[str, Any]) -> int:
        """A prompt can go on with its own answer only where nothing stands between the two."""
        return request.get("said", 0) * (not route_of(request).chat and not route_of(request).after)

    def body(request: dict[str, Any]) -> Body:
        sent = route_of(request).saying(request["script"]) | {"stream": request["stream"]}
        if said(request):
            sent["prompt"] += answers.vocabulary.text(request["script"]["ids"][: said(request)]) or ""
        return sent | ({"hangs_up": True} if request.get("hangs_up") else {})

    def bodies(requests: list[dict[str, Any]]) -> list[Body]:
        return list(map(body, requests))

    def sound(requests: list[dict[str, Any]]) -> Any:
        """What becomes of a leading space is for serve.text to judge."""
        rests = [each["script"] | {"ids": each["script"]["ids"][said(each) :]} for each in _awaited(requests)]
        if UNSCRIPTABLE in (endings := list(map(answers.endings, rests))):
            return UNSCRIPTABLE
        return [[*each, *([text.removeprefix(" "), why] for text, why in each)] for each in endings]

    in_turn = server.operation(Server.in_turn)
    check.that(
        "sent in turn",
        in_turn.given(bodies).then(readings.endings_of),
        sound,
        scripts.sessions(answers),
        relation=readings.each_one_of,
        show=lambda f: (list(map(nearest, f.expected, f.actual)), f.actual),
        explain=explaining(partial(_sent, "one after another"), partial(_wrong, "by its script")),
    )
    # Against the server itself, so that what it does wrong to a lone request does not count here again.
    check.that(
        "sent together",
        server.operation(Server.at_once).given(bodies).then(readings.endings_of, counts=True),
        in_turn.given(lambda requests: bodies(_awaited(requests))).then(readings.endings_of, counts=True),
        scripts.plain_crowds(answers),
        *[scripts.crowds(answers)] * routes[0].thorough,
        explain=explaining(partial(_sent, "together"), partial(_wrong, "alone")),
    )


def _awaited(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [request for request in requests if not request.get("hangs_up")]


def _sent(how: str, failure: Failure) -> str:
    left = len(failure.input) - len(_awaited(failure.input))
    return (
        f"{len(failure.input)} requests are sent {how}{f', and the clients of {left} hang up' * bool(left)}."
    )


def _wrong(oracle: str, failure: Failure) -> str:
    right, got = next(pair for pair in zip(*failure.shown, strict=True) if pair[0] != pair[1])
    return f"One gets {got}, and {oracle} {right}."
