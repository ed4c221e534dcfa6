"""A server's two routes, once it is proved that the scripted model can be driven through them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.formats.messages import in_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.words import Words, encoder_of, span_for, words_of
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Check, Effort, Loaded, Pipeline
from llm_conformance.suites.shared.template import EXCHANGE, renderer, takes_parts

ROOM = 80  # the most tokens that a chat's messages add to the template's own
PLAIN_WORDS, RULER = 8, 64


@dataclass(frozen=True, eq=False)
class Route:
    server: Loaded
    words: Words
    chat: bool
    parts: bool = False  # the template takes content only as a list of parts
    longest: int = ROOM  # of a prompt to spell, so that it fits into the context that was proved
    after: int = 0  # how many tokens the server puts behind a message
    surplus: int = 0  # how many of those the model's own template does not have
    opening: Sequence[int] = ()  # what the model must say first, for the server to take the rest as content
    thorough: bool = True  # it also gets the inputs that are slow, or that are drawn

    @cached_property
    def operation(self) -> Pipeline:
        return self.server.operation(Server.chat if self.chat else Server.completions)

    def request(self, prompt: Any, max_tokens: int) -> Body:
        """`prompt` is a text, or for a chat its messages."""
        if self.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
            prompt = in_parts(prompt) if self.parts else prompt
        return {"messages" if self.chat else "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}

    def saying(self, script: dict[str, Any]) -> Body:
        prompt = self.words.say([*self.opening, *script["ids"]], self.after)
        stop = {"stop": script["stop"]} if script["stop"] else {}
        return self.request(prompt, len(self.opening) + script["max_tokens"]) | stop

    def whole_and_streamed(self, prepare: Callable[[Any], Body], then: Callable[..., Any]) -> list[Pipeline]:
        whole = self.operation.given(prepare)
        return [whole.then(then), whole.using(stream=True).then(then)]


class _Fails(CannotJudge):
    """The plain script gave an HTTP 500, or killed the server."""

    def __init__(self, message: str, route: Route) -> None:
        super().__init__(message)
        self.route = route


_PROVED: dict[Loaded, list[Route | Exception]] = {}


def routes_of(server: Loaded, files: Loaded, model: Model, check: Check) -> list[Route]:
    """Those that follow a plain script, of the server and of its variant. `check` is told of the others."""
    servers = [server]
    found: list[Route] = []
    if "imported" in server.variants:
        try:
            servers.append(server.variant(imported=True))
        except (Unsupported, CannotJudge) as error:
            _tell(check, error)
    for each in servers:
        if each not in _PROVED:
            _PROVED[each] = _both_proved(each, files, model)
        for outcome in _PROVED[each]:
            if isinstance(outcome, Route):
                # Routes share most of their code, and each token costs a server 10 to 20 ms.
                found.append(replace(outcome, thorough=not found or check.effort is Effort.NIGHTLY))
            else:
                _tell(check, outcome)
    return found


def require_driven(server: Loaded, files: Loaded, model: Model) -> None:
    """Raises CannotJudge, with the likely cause, unless some route follows a plain script."""
    if server not in _PROVED:
        _PROVED[server] = _both_proved(server, files, model)
    errors = [each for each in _PROVED[server] if isinstance(each, Exception)]
    if len(errors) == len(_PROVED[server]):
        raise next((each for each in errors if isinstance(each, CannotJudge)), errors[0])


def _both_proved(server: Loaded, files: Loaded, model: Model) -> list[Route | Exception]:
    """Where one route follows the script, the model is right. A failure of the other is then a finding."""
    outcomes: list[Route | Exception] = []
    for chat in (True, False):
        try:
            outcomes.append(_proved(list(_candidates(server, chat, files, model))))
        except (Unsupported, CannotJudge) as error:
            outcomes.append(error)
    one_works = any(isinstance(each, Route) for each in outcomes)
    if isinstance(outcomes[0], Unsupported) and isinstance(outcomes[1], _Fails):
        # It may have a chat format where the model has no template. Any answer shows that the model runs.
        one_works = not isinstance(
            server.operation(Server.chat)({"messages": EXCHANGE[:1], "max_tokens": 1}), Raised
        )
    return [each.route if one_works and isinstance(each, _Fails) else each for each in outcomes]


def _tell(check: Check, error: Exception) -> None:
    (check.skipped if isinstance(error, Unsupported) else check.errors).append(str(error))


def _candidates(server: Loaded, chat: bool, files: Loaded, model: Model) -> Iterator[Route]:
    """The route as the model's template has it, with each opening that a server's parser may wait for."""
    route, encode = Route(server, words_of(model), chat), encoder_of(model)
    if not chat:
        yield route
        return
    last, word = next(iter(route.words.carriers.items()))
    question = [{"role": "user", "content": f"Say {word}"}]
    prompt = str(renderer(files, model)(question))
    if last not in (ids := encode(prompt)):
        raise Unsupported("the chat template does not hold the user's message; see the files runtime")
    parts, longest = takes_parts(files, model), span_for(len(ids) + ROOM)
    yield (route := replace(route, parts=parts, longest=longest, after=ids[::-1].index(last)))
    turn = str(renderer(files, model, prompt=False)([*question, EXCHANGE[1]]))
    openings = [turn.removeprefix(prompt).rpartition(EXCHANGE[1]["content"])[0]] * turn.startswith(prompt)
    openings += [f"</{tag}>" for tag in re.findall(r"<(\w+)>\s*$", prompt)]  # it has begun to think
    for opening in filter(vocabulary_of(model).added_in, openings):
        yield replace(route, opening=encode(opening))


def _proved(candidates: list[Route]) -> Route:
    """A server whose answer is nearly right is judged: that is for a finding to tell."""
    first = candidates[0]
    plain = dict(list(first.words.carriers.items())[:PLAIN_WORDS])
    # As long as the longest request that is to come, with its answer.
    ids = [*plain, *[next(iter(plain))] * (first.longest * 3 // 2 - PLAIN_WORDS)]
    script, right = {"ids": ids, "stop": [], "max_tokens": PLAIN_WORDS}, " ".join(plain.values())
    replies: dict[Route, Any] = {}
    for route in _with_measured_after(candidates):
        replies[route] = reply = route.operation(route.saying(script))
        if isinstance(reply, Raised) and reply.type in Raised.FATAL:
            break
        if _text(reply).strip() == right:
            return route
    for route, reply in replies.items():
        if " ".join(right.split()[2:-2]) in _text(reply):
            return route
    reply, request = replies[first], first.saying(script)
    name, path = first.server.runtime.release.name, "chat/completions" if first.chat else "completions"
    got = f"It gave {reply}" if isinstance(reply, Raised) else f"It said {_text(reply)[:60]!r}"
    what = (
        f"{name} does not follow a plain script through /{path}. {got}, and the script was {right[:60]!r}. "
    )
    if re.match("crash|.*: HTTP 500", str(reply)) and not _is_cramped(reply, len(ids)):
        raise _Fails(what + "It probably could not load the model: see its log.", first)
    raise CannotJudge(what + _likely_cause(reply, len(ids), lambda: first.operation(request)))


def _with_measured_after(candidates: list[Route]) -> Iterator[Route]:
    """A server may have a template of its own. Each token that it puts behind a script skips one id."""
    yield from candidates
    first = candidates[0]
    marks = dict(list(first.words.carriers.items())[:RULER])
    reply = first.operation(first.request(first.words.say(list(marks)), 1))
    with contextlib.suppress(ValueError):
        after = list(marks.values()).index(_text(reply, "reasoning", "text").strip())
        surplus = max(0, after - first.after)
        yield from (
            replace(each, after=after, surplus=surplus) for each in candidates if after != first.after
        )


def _text(reply: Any, *fields: str) -> str:
    return "" if isinstance(reply, Raised) else "".join(reply[each] for each in fields or ["text"])


def _is_cramped(reply: Any, span: int) -> bool:
    if isinstance(reply, Raised):
        return re.search("(?i)context|too long|max.{0,20}len", reply.message) is not None
    counted = isinstance(reply["usage"], dict) and reply["usage"].get("prompt_tokens")
    return isinstance(counted, int) and 0 < counted < 2 * span


def _likely_cause(reply: Any, span: int, again: Callable[[], Any]) -> str:
    if _is_cramped(reply, span):
        return f"Its context is probably too short: give each request {4 * span} tokens or more."
    if isinstance(reply, Raised):
        return "Check that the address ends in /v1, and that the scripted model is loaded."
    if _text(again()) != _text(reply):
        return (
            "Asked again, it said something else: it probably forces sampling, and must allow temperature 0."
        )
    return "It probably serves another model: serve what `llm-conformance scripted` writes for this one."
