"""The arguments of `apply_chat_template`, tested with a template of ours that shows each of them."""

import json
from functools import partial
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import ChatCall
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Generated,
    Given,
    Loaded,
    Pipeline,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.template import SKIP_CHAT_THAT_DOES_NOT_RENDER, template_pipeline
from llm_conformance.suites.shared.text import calls
from llm_conformance.suites.shared.text.expected import pad_id_or_substitute

TEMPLATE_OF_ALL_INPUTS = """\
{% macro text(content) %}{{ content if content is string else content | join("+", "text") }}{% endmacro %}
{{ preamble }}
{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}; {% endfor %}
{% for document in documents or [] %}{{ document.title }}: {{ document.text }}; {% endfor %}
{% for message in messages %}
{{ message.role }}:{% if message.role == "assistant" %}
{% generation %}{{ text(message.content) ~ eos_token }}{% endgeneration %}
{% else %}{{ text(message.content) ~ eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
CONTENTS = st.sampled_from(["a", "One two", "é語 three", "So: "])
SIDES = st.sampled_from(["right", "left"])


def _template_inputs(text: str) -> ChatCall:
    return {
        "tools": [{"type": "function", "function": {"name": "find", "description": text}}],
        "documents": [{"title": "Notes", "text": text}],
        "preamble": text,
    }


@st.composite
def _chat_calls(draw: st.DrawFn, tokenize: bool) -> ChatCall:
    def flag() -> bool:
        return draw(st.booleans())

    def content() -> Any:
        return [{"type": "text", "text": draw(CONTENTS)} for _ in range(2)] if flag() else draw(CONTENTS)

    def chat() -> list[dict[str, Any]]:
        roles = ["user", "assistant"] * draw(st.integers(1, 2))
        return [{"role": role, "content": content()} for role in roles]

    call: ChatCall = {"conversation": [chat() for _ in range(draw(st.integers(1, 3)))] if flag() else chat()}
    call |= {name: value for name, value in _template_inputs("Text").items() if flag()}
    if ending := draw(st.sampled_from(["", "add_generation_prompt", "continue_final_message"])):
        call[ending] = True
    if not tokenize:
        return call | {"tokenize": False}

    call |= {"return_dict": flag() or flag(), "tokenizer_kwargs": {"return_attention_mask": flag()}}
    if call["return_dict"] and ending != "continue_final_message" and flag():
        call["return_assistant_tokens_mask"] = True
    elif flag():
        call["sanitize_control_tokens"] = True  # it changes nothing, since no text has a special token
    if flag():
        call |= {"truncation": True, "max_length": 16, "truncation_side": draw(SIDES)}
    if padding := draw(st.sampled_from([False, True, True, "max_length"])):
        call["padding"], call["tokenizer_kwargs"]["padding_side"] = padding, draw(SIDES)
        if padding == "max_length":
            call["max_length"] = 32
        elif flag():
            call["return_tensors"] = "np"
        if flag():
            call["tokenizer_kwargs"]["pad_to_multiple_of"] = 8
    return call


@memoize_with_disk_cache_key
def _generated_chat_calls(tokenize: bool) -> Generated:
    return Generated(_chat_calls(tokenize), 100 if tokenize else 40)


def _expected_prompts(render: Pipeline, eos: str, call: ChatCall) -> Any:
    variables = {name: call[name] for name in _template_inputs("") if name in call}
    render = render.using(prompt=bool(call.get("add_generation_prompt")), **variables)
    batched, prompts = isinstance(call["conversation"][0], list), []
    for chat in call["conversation"] if batched else [call["conversation"]]:
        if not isinstance(prompt := render(chat), str):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        if call.get("continue_final_message"):
            prompt = prompt.removesuffix(eos)
        prompts.append(prompt)
    return prompts if batched else prompts[0]


@rule("chat.agrees", dict.fromkeys(["template arguments", "chat batches"], "chat call"))
def test_arguments_of_chat_calls(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Tools, documents and variables reach the template. A batch of chats, padded or truncated, has the same
    ids and masks as its chats have alone.
    """
    if not (tokenizer.operations(Tokenizer.chat_call) and (eos := model.token("eos"))):
        return
    options: dict[str, Any] = {
        "template": TEMPLATE_OF_ALL_INPUTS,
        "pad": pad_id_or_substitute(tokenizer, vocabulary),
    }
    main, *others = (operation.using(**options) for operation in tokenizer.operations(Tokenizer.chat_call))
    render = template_pipeline(files, model, TEMPLATE_OF_ALL_INPUTS, prompt=False)
    check.that(
        "template arguments",
        [main, *others],
        partial(_expected_prompts, render, eos),
        _generated_chat_calls(False),
    )
    bare = tokenizer.operation(Tokenizer.encode, adds=False, parses=True).function
    by_hand = Pipeline(tokenizer).then(calls.chats_by_hand, plain=main.function, bare=bare, **options)
    check.that("chat batches", main, by_hand, _generated_chat_calls(True))


@rule("chat.agrees", {"sanitized chat": "chat call"})
def test_sanitized_chat_has_only_special_tokens_of_template(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """If the caller asks for it, a special token's text in the template's inputs stays ordinary text."""
    operations, eos = tokenizer.operations(Tokenizer.chat_call), model.token("eos")
    if not operations or eos not in vocabulary.control_tokens:
        return
    as_text = tokenizer.operation(Tokenizer.encode, adds=False, parses=False)(eos)
    if not isinstance(as_text, list) or vocabulary.ids[eos] in as_text:  # the merges may produce the token
        return

    def without_eos(call: ChatCall) -> ChatCall:
        return json.loads(json.dumps(call).replace(json.dumps(eos)[1:-1], ""))

    call = {
        "conversation": [{"role": "user", "content": "a"}],
        "return_dict": False,
        "sanitize_control_tokens": True,
    }
    text = f"a {eos} b"
    inputs = _template_inputs(text) | {"conversation": [{"role": "user", "content": text}]}
    pipeline = operations[0].using(template=TEMPLATE_OF_ALL_INPUTS, pad=vocabulary.ids[eos])
    pipeline = pipeline.then(steps.keep_only_ids, among=[vocabulary.ids[eos]])
    given = Given([call | {name: value} for name, value in inputs.items()])
    check.that("sanitized chat", pipeline, pipeline.given(without_eos), given)
