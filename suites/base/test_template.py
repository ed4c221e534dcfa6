"""A model's chat template against its base's."""

import difflib
import itertools
import re
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Failure, Pipeline, Status, Sweep, is_within
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import CALLS, MARKER, PLAIN_CHATS, QUESTION, TOOLS, claim
from llm_conformance.suites.shared.files.stored import is_adapter
from llm_conformance.suites.shared.template import EXCHANGE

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
        _claim_first_template(pair)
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

    ours, theirs = partial(files.chat_at, files.template_place), base.chat
    new = files.renders and _is_another_format(pair)
    if new:
        _say_new(pair)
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
        held = pair.check.that(
            f"{label} by {files.template_place}",
            chat,
            expected,
            Sweep([each for each in chats if isinstance(expected(each), str)].copy),
            grade=(lambda _: Status.PASS) if new else partial(_grade, pair, label == "prompts"),
            explain=partial(_explain, pair),
            fix=fixes.fix(files, lambda f: _restored(pair) * (f.status is Status.FAIL), UNCHANGED),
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


def _claim_first_template(pair: Comparison) -> None:
    """With no prompt to hold it against, it must still write the question."""
    files = pair.files
    if not files.model.templates:
        raise Unsupported("neither the model nor its base has a chat template")
    _say_new(pair)
    claim(
        pair.check,
        f"a new template in {files.template_place}",
        files.chat(),
        "Question",
        [QUESTION],
        lambda _: (
            f"The base has no template, and {files.where(files.template_place)} leaves out the message."
        ),
        relation=is_.contains,
    )


def _say_new(pair: Comparison) -> None:
    if pair.files.renders:
        pair.say(f"a new chat template, which makes {pair.files.first_prompt[-200:]!r} of a question.")


def _is_another_format(pair: Comparison) -> bool:
    if pair.files.model.chat_template == pair.base.model.chat_template:
        return False
    prompts = [" ".join(side.sample_prompts)[:4000] for side in (pair.files, pair.base)]
    ours, theirs = (set(MARKER.findall(prompt)) for prompt in prompts)
    if ours or theirs:
        return 2 * len(ours & theirs) < len(ours | theirs)
    return difflib.SequenceMatcher(None, prompts[0], prompts[1], autojunk=False).ratio() < 0.9


def _grade(pair: Comparison, plain: bool, failure: Failure) -> Status:
    """Other words, such as another default system prompt, may be meant. Lost whitespace or tokens are not."""
    ours, theirs = failure.actual, failure.expected
    if failure.raised or pair.files.model.chat_template == pair.base.model.chat_template:
        return Status.FAIL if plain else Status.WARN
    loses_message = any(each["content"] in theirs and each["content"] not in ours for each in failure.input)
    marks = [
        token.text
        for token in pair.base.vocabulary.added.values()
        if token.special and token.text in ours + theirs
    ]
    words = [re.sub("|".join([*map(re.escape, marks), r"\s", "\ufeff"]), "", each) for each in (ours, theirs)]
    same_words = words[0] == words[1] and (is_within(ours, theirs) or is_within(theirs, ours))
    unopened = theirs.startswith(ours) and "think" not in theirs.removeprefix(ours)
    return Status.FAIL if plain and (same_words or unopened or loses_message) else Status.WARN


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
