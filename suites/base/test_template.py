"""A model's chat template against its base's."""

import difflib
import itertools
import re
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Failure, Pipeline, Sweep, is_within
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.generation_prompt import claim_no_user_turn
from llm_conformance.suites.shared.files.model_files import (
    CALLS,
    FOLLOW_UP,
    MARKER,
    PLAIN_CHATS,
    QUESTION,
    TOOLS,
    claim,
)
from llm_conformance.suites.shared.files.stored import is_adapter
from llm_conformance.suites.shared.template import EXCHANGE, is_refusal

RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "Result"}
UNCHANGED = "the model was tuned with its base's template"
PADDED = [{"role": "user", "content": " Question\n"}]


@base_rule("base.template")
def test_prompts(pair: Comparison) -> None:
    """Conversations give the base's prompt. A template of another format is said, and not failed."""
    files, base = pair.files, pair.base
    if is_adapter(files) and not (files.model.tokenizer_config or files.model.templates):
        raise Unsupported("the adapter has no tokenizer, and so is used with its base's")
    if not base.model.templates:
        if not files.model.templates:
            raise Unsupported("neither the model nor its base has a chat template")
        _claim_new_template(pair, [QUESTION])
        return
    if not files.model.templates:
        place = "tokenizer.chat_template" if files.gguf else "chat_template.jinja"
        claim(
            pair.check,
            f"a template in {place}",
            files.operation(Files.template),
            "a template",
            [place],
            lambda _: (
                "The base has a chat template, and this model has none. Runtimes will refuse every chat, or "
                f"fall back on another format. Copy it from {base.where(base.template_place)} of the base."
            ),
            relation=is_.present,
            fix=fixes.fix(files, lambda _: _restored(pair), UNCHANGED),
        )
        return

    if files.renders and _is_another_format(pair):
        _claim_new_template(pair, [chat for chat in PLAIN_CHATS if isinstance(base.chat()(chat), str)])
        return

    ours, theirs = partial(files.chat_at, files.template_place), base.chat
    restore = fixes.fix(files, lambda _: _restored(pair), UNCHANGED)
    if files.renders and files.model.chat_template != base.model.chat_template:
        claim_no_user_turn(files, pair.check, restore)
    claims: dict[str, tuple[Pipeline, Pipeline, list[Any]]] = {
        "prompts": (ours(), theirs(), PLAIN_CHATS),
        "finished chats": (ours(False), theirs(False), [EXCHANGE]),
        "outer whitespace": (ours(), theirs(), [PADDED]),
        "prompts with tools": (
            ours().using(tools=TOOLS),
            theirs().using(tools=TOOLS),
            [QUESTION, [*CALLS[0], RESULT]],
        ),
    }
    for label, (chat, expected, chats) in claims.items():
        warn = partial(_may_be_meant, pair) if label == "prompts" else lambda _: True
        held = pair.check.that(
            f"{label} by {files.template_place}",
            chat,
            expected,
            Sweep([each for each in chats if isinstance(expected(each), str)].copy),
            warn=warn,
            explain=partial(_explain, pair),
            fix=lambda f: None if warn(f) else restore(f),  # noqa: B023 (the loop ends at a failure)
        )
        if not held:
            return


def _restored(pair: Comparison) -> list[fixes.Edit]:
    """The base's template, in each place that has another; or where the base has it."""
    ours, template = pair.files.model.templates, pair.base.model.chat_template
    own = pair.base.template_place
    places = [place for place in ours if ours[place] != template] if ours else [own]
    # A list of named templates is not one text to replace.
    lists = any(isinstance(pair.files.model.setting(p), list) for p in places if ": " in p)
    return (
        []
        if lists or pair.base.gguf
        else [{"place": p, "set" if ": " in p else "text": template} for p in places]
    )


def _claim_new_template(pair: Comparison, chats: list[Any]) -> None:
    """There is no prompt to compare with, but it must write each chat's last message, and then no other."""
    files, chat = pair.files, pair.files.chat()
    pair.say(f"a new chat template, which makes {files.first_prompt[-200:]!r} of a question.")
    pair.check.that(
        f"a new template in {files.template_place}",
        chat,
        lambda messages: messages[-1]["content"],
        # A format may have no place for a system message or a second turn, and say so.
        Sweep([each for each in chats if not is_refusal(chat(each))].copy),
        relation=is_.contains,
        explain=lambda f: (
            f"{files.where(files.template_place)} is a new template, and "
            + (f"fails on this chat ({f.raised})." if f.raised else "leaves out the last message.")
        ),
    )
    claim_no_user_turn(files, pair.check)


def _is_another_format(pair: Comparison) -> bool:
    """By how turns are written. A default system prompt or a generation prompt makes no other format."""
    if pair.files.model.chat_template == pair.base.model.chat_template:
        return False
    for chat in (FOLLOW_UP, QUESTION):
        prompts = [side.chat(prompt=False)(chat) for side in (pair.files, pair.base)]
        if all(isinstance(each, str) and "Question" in each for each in prompts):
            break
    else:
        return False
    turns = [re.sub(f"(?s)^((?:{MARKER.pattern})?).*?(?=Question)", r"\1", each)[:4000] for each in prompts]
    ours, theirs = (set(MARKER.findall(each)) for each in turns)
    if ours or theirs:
        return 2 * len(ours & theirs) < len(ours | theirs)
    return difflib.SequenceMatcher(None, turns[0], turns[1], autojunk=False).ratio() < 0.9


def _may_be_meant(pair: Comparison, failure: Failure) -> bool:
    """Other words, such as another default system prompt, may be meant. Other whitespace or tokens are not.

    The text between each two messages is compared by itself, so new words excuse nothing elsewhere.
    """
    ours, theirs = failure.actual, failure.expected
    if failure.raised or pair.files.model.chat_template == pair.base.model.chat_template:
        return False
    contents, bos = [message["content"] for message in failure.input], pair.base.model.token("bos")
    if any(each in theirs and each not in ours for each in contents):
        return False
    if bos and any(ours.startswith(bos * n) != theirs.startswith(bos * n) for n in (1, 2)):
        return False
    specials = [token.text for token in pair.base.vocabulary.added.values() if token.special]
    not_words = "|".join([*(re.escape(text) for text in specials if text in ours + theirs), r"\s", "\ufeff"])

    def differs_but_not_in_words(first: str, second: str) -> bool:
        if first == second or re.sub(not_words, "", first) != re.sub(not_words, "", second):
            return False
        other_spaces = re.findall(r"\s", first) != re.findall(r"\s", second)
        return other_spaces or is_within(first, second) or is_within(second, first)

    our_parts, their_parts = (re.split("|".join(contents), each) for each in (ours, theirs))
    if len(our_parts) != len(their_parts):
        our_parts, their_parts = [ours], [theirs]
    lost_end = (
        their_parts[-1].removeprefix(our_parts[-1]) if their_parts[-1].startswith(our_parts[-1]) else ""
    )
    if lost_end and "think" not in lost_end:  # the generation prompt, or its end
        return False
    return not any(map(differs_but_not_in_words, our_parts, their_parts))


def _explain(pair: Comparison, failure: Failure) -> str:
    where = pair.files.where(pair.files.template_place)
    if failure.raised:
        return (
            f"The base's template renders this chat, and {where} does not ({failure.raised}). Copy the "
            "base's."
        )
    ours, theirs = failure.actual, failure.expected
    pairs = zip(*(re.findall(f"(?s:{MARKER.pattern}|.)", each) for each in (ours, theirs)), strict=False)
    at = sum(len(a) for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    place = f"After {theirs[max(0, at - 24) : at]!r}" if at else "At its start"
    said = (
        f"{place}, the base's prompt goes on with {theirs[at : at + 40]!r}, and that of {where} with "
        f"{ours[at : at + 40]!r}."
    )
    if pair.files.model.chat_template == pair.base.model.chat_template:
        return (
            f"{said} The template is the base's, so a token that it names has changed. Restore BOS and EOS."
        )
    return f"{said} Unless the model was tuned on this prompt, copy the base's template."
