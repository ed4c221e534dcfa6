"""Compares a model's chat template with its base model's."""

import difflib
import itertools
import re
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Failure, Pipeline, Sweep, is_subsequence
from llm_conformance.suites.base.comparison import PEFT_ADAPTER_HAS_NO_TOKENIZER_REASON, Comparison, base_rule
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.generation_prompt import claim_no_user_turn_in_generation_prompt
from llm_conformance.suites.shared.files.model_files import (
    CHAT_WITH_FOLLOW_UP,
    SIMPLE_CHATS,
    SINGLE_USER_MESSAGE_CHAT,
    claim,
)
from llm_conformance.suites.shared.files.model_settings import SPECIAL_TOKEN_LIKE_PATTERN
from llm_conformance.suites.shared.files.tool_samples import (
    MESSAGE_WITH_ONE_TOOL_CALL,
    SAMPLE_TOOLS,
    TOOL_RESULT_MESSAGE,
)
from llm_conformance.suites.shared.files.weights import is_peft_adapter
from llm_conformance.suites.shared.template import TWO_TURN_CHAT, template_called_raise_exception

CHAT_WITH_OUTER_WHITESPACE = [{"role": "user", "content": " Question\n"}]


@base_rule("base.template")
def test_prompts_match_base(pair: Comparison) -> None:
    """Chats render to the same prompts as with the base model. A new chat format gets a note, and passes."""
    files, base = pair.files, pair.base
    if is_peft_adapter(files) and not (files.model.tokenizer_config or files.model.templates):
        raise Unsupported(PEFT_ADAPTER_HAS_NO_TOKENIZER_REASON)
    if not base.model.templates:
        if not files.model.templates:
            raise Unsupported("neither the model nor its base model has a chat template")
        _claim_new_template_works(pair, [SINGLE_USER_MESSAGE_CHAT])
        return
    restore = fixes.fix_from_edits(
        files,
        lambda _: _edits_restoring_base_chat_template(pair),
        assumes="the model was fine-tuned with the base model's template",
    )
    if not files.model.templates:
        place = "tokenizer.chat_template" if files.is_gguf else "chat_template.jinja"
        claim(
            pair.check,
            f"a template in {place}",
            files.operation(Files.template),
            "a template",
            [place],
            lambda _: (
                "The base model has a chat template, but this model has none. Runtimes will reject every "
                "chat, or fall back to a different format. Copy the template from the base model "
                f"({base.describe_setting_location(base.chat_template_location)})."
            ),
            relation=relations.is_truthy,
            fix=restore,
        )
        return

    if files.template_renders and _has_different_chat_format(pair):
        _claim_new_template_works(pair, [chat for chat in SIMPLE_CHATS if isinstance(base.chat()(chat), str)])
        return

    if files.template_renders and files.model.chat_template != base.model.chat_template:
        claim_no_user_turn_in_generation_prompt(files, pair.check, restore)
    render, render_base = files.template_renderer(files.chat_template_location), base.chat()
    comparisons: dict[str, tuple[Pipeline, Pipeline, list[Any]]] = {
        "prompts": (render, render_base, SIMPLE_CHATS),
        "finished chats": (
            files.template_renderer(files.chat_template_location, prompt=False),
            base.chat(prompt=False),
            [TWO_TURN_CHAT],
        ),
        "outer whitespace": (render, render_base, [CHAT_WITH_OUTER_WHITESPACE]),
        "prompts with tools": (
            render.using(tools=SAMPLE_TOOLS),
            render_base.using(tools=SAMPLE_TOOLS),
            [
                SINGLE_USER_MESSAGE_CHAT,
                [*SINGLE_USER_MESSAGE_CHAT, MESSAGE_WITH_ONE_TOOL_CALL, TOOL_RESULT_MESSAGE],
            ],
        ),
    }
    for label, (actual, expected, chats) in comparisons.items():
        warn = partial(_prompt_difference_may_be_intended, pair) if label == "prompts" else lambda _: True
        passed = pair.check.that(
            f"{label} by {files.chat_template_location}",
            actual,
            expected,
            Sweep([chat for chat in chats if isinstance(expected(chat), str)].copy),
            warn=warn,
            explain=partial(_explain_prompt_difference, pair),
            fix=lambda failure: None if warn(failure) else restore(failure),  # noqa: B023
        )
        if not passed:
            return  # so `warn` keeps the value that it had for the failed claim


def _edits_restoring_base_chat_template(pair: Comparison) -> list[fixes.FileEdit]:
    """Overwrites each template that differs from the base's. With none, writes it where the base has it."""
    templates, base_template = pair.files.model.templates, pair.base.model.chat_template
    if templates:
        places = [place for place, template in templates.items() if template != base_template]
    else:
        places = [pair.base.chat_template_location]
    # A list of named templates cannot be replaced with a single string.
    has_named_templates = any(
        isinstance(pair.files.model.setting(place), list) for place in places if ": " in place
    )
    if has_named_templates or pair.base.is_gguf:
        return []
    return [{"place": place, "set" if ": " in place else "text": base_template} for place in places]


def _claim_new_template_works(pair: Comparison, chats: list[Any]) -> None:
    """With no prompt to compare with, checks that the last message is rendered and no user turn follows."""
    files, render = pair.files, pair.files.chat()
    pair.note_difference_from_base(
        "it has a new chat template, which renders the user message 'Question' as "
        f"{files.rendered_single_user_message[-200:]!r}."
    )

    def explain(failure: Failure) -> str:
        template = f"The new chat template ({files.describe_setting_location(files.chat_template_location)})"
        chat = f"a chat with the roles {', '.join(message['role'] for message in failure.input)}"
        if failure.raised:
            return (
                f"{template} fails on {chat} ({failure.raised}). Every such request will fail. Fix the "
                "template."
            )
        return (
            f"{template} leaves out the last message of {chat}, so the model never sees it. Fix the template."
        )

    pair.check.that(
        f"a new template in {files.chat_template_location}",
        render,
        lambda messages: messages[-1]["content"],
        # A format may deliberately reject system messages or a second turn.
        Sweep([chat for chat in chats if not template_called_raise_exception(render(chat))].copy),
        relation=relations.contains,
        explain=explain,
    )
    claim_no_user_turn_in_generation_prompt(files, pair.check)


def _has_different_chat_format(pair: Comparison) -> bool:
    """Compares how turns are delimited. The default system prompt and the generation prompt do not count."""
    if pair.files.model.chat_template == pair.base.model.chat_template:
        return False
    for chat in (CHAT_WITH_FOLLOW_UP, SINGLE_USER_MESSAGE_CHAT):
        prompts = [side.chat(prompt=False)(chat) for side in (pair.files, pair.base)]
        if all(isinstance(prompt, str) and "Question" in prompt for prompt in prompts):
            break
    else:
        return False
    # Drop everything before the first user message, except a leading marker.
    preamble = f"(?s)^((?:{SPECIAL_TOKEN_LIKE_PATTERN.pattern})?).*?(?=Question)"
    turns, base_turns = (re.sub(preamble, r"\1", prompt)[:4000] for prompt in prompts)
    markers, base_markers = (
        set(SPECIAL_TOKEN_LIKE_PATTERN.findall(turns)),
        set(SPECIAL_TOKEN_LIKE_PATTERN.findall(base_turns)),
    )
    if markers or base_markers:
        return 2 * len(markers & base_markers) < len(markers | base_markers)
    return difflib.SequenceMatcher(None, turns, base_turns, autojunk=False).ratio() < 0.9


def _prompt_difference_may_be_intended(pair: Comparison, failure: Failure) -> bool:
    """New words, such as a default system prompt, may be intended. Other whitespace or tokens are not.

    Each gap between two messages is compared separately, so new words in one do not excuse another.
    """
    prompt, base_prompt = failure.actual, failure.expected
    if failure.raised or pair.files.model.chat_template == pair.base.model.chat_template:
        return False
    contents, bos = [message["content"] for message in failure.input], pair.base.model.token("bos")
    if any(content in base_prompt and content not in prompt for content in contents):
        return False
    if bos and any(prompt.startswith(start) != base_prompt.startswith(start) for start in (bos, bos * 2)):
        return False
    special_tokens = [token.text for token in pair.base.vocabulary.added.values() if token.special]
    token_patterns = [re.escape(text) for text in special_tokens if text in prompt + base_prompt]
    formatting = "|".join([*token_patterns, r"\s", "\ufeff"])

    def differs_only_in_formatting(first: str, second: str) -> bool:
        if first == second or re.sub(formatting, "", first) != re.sub(formatting, "", second):
            return False
        whitespace_differs = re.findall(r"\s", first) != re.findall(r"\s", second)
        return whitespace_differs or is_subsequence(first, second) or is_subsequence(second, first)

    gaps, base_gaps = (re.split("|".join(contents), text) for text in (prompt, base_prompt))
    if len(gaps) != len(base_gaps):
        gaps, base_gaps = [prompt], [base_prompt]
    missing_end = base_gaps[-1].removeprefix(gaps[-1]) if base_gaps[-1].startswith(gaps[-1]) else ""
    if missing_end and "think" not in missing_end:  # all or part of the generation prompt is gone
        return False
    return not any(map(differs_only_in_formatting, gaps, base_gaps))


def _first_difference_offset(first: str, second: str) -> int:
    """Treats a marker such as <|im_end|> as one unit, so that the offset is never inside one."""
    units = zip(
        *(re.findall(f"(?s:{SPECIAL_TOKEN_LIKE_PATTERN.pattern}|.)", text) for text in (first, second)),
        strict=False,
    )
    return sum(len(unit) for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], units))


def _explain_prompt_difference(pair: Comparison, failure: Failure) -> str:
    template = pair.files.describe_setting_location(pair.files.chat_template_location)
    if failure.raised:
        return (
            f"{template} fails on a chat that the base model's template renders ({failure.raised}). Copy the "
            "base model's template."
        )
    prompt, base_prompt = failure.actual, failure.expected
    offset = _first_difference_offset(prompt, base_prompt)
    position = f"after {base_prompt[max(0, offset - 24) : offset]!r}" if offset else "at the start"
    actual, expected = (
        repr(text[offset : offset + 40]) if text[offset:] else "nothing" for text in (prompt, base_prompt)
    )
    problem = (
        f"{template} renders a different prompt than the base model's template: {position} it has {actual}, "
        f"where the base model has {expected}."
    )
    if pair.files.model.chat_template == pair.base.model.chat_template:
        return (
            f"{problem} The two templates are identical, so a token that they use has changed. Restore the "
            "base model's bos_token and eos_token."
        )
    return f"{problem} Unless the model was fine-tuned on the new prompt, copy the base model's template."
