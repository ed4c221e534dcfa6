"""The Jinja features that chat templates rely on, whether or not this model's template uses them."""

from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Given, Loaded, rule
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    TWO_TURN_CHAT,
    template_called_raise_exception,
    template_pipeline,
)

JINJA_FEATURES_TEMPLATE = """\
{% set state = namespace(count=0) %}
{% if messages[-1].role == "system" %}{{ raise_exception("No system message at the end") }}{% endif %}
{% for message in messages %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% set record = {"z": [message.content, none, 1.0], "a": dict(role=message.role)} %}
{{ record | tojson }} {{ record | tojson(indent=2) }}
{{ record | tojson(separators=(",", ":"), sort_keys=true) }} {{ record | tojson(ensure_ascii=true) }}
    {% if message.role == "assistant" %}{% break %}{% endif %}
{% endfor %}
{{ state.count }} {{ strftime_now("%Y") | length }} {{ add_generation_prompt | default(false) }}
"""
JINJA_FEATURE_TEST_CHATS = [
    [{"role": "system", "content": ""}, {"role": "user", "content": "<é語> & 'a'"}, *TWO_TURN_CHAT[::-1]],
    [TWO_TURN_CHAT[0], {"role": "system", "content": "Rules"}],
]


@rule("chat.agrees", {"template engine": "messages"})
def test_jinja_features_render_correctly(
    tokenizer: Loaded, files: Loaded, model: Model, check: Check
) -> None:
    """Jinja whitespace control, loop controls, `tojson` and `raise_exception` behave as chat templates
    expect.
    """

    def expected(messages: Messages) -> Any:
        prompt = template_pipeline(files, model, JINJA_FEATURES_TEMPLATE, prompt=False)(messages)
        if template_called_raise_exception(prompt):
            return {"refused": prompt.message}
        return prompt if isinstance(prompt, str) else SKIP_CHAT_THAT_DOES_NOT_RENDER

    operations = [
        operation.using(template=JINJA_FEATURES_TEMPLATE)
        for operation in tokenizer.operations(Tokenizer.render_given)
    ]
    check.that("template engine", operations, expected, Given(JINJA_FEATURE_TEST_CHATS))
