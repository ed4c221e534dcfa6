"""Faults in a model's chat template, in the same format as in faults.py."""

from folders.damage import (
    TOKENIZER_CONFIG,
    apply_all,
    edit_template,
    set_values,
)
from folders.writer import (
    TEMPLATE,
)

TEMPLATE_FAULTS = {
    "template raises": (
        "chat.prefix",
        "fail",
        "TemplateError: no",
        edit_template("{{ bos_token }}", "{{ raise_exception('no') }}"),
    ),
    "empty template": (
        "chat.prefix",
        "fail",
        "chat_template in tokenizer_config.json is empty",
        set_values(TOKENIZER_CONFIG, chat_template=""),
    ),
    "empty template file": (
        "chat.prefix",
        "fail",
        "chat_template.jinja is empty",
        lambda model: model.write("chat_template.jinja", "\n"),
    ),
    **{
        f"template crashes on {name}": (
            "chat.prefix",
            "fail",
            "ZeroDivisionError",
            edit_template("{{ m.content }}", f"{{{{ m.content }}}}{{{{ 1 / 0 if {condition} }}}}"),
        )
        for name, condition in {
            "turn 2": "loop.index > 2",
            "turn 3": "loop.index > 4",
            "a system message": "m.role == 'system'",
        }.items()
    },
    "template refuses a second turn": (
        "chat.prefix",
        "warn",
        "only for single-turn chats",
        edit_template("{{ bos_token }}", "{{ bos_token }}{{ raise_exception('one') if messages[1:] }}"),
    ),
    "template does not parse": (
        "chat.prefix",
        "fail",
        "TemplateSyntaxError",
        edit_template("{% endfor %}", ""),
    ),
    "template leaves the sandbox": (
        "chat.prefix",
        "fail",
        "SecurityError",
        edit_template("{{ bos_token }}", "{{ messages.append(1) }}"),
    ),
    "template reads the wrong keys": (
        "chat.prefix",
        "fail",
        "out of the prompt",
        edit_template("m.content", "m.value"),
    ),
    "system message dropped": (
        "chat.prefix",
        "warn",
        "system message",
        edit_template("in messages", "in messages if m.role != 'system'"),
    ),
    "no generation prompt": (
        "chat.prefix",
        "warn",
        "add_generation_prompt",
        edit_template("add_generation_prompt", "false"),
    ),
    "generation prompt opens a user's turn": (
        "chat.prefix",
        "fail",
        "starts a user turn",
        edit_template("assistant\n", "assistant\n<|turn|>user\n"),
    ),
    "earlier turns rewritten": (
        "chat.prefix",
        "warn",
        "not a prefix",
        edit_template("{{ m.content }}", "{{ '!' * loop.revindex0 * (loop.length > 2) }}{{ m.content }}"),
    ),
    "doubled end token": (
        "chat.prefix",
        "warn",
        "twice",
        edit_template("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
    ),
    "two templates": (
        "chat.agrees",
        "fail",
        "different prompts",
        lambda model: model.write("chat_template.jinja", TEMPLATE.replace("\n", ": ")),
    ),
    "byte-order mark": (
        "chat.agrees",
        "fail",
        "byte-order mark",
        apply_all(
            set_values(TOKENIZER_CONFIG, chat_template=...),
            lambda model: model.write("chat_template.jinja", "\ufeff" + TEMPLATE),
        ),
    ),
}
