"""Masks that select which tokens of a chat are trained on."""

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
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import CHAT_WITH_FOLLOW_UP, ModelFiles, claim, file_rule
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    TWO_TURN_CHAT,
    chat_operations,
    chat_template_renderer,
    template_pipeline,
)
from llm_conformance.suites.shared.text import sweeps, texts, trainers
from llm_conformance.suites.shared.text.expected import SKIP_WITHOUT_REFERENCE_RESULT
from llm_conformance.suites.shared.text.summaries import explain_wrong_output

MAX_TRUNCATION_LENGTHS_TESTED = 64
GENERATION_BLOCK_DELIMITERS = (
    "\ufdd0\ufdd1"  # Unicode noncharacters, rendered at the start and end of each generation block
)
GENERATION_TAG_PATTERN = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Used to test the runtime when the model's own template has no generation blocks.
FALLBACK_TEMPLATE_WITH_GENERATION_TAGS = (
    "{% for each in messages %}{{ each.role ~ eos_token }}{% if each.role == 'assistant' %}"
    "{% generation %}{{ each.content ~ eos_token }}{% endgeneration %}"
    "{% else %}{{ each.content ~ eos_token }}{% endif %}{% endfor %}"
)


@memoize_with_disk_cache_key
def _chats_ending_with_assistant_message(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    def chat_with_content(content: str) -> Messages:
        return [message | {"content": content} for message in TWO_TURN_CHAT * 2]

    members = [
        TWO_TURN_CHAT,
        CHAT_WITH_FOLLOW_UP,
        *map(chat_with_content, ["Same", "é語😀", "😀 a", " a ", "a\n", ""]),
    ]
    return Sweep(members.copy), Generated(
        texts.random_chats(vocabulary).strategy.map(lambda chat: [*chat, TWO_TURN_CHAT[1]]), 60
    )


def _prefix_token_count(oracle: Oracle, ids: list[int], prefix: str) -> int | None:
    """How many of a text's ids encode `prefix`. None if a token spans the end of the prefix."""
    if (prefix_ids := oracle.encode(prefix)) is not None and ids[: len(prefix_ids)] == prefix_ids:
        return len(prefix_ids)
    return next(
        (
            count
            for count in range(len(ids) + 1)
            if oracle.vocabulary.to_bytes(ids[:count]) == prefix.encode()
        ),
        None,
    )


@rule("chat.mask", {"assistant mask": "messages"})
def test_assistant_mask(tokenizer: Loaded, files: Loaded, model: Model, oracle: Oracle, check: Check) -> None:
    """An assistant mask covers exactly the tokens that the template's {% generation %} blocks produce."""
    has_blocks = GENERATION_TAG_PATTERN.search(model.chat_template or "")
    if not (tokenizer.operations(Tokenizer.mask, own_format=False) and (has_blocks or model.token("eos"))):
        return
    if has_blocks:
        operations = chat_operations(tokenizer, Tokenizer.mask, files, model, own_format=False)
        render = chat_template_renderer(files, model, prompt=False, marks=GENERATION_BLOCK_DELIMITERS)
    else:
        check.note(
            f"{model.name}: its chat template has no {{% generation %}} blocks, so assistant masks were "
            "tested with a substitute template."
        )
        operations = [
            operation.using(template=FALLBACK_TEMPLATE_WITH_GENERATION_TAGS)
            for operation in tokenizer.operations(Tokenizer.mask, own_format=False)
        ]
        render = template_pipeline(files, model, FALLBACK_TEMPLATE_WITH_GENERATION_TAGS, prompt=False).using(
            marks=GENERATION_BLOCK_DELIMITERS
        )

    def expected(messages: Messages) -> Any:
        if not isinstance(marked := render(messages), str) or set(GENERATION_BLOCK_DELIMITERS) & set(
            str(messages)
        ):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        parts = re.split(f"[{GENERATION_BLOCK_DELIMITERS}]", marked)
        if (ids := oracle.encode("".join(parts))) is None:
            return SKIP_WITHOUT_REFERENCE_RESULT
        found = [_prefix_token_count(oracle, ids, "".join(parts[:count])) for count in range(1, len(parts))]
        if len(edges := [edge for edge in found if edge is not None]) < len(found):
            return NotJudged(
                "token-across-block-edge",
                "a token spans the edge of a {% generation %} block, so its mask value is ambiguous",
            )
        return {"ids": ids, "mask": [sum(edge <= index for edge in edges) % 2 for index in range(len(ids))]}

    def excuse_different_ids(failure: Failure) -> NotJudged | None:
        """agreement.encode reports wrong ids. A prompt that changes when a mask is requested fails here."""
        text = re.sub(f"[{GENERATION_BLOCK_DELIMITERS}]", "", str(render(failure.input)))
        ids = tokenizer.operation(Tokenizer.encode, adds=False)(text)
        if not failure.raised and failure.actual["ids"] == ids != failure.expected["ids"]:
            return NotJudged(
                "other-ids",
                "the mask is not checked, because the runtime already tokenizes the prompt wrongly; see "
                "agreement.encode",
            )
        return None

    def masked_text(output: dict[str, list[int]]) -> str:
        ids = [id for id, included in zip(output["ids"], output["mask"], strict=False) if included]
        return oracle.vocabulary.to_bytes(ids).decode(errors="replace")

    def explain(failure: Failure) -> str:
        if failure.actual["ids"] != failure.expected["ids"]:
            return "Requesting an assistant mask gives different prompt ids than the chat template does."
        return (
            f"The assistant mask covers the wrong tokens. It covers {masked_text(failure.actual)!r}, but the "
            f"template's generation blocks contain {masked_text(failure.expected)!r}."
        )

    check.that(
        "assistant mask",
        operations,
        expected,
        *_chats_ending_with_assistant_message(oracle.vocabulary),
        excuse=excuse_different_ids,
        explain=explain_wrong_output(explain),
    )


def _describe_wrong_loss_mask(failure: Failure) -> str:
    if len(failure.actual) != len(failure.expected):
        return "The tokenized chat is missing a message, or its loss mask is not the same length as its ids."
    index = next(index for index, values in enumerate(failure.expected) if failure.actual[index] != values)
    role = failure.input[index]["role"]
    if role == "assistant":
        return f"The loss mask leaves out tokens of message {index + 1} (assistant) or its end token."
    return f"The loss mask trains on message {index + 1} ({role}), but should cover only assistant messages."


@rule("chat.mask", {"loss mask": "messages"})
def test_loss_mask(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """A loss mask covers each assistant message and its end token, and no part of any other message."""
    operations = tokenizer.operations(Tokenizer.mask, own_format=True)
    words = (
        (text, id) for id, text in reversed(vocabulary.utf8_tokens.items()) if re.fullmatch(" [a-z]{8}", text)
    )
    # Each message starts and ends with a one-token word that is too rare to occur in a format's own text.
    if not operations or len(found := list(islice(words, 14))) < 14:
        return
    pairs = list(zip(found[::2], found[1::2], strict=False))
    chats = [
        [
            {"role": role, "content": f"Say{first}{middle}{last}"}
            for role, ((first, _), (last, _)) in zip([*roles, "assistant"], pairs, strict=False)
        ]
        for roles in sweeps.chat_role_sequences()
        for middle in ("", " é語😀\n\n.")
    ]
    check.that(
        "loss mask",
        [
            operation.then(
                steps.mask_values_per_message, edges=[[first, last] for (_, first), (_, last) in pairs]
            )
            for operation in operations
        ],
        lambda messages: (
            [[int(message["role"] == "assistant")] for message in messages]
            if messages in chats
            else NotJudged(
                "chat-of-another-model",
                "the saved test chat is skipped, because it was built for another model's vocabulary",
            )
        ),
        Sweep(chats.copy),
        explain=explain_wrong_output(_describe_wrong_loss_mask),
    )


@rule("chat.mask", {"truncated chat": "limited chat"})
def test_truncated_chat_keeps_ids_and_mask(tokenizer: Loaded, model: Model, check: Check) -> None:
    """Truncating a chat keeps its first tokens, with the same mask values."""
    chat = [*CHAT_WITH_FOLLOW_UP, {"role": "assistant", "content": "Reply"}]
    for operation in tokenizer.operations(Tokenizer.truncated):
        own_format = operation.traits["own_format"]
        options = (
            {}
            if own_format or GENERATION_TAG_PATTERN.search(model.chat_template or "")
            else {"template": FALLBACK_TEMPLATE_WITH_GENERATION_TAGS}
        )
        full_mask = tokenizer.operation(Tokenizer.mask, own_format=own_format)
        if options and not model.token("eos"):
            continue
        if not isinstance(out := full_mask.using(**options)(chat), dict):
            check.skip("truncation is not tested, since the untruncated chat already fails")
            continue
        limits = range(2, len(out["ids"]) + 2)
        check.that(
            "truncated chat",
            operation.using(**options),
            Pipeline(tokenizer).then(trainers.cut_by_hand, whole=full_mask.function, **options),
            Given(
                [
                    {"messages": chat, "limit": limit}
                    for limit in limits[:: 1 + len(limits) // MAX_TRUNCATION_LENGTHS_TESTED]
                ]
            ),
            relation=partial(trainers.truncated_chat_matches, may_append_end=own_format),
            explain=explain_wrong_output(
                lambda failure: (
                    f"A chat truncated to {failure.input['limit']} tokens has different ids or mask values "
                    "than the start of the full chat."
                )
            ),
        )


@file_rule("chat.mask")
def test_generation_blocks_cover_assistant_messages(files: ModelFiles, check: Check) -> None:
    """The template's {% generation %} blocks contain each assistant message with its end token, and no user
    message.
    """
    if not GENERATION_TAG_PATTERN.search(files.model.chat_template or ""):
        raise Unsupported("the chat template has no {% generation %} block")
    where, chat = (
        files.describe_setting_location(files.chat_template_location),
        [*CHAT_WITH_FOLLOW_UP, {"role": "assistant", "content": "Reply"}],
    )
    blocks = (
        files.chat(prompt=False)
        .using(marks=GENERATION_BLOCK_DELIMITERS)
        .then(steps.text_between_delimiters, marks=GENERATION_BLOCK_DELIMITERS)
    )
    if not isinstance(blocks(chat), str):
        raise Unsupported("the chat template raises an error on a second turn; see chat.prefix")

    def with_advice(fault: str) -> Any:
        return lambda _: (
            f"{fault} Wrap each assistant message and its end token, and nothing else, in {{% generation %}}."
        )

    ends = [files.vocabulary.token_text(id) for id in files.turn_end_ids[:1]]
    ends = [token for token in ends if token in str(files.chat(prompt=False)(chat)).rpartition("Reply")[2]]
    required = [("an earlier answer", "Answer", True), ("the last answer", "Reply", False)]
    required += [("the end token", token, False) for token in ends]
    for what, text, warn in required:
        claim(
            check,
            f"{what} in a block of {files.chat_template_location}",
            blocks,
            text,
            [chat],
            with_advice(f"No generation block in {where} contains {what}, so it is not trained on."),
            relation=is_.contains,
            warn=warn,  # some models are deliberately trained on the last turn only
        )
    for text in ("Question", "Sequel"):
        claim(
            check,
            f"no {text} in a block of {files.chat_template_location}",
            blocks,
            text,
            [chat],
            with_advice(f"A generation block in {where} contains a user message, so it is trained on."),
            relation=is_.does_not_contain,
        )
