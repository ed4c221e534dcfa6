"""Which of a chat's tokens are trained on."""

import re
from functools import partial
from itertools import islice
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    Sweep,
    named,
    plain_summary,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import FOLLOW_UP, ModelFiles, claim, file_rule
from llm_conformance.suites.shared.template import (
    EXCHANGE,
    NOT_RENDERED,
    chat_operations,
    given_template,
    renderer,
)
from llm_conformance.suites.shared.text import sweeps, texts, trainers
from llm_conformance.suites.shared.text.expected import NO_ORACLE

MOST_LIMITS = 64
MARKS = "\ufdd0\ufdd1"  # noncharacters
BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# For a model whose own template marks no answers. It judges the runtime all the same.
STAND_IN = (
    "{% for each in messages %}{{ each.role ~ eos_token }}{% if each.role == 'assistant' %}"
    "{% generation %}{{ each.content ~ eos_token }}{% endgeneration %}"
    "{% else %}{{ each.content ~ eos_token }}{% endif %}{% endfor %}"
)


@named
def _chats(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    def turns(content: str) -> Messages:
        return [each | {"content": content} for each in EXCHANGE * 2]

    members = [EXCHANGE, FOLLOW_UP, *map(turns, ["Same", "é語😀", "😀 a", " a ", "a\n", ""])]
    return Sweep(members.copy), Generated(
        texts.chats(vocabulary).strategy.map(lambda chat: [*chat, EXCHANGE[1]]), 60
    )


def _tokens_before(oracle: Oracle, ids: list[int], start: str) -> int | None:
    """How many of a text's ids make up its start."""
    if (own := oracle.encode(start)) is not None and ids[: len(own)] == own:
        return len(own)
    return next((n for n in range(len(ids) + 1) if oracle.vocabulary.spell(ids[:n]) == start.encode()), None)


@rule("chat.mask", {"assistant mask": "messages"})
def test_assistant_mask(tokenizer: Loaded, files: Loaded, model: Model, oracle: Oracle, check: Check) -> None:
    """An assistant mask covers the tokens that the template's {% generation %} blocks write, and no other."""
    own = BLOCK.search(model.chat_template or "")
    if not (tokenizer.operations(Tokenizer.mask, own_format=False) and (own or model.token("eos"))):
        return
    if own:
        operations = chat_operations(tokenizer, Tokenizer.mask, files, model, own_format=False)
        render = renderer(files, model, prompt=False, marks=MARKS)
    else:
        check.note(
            f"{model.name}: no chat template of its own marks answers, so masks were made with one of ours."
        )
        operations = [
            each.using(template=STAND_IN) for each in tokenizer.operations(Tokenizer.mask, own_format=False)
        ]
        render = given_template(files, model, STAND_IN, prompt=False).using(marks=MARKS)

    def expected(messages: Messages) -> Any:
        if not isinstance(marked := render(messages), str) or set(MARKS) & set(str(messages)):
            return NOT_RENDERED
        parts = re.split(f"[{MARKS}]", marked)
        if (ids := oracle.encode("".join(parts))) is None:
            return NO_ORACLE
        found = [_tokens_before(oracle, ids, "".join(parts[:count])) for count in range(1, len(parts))]
        if len(edges := [each for each in found if each is not None]) < len(found):
            return NotJudged("token-across-block-edge", "a token lies across the edge of a generation block")
        return {"ids": ids, "mask": [sum(edge <= at for edge in edges) % 2 for at in range(len(ids))]}

    def other_ids(failure: Failure) -> NotJudged | None:
        """That is for agreement.encode. A prompt that changes when a mask is asked for is a fault here."""
        text = re.sub(f"[{MARKS}]", "", str(render(failure.input)))
        ids = tokenizer.operation(Tokenizer.encode, adds=False)(text)
        if not failure.raised and failure.actual["ids"] == ids != failure.expected["ids"]:
            return NotJudged("other-ids", "the prompt is tokenized differently; see agreement.encode")
        return None

    def explain(failure: Failure) -> str:
        if failure.raised:
            return plain_summary(failure)
        if failure.actual["ids"] != failure.expected["ids"]:
            return "When a mask is asked for, the ids are not those of the template's prompt."
        got, right = (
            oracle.vocabulary.spell([id for id, on in zip(each["ids"], each["mask"], strict=False) if on])
            for each in (failure.actual, failure.expected)
        )
        return f"The mask covers {got.decode(errors='replace')!r}, and the answers are {right.decode()!r}."

    check.that(
        "assistant mask",
        operations,
        expected,
        *_chats(oracle.vocabulary),
        excuse=other_ids,
        explain=explain,
    )


@rule("chat.mask", {"loss mask": "messages"})
def test_loss_mask(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """A loss mask covers each answer and the token that ends it, and nothing of any other message."""
    operations = tokenizer.operations(Tokenizer.mask, own_format=True)
    words = ((text, id) for id, text in reversed(vocabulary.words.items()) if re.fullmatch(" [a-z]{8}", text))
    # One token each, and too rare to be in a format's own text. Two stand at the edges of each message.
    if not operations or len(found := list(islice(words, 14))) < 14:
        return
    pairs = list(zip(found[::2], found[1::2], strict=False))
    chats = [
        [
            {"role": role, "content": f"Say{first}{middle}{last}"}
            for role, ((first, _), (last, _)) in zip([*roles, "assistant"], pairs, strict=False)
        ]
        for roles in sweeps.chat_roles()
        for middle in ("", " é語😀\n\n.")
    ]
    check.that(
        "loss mask",
        [
            each.then(steps.masks_within, edges=[[first, last] for (_, first), (_, last) in pairs])
            for each in operations
        ],
        lambda messages: (
            [[int(each["role"] == "assistant")] for each in messages]
            if messages in chats
            else NotJudged("chat-of-another-model", "a stored chat has the words of another vocabulary")
        ),
        Sweep(chats.copy),
        explain=lambda f: (
            plain_summary(f)
            if f.raised
            else f"Over each message and its end token, the loss mask has the values {f.actual}, where 1 is "
            f"trained on. They should be {f.expected}."
        ),
    )


@rule("chat.mask", {"truncated chat": "limited chat"})
def test_truncated(tokenizer: Loaded, model: Model, check: Check) -> None:
    """A chat that is cut to a limit keeps its first tokens, each with its place in the mask."""
    chat = [*FOLLOW_UP, {"role": "assistant", "content": "Reply"}]
    for operation in tokenizer.operations(Tokenizer.truncated):
        own_format = operation.traits["own_format"]
        options = {} if own_format or BLOCK.search(model.chat_template or "") else {"template": STAND_IN}
        whole = tokenizer.operation(Tokenizer.mask, own_format=own_format)
        if options and not model.token("eos"):
            continue
        if not isinstance(out := whole.using(**options)(chat), dict):
            check.skip("no chat was truncated, since the whole one fails")
            continue
        limits = range(2, len(out["ids"]) + 2)
        check.that(
            "truncated chat",
            operation.using(**options),
            Pipeline(tokenizer).then(trainers.cut_by_hand, whole=whole.function, **options),
            Given(
                [{"messages": chat, "limit": limit} for limit in limits[:: 1 + len(limits) // MOST_LIMITS]]
            ),
            relation=partial(trainers.is_cut_alike, closes=own_format),
            explain=lambda f: (
                plain_summary(f)
                if f.raised
                else f"Cut to {f.input['limit']} tokens, a chat has other ids or another mask than before."
            ),
        )


@file_rule("chat.mask")
def test_blocks(files: ModelFiles, check: Check) -> None:
    """The template's blocks hold each answer with the token that ends it, and no user's message."""
    if not BLOCK.search(files.model.chat_template or ""):
        raise Unsupported("the chat template has no {% generation %} block")
    where, chat = files.where(files.template_place), [*FOLLOW_UP, {"role": "assistant", "content": "Reply"}]
    blocks = files.chat(prompt=False).using(marks=MARKS).then(steps.blocks_in, marks=MARKS)
    if not isinstance(blocks(chat), str):
        raise Unsupported("the chat template refuses a second turn; see chat.prefix")

    def saying(fault: str) -> Any:
        return lambda _: (
            f"{fault} Put an answer and its end token within {{% generation %}}, and no other turn."
        )

    ends = [files.vocabulary.show(id) for id in files.turn_ends[:1]]
    ends = [each for each in ends if each in str(files.chat(prompt=False)(chat)).rpartition("Reply")[2]]
    wanted = [("an earlier answer", "Answer", True), ("the last answer", "Reply", False)]
    for what, text, warn in wanted + [("the end token", each, False) for each in ends]:
        claim(
            check,
            f"{what} in a block of {files.template_place}",
            blocks,
            text,
            [chat],
            saying(f"No block of {where} holds {what}, so that is not trained on."),
            relation=is_.contains,
            warn=warn,  # some train on the last turn alone
        )
    for text in ("Question", "Sequel"):
        claim(
            check,
            f"no {text} in a block of {files.template_place}",
            blocks,
            text,
            [chat],
            saying(f"A block of {where} holds a user's message, so that is trained on."),
            relation=is_.lacks,
        )
