"""A server's two routes, once it is proved that the scripted model can be driven through them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Lacks, Raised, Unsupported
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
NO_SUCH_ROUTE = "HTTP (404|405|501) from "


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

    @property
    def reads_gguf(self) -> bool:
        """Whether the server was given a GGUF. For someone else's, the name of its model must tell."""
        model = self.server.load.arguments.get("model")
        return str(getattr(model, "path", model)).endswith(".gguf")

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
        with check.part():
            servers.append(server.variant(imported=True))
    for each in servers:
        for outcome in _both_proved(each, files, model):
            with check.part():
                if isinstance(outcome, Exception):
                    raise outcome
                # Routes share most of their code, and each token costs a server 10 to 20 ms.
                found.append(replace(outcome, thorough=not found or check.effort is Effort.NIGHTLY))
    return found


def require_driven(server: Loaded, files: Loaded, model: Model) -> Route | None:
    """The chat route, or None if only the other follows a plain script.

    Raises CannotJudge, with the likely cause, if neither does or the server has no chat route.
    """
    chat, completions = _both_proved(server, files, model)
    if isinstance(chat, Route):
        return chat
    if isinstance(completions, Route) and not isinstance(chat, Lacks):
        return None
    raise next((each for each in (chat, completions) if isinstance(each, CannotJudge)), chat)


def _both_proved(server: Loaded, files: Loaded, model: Model) -> list[Route | Exception]:
    """The chat route and the completions route, or why each cannot be used."""
    if server not in _PROVED:
        _PROVED[server] = _prove_both(server, files, model)
    return _PROVED[server]


def _prove_both(server: Loaded, files: Loaded, model: Model) -> list[Route | Exception]:
    """Where one route follows the script, the address and the model are right.

    A failure of the other is then a finding, and a 404 means that the server does not have that route.
    """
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
    for at, capability in enumerate(("chat-route", "completions-route") if one_works else ()):
        if isinstance(outcome := outcomes[at], _Fails):
            outcomes[at] = outcome.route
        elif isinstance(outcome, CannotJudge) and re.search(NO_SUCH_ROUTE, str(outcome)):
            outcomes[at] = Lacks(capability)
    return outcomes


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
        if is_fatal(reply):
            break
        if _text(reply).strip() == right:
            return route
    for route, reply in replies.items():
        if " ".join(right.split()[2:-2]) in _text(reply):
            return route
    reply, request = replies[first], first.saying(script)
    runtime, path = first.server.runtime, "chat/completions" if first.chat else "completions"
    name = f"The server at {runtime.path}" if runtime.by_url else runtime.name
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


def is_fatal(output: Any) -> bool:
    """A crash or a hang, which nothing excuses."""
    return isinstance(output, Raised) and output.type in Raised.FATAL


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
