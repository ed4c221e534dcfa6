"""The token ids that reach the model through a server."""

from functools import partial
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import SPANS
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import (
    Check,
    Effort,
    Failure,
    Generated,
    Given,
    Loaded,
    Runtime,
    Source,
    Subset,
    Sweep,
    classify_text_change,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared.prompts import common_prefix_length
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.dropped import (
    DEVELOPER_CLAIM,
    check_developer_message_is_kept,
    check_image_is_not_dropped,
)
from llm_conformance.suites.shared.server.echo import SIMPLE_CHAT, MeasuredPromptEcho, PromptEcho
from llm_conformance.suites.shared.server.endpoints import (
    MIN_RESPONSES_LIMIT,
    Endpoint,
    chosen_protocols,
    working_endpoints,
)
from llm_conformance.suites.shared.server.opening import open_server, search_step
from llm_conformance.suites.shared.server.scripted_model import (
    ScriptedModel,
    most_similar,
    request_explainer,
    scripted_model_of,
)
from llm_conformance.suites.shared.text import texts

# Echoing a prompt is slow, so each text holds many things that a server or a conversion may get wrong.
TRICKY_TEXTS = [" Hi,\tit's $1234\n", "\ne\u0301\xa0語😀\r\n\\ ", 'a  7{{"b"}} <c>&\n\n\n']
ROLES = ["user", "assistant", "system", "developer"]
ECHO_METHOD = "This was measured by making the tiny test model echo the prompt that it received."


def _chat(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


EACH_ROLE = [_chat((role, "One"), ("user", "Two")) for role in ROLES if role != "system"]
PLAIN_CHATS = [
    _chat(("user", "One")),
    _chat(("system", " One\n"), ("user", "Two ")),
    _chat(("user", "One"), ("assistant", "\nTwo "), ("user", "Three")),
]


@memoize_with_disk_cache_key
def _fixed_and_random_chats(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    members = [
        _chat(("system", "One"), ("user", TRICKY_TEXTS[0])),  # replaces any default system prompt
        *(_chat(("user", text)) for text in TRICKY_TEXTS[1:]),
    ]
    fixed = Sweep(lambda: members, shrinker=_shrink_last_message)
    return fixed, Generated(texts.random_chats(vocabulary).strategy, 2, 30)


@memoize_with_disk_cache_key
def _chats_in_any_order() -> Generated:
    """Every role in every position, except that the last message is the user's. The texts are plain."""
    roles = st.lists(st.sampled_from(ROLES), min_size=1, max_size=4)
    words = ["One", "Two", "Three", "Rules", "Question"]
    return Generated(roles.map(lambda before: _chat(*zip([*before, "user"], words, strict=False))), 16, 20)


def _shrink_last_message(chat: list[dict[str, str]], first_failing: Any) -> Any:
    def with_last_content(text: str) -> list[dict[str, str]]:
        return [*chat[:-1], chat[-1] | {"content": text}]

    def first_failing_text(candidates: list[str]) -> str | None:
        [text] = candidates
        return text if first_failing([with_last_content(text)]) else None

    return with_last_content(_shrink_from_ends(chat[-1]["content"], first_failing_text))


def _shrink_from_ends(text: str, first_failing: Any) -> str:
    """Tries one candidate at a time. The general shrinker, `cut`, would echo hundreds of prompts."""
    width = len(text) // 2
    while width:
        candidates = (text[width:], text[:-width])
        if shorter := next(
            (candidate for candidate in candidates if candidate and first_failing([candidate])), None
        ):
            text, width = shorter, min(width, len(shorter) // 2)
        else:
            width //= 2
    return text


@memoize_with_disk_cache_key
def _fixed_and_random_texts(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    fixed = Sweep(lambda: TRICKY_TEXTS[:1], shrinker=_shrink_from_ends)
    return fixed, Generated(texts.texts(vocabulary).strategy, 2, 30)


@rule(
    "serve.prompt",
    {
        "chat": "messages",
        "roles": "messages",
        "content in parts": "messages",
        "completion": "text",
        "stored history": "name",
        "image": "text",
        **DEVELOPER_CLAIM,
    },
    opens=Server,
)
def test_prompt(runtime: Runtime, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A server gives the model the token ids that the model's own chat template and tokenizer produce."""
    small = open_server(runtime, model)
    for endpoint in working_endpoints(small, files, check):
        echo = PromptEcho(endpoint, files)
        if not endpoint.chat:
            _check_echo(check, "completion", echo, Given(["One"]))
        elif echo.can_be_decoded(check):
            is_right = _check_echo(
                check, "chat", echo, Sweep(PLAIN_CHATS.copy, shrinker=_shrink_last_message)
            )
            _check_echo(
                check, "content in parts", PromptEcho(endpoint, files, two_parts=True), Given([SIMPLE_CHAT])
            )
            if is_right:
                _check_roles(check, echo)
            else:
                check.skip(
                    "unusual orders of roles were not tested, because ordinary chats are already wrong"
                )
                check_developer_message_is_kept(check, small, endpoint.protocol)
        if endpoint.protocol == "chat":
            check_image_is_not_dropped(check, small)
        if endpoint.protocol == "responses":
            _check_unknown_history_is_refused(check, endpoint)
    if small.stand_in and check.effort is Effort.QUICK:
        return
    # These inputs test the tokenizer, so they need the model's own vocabulary.
    whole = open_server(runtime, model, small=False)
    protocols = chosen_protocols(check)
    for endpoint in working_endpoints(whole, files, check, protocols if whole is small else protocols[:2]):
        echo = MeasuredPromptEcho(endpoint, files)
        if not endpoint.chat:
            _check_echo(
                check, "completion", echo, *_fixed_and_random_texts(vocabulary)[: check.effort.pick(1, 1, 2)]
            )
        elif echo.can_be_decoded(check):
            _check_echo(check, "chat", echo, *_fixed_and_random_chats(vocabulary))


def _check_roles(check: Check, echo: PromptEcho) -> None:
    step = search_step(echo.endpoint.server)
    fixed = Given(list(filter(echo.has_expected_prompt, EACH_ROLE)))
    _check_echo(
        check, "roles", echo, fixed, Subset(_chats_in_any_order(), echo.has_expected_prompt, step=step)
    )


def _check_unknown_history_is_refused(check: Check, endpoint: Endpoint) -> None:
    """A server that accepts the id of a response that it never gave cannot be using it."""

    def request(id: str) -> Body:
        return endpoint.request("One", MIN_RESPONSES_LIMIT) | {
            "may_refuse": True,
            "native": {"previous_response_id": id},
        }

    check.that(
        "stored history",
        endpoint.operation.given(request).then(responses.was_refused),
        lambda _: True,
        Given(["resp_unknown"]),
        explain=request_explainer(
            lambda _: "It must use the stored conversation, or refuse the request.",
            lambda _: (
                "The server accepts a previous_response_id that it never issued, so it ignores that field."
            ),
        ),
    )


def _check_echo(check: Check, label: str, echo: PromptEcho, *sources: Source) -> bool:
    endpoint, model = echo.endpoint, echo.endpoint.server.model
    bos = [vocabulary_of(endpoint.server.served).ids.get(model.token("bos") or "")]

    def only_adds_bos(failure: Failure) -> bool:
        """Like chat.agrees, this only warns if BOS is added to a chat whose template has none."""
        is_chat = isinstance(failure.input, list)
        return is_chat and any(ids[:1] != bos and failure.actual == bos + ids for ids in failure.expected)

    def in_original_ids(failure: Failure) -> tuple[Any, Any]:
        expected, actual = (
            endpoint.original_ids(most_similar(failure.expected, failure.actual)),
            failure.actual,
        )
        return expected, endpoint.original_ids(actual) if isinstance(actual, list) else actual

    return check.that(
        label,
        echo.pipeline(responses.echoed_prompt),
        echo.expected_prompts,
        *sources,
        relation=one_of,
        show=in_original_ids,
        valid_outputs=lambda f: list(map(endpoint.original_ids, f.expected)),
        kind=partial(_failure_kind, vocabulary_of(model)),
        warn=only_adds_bos,
        explain=request_explainer(
            lambda _: ECHO_METHOD, partial(_describe_difference, scripted_model_of(model))
        ),
    )


def _failure_kind(vocabulary: Vocabulary, failure: Failure) -> str:
    expected, actual = (
        vocabulary.text(ids) if isinstance(ids, list) else None for ids in failure.reported_values
    )
    if expected is None or actual is None:
        return "differs"
    if expected == actual:
        return "cuts text otherwise"  # the stored name for "same text, different tokenization"
    return classify_text_change(expected, actual)


def _describe_difference(scripted: ScriptedModel, failure: Failure) -> str:
    expected, actual = failure.reported_values
    if isinstance(actual, str):
        return (
            "The model's echo of its prompt could not be decoded, so the server changed the prompt or the "
            f"output: {actual[:80]!r}."
        )
    start = common_prefix_length(expected, actual)
    if start == 0 and len(actual) > len(expected) + 1 and len(actual) in SPANS:
        return (
            f"The prompt that the model received has at least {len(actual)} tokens, which is all that it "
            f"could echo. The model's own template and tokenizer give {len(expected)}."
        )
    received, correct = (
        scripted.format_tokens(ids[start : start + 6]) or "no more tokens" for ids in (actual, expected)
    )
    return (
        f"The prompt that the model received differs at token {start}: it has {received}, "
        f"where the model's own template and tokenizer give {correct}."
    )
