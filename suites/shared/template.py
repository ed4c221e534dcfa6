"""Renders a model's own chat template, using the `files` runtime."""

from collections.abc import Callable
from datetime import date
from typing import Any, Unpack

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files, Role, Traits
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.formats.messages import with_content_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Loaded, NotJudged, Pipeline

TEMPLATE_RENDER_TIMEOUT_SECONDS = 5
TWO_TURN_CHAT = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
SKIP_CHAT_THAT_DOES_NOT_RENDER = NotJudged(
    "chat-not-rendered", "the model's chat template cannot render this conversation"
)
_TEMPLATE_HANG_BY_MODEL: dict[Model, Raised] = {}  # so that a run waits for an endless loop only once
_NEEDS_CONTENT_PARTS_BY_MODEL: dict[Model, bool] = {}


def template_called_raise_exception(outcome: Any) -> bool:
    """Whether the template called raise_exception. Jinja's own errors are subclasses of TemplateError."""
    return isinstance(outcome, Raised) and outcome.type == "TemplateError"


def hung_or_crashed(outcome: Any) -> bool:
    """Whether rendering hung, crashed or ran out of memory."""
    return isinstance(outcome, Raised) and outcome.type in (*Raised.CRASH_AND_HANG_TYPES, "MemoryError")


def needs_content_parts(render: Pipeline) -> bool:
    """Whether the template accepts a message's content only as a list of parts."""
    with_string = render(TWO_TURN_CHAT[:1])
    if "Question" in str(with_string) or hung_or_crashed(with_string):
        return False
    with_parts = render.using(parts=True)(TWO_TURN_CHAT[:1])
    return isinstance(with_parts, str) and "Question" in with_parts


def _model_template_pipeline(files: Loaded, model: Model, prompt: bool) -> Pipeline:
    if not model.chat_template:
        raise Unsupported("the model has no chat template")
    return template_pipeline(files, model, model.chat_template, prompt)


def template_pipeline(files: Loaded, model: Model, template: str, prompt: bool) -> Pipeline:
    """Renders messages with `template` and the model's special tokens. `prompt` is add_generation_prompt."""
    tokens = {f"{role}_token": text for role in ("bos", "eos", "pad", "unk") if (text := model.token(role))}
    pipeline = files.operation(Files.render).using(template=template, tokens=tokens, prompt=prompt)
    return pipeline.within(TEMPLATE_RENDER_TIMEOUT_SECONDS)


def chat_operations(
    tokenizer: Loaded, role: Role[Messages, Any], files: Loaded, model: Model, **traits: Unpack[Traits]
) -> list[Pipeline]:
    """The runtime's operations for a role. Content is converted to parts first if the template needs that."""
    parts = model_needs_content_parts(files, model)
    return [
        operation.after(with_content_parts) if parts and not operation.traits.get("own_format") else operation
        for operation in tokenizer.operations(role, **traits)
    ]


def model_needs_content_parts(files: Loaded, model: Model) -> bool:
    """`needs_content_parts` for the model's own template, cached."""
    if model.chat_template and model not in _NEEDS_CONTENT_PARTS_BY_MODEL:
        pipeline = _model_template_pipeline(files, model, True)
        if hung_or_crashed(outcome := pipeline(TWO_TURN_CHAT[:1])):
            _TEMPLATE_HANG_BY_MODEL[model] = outcome
        _NEEDS_CONTENT_PARTS_BY_MODEL[model] = model not in _TEMPLATE_HANG_BY_MODEL and needs_content_parts(
            pipeline
        )
    return _NEEDS_CONTENT_PARTS_BY_MODEL.get(model, False)


def chat_template_renderer(
    files: Loaded, model: Model, prompt: bool = True, **variables: Any
) -> Callable[[Messages], str | Raised]:
    """A function that renders messages to text. `prompt` is add_generation_prompt.

    Raises Unsupported, now or on a later call, once the model turns out to have no working template.
    """
    if model_needs_content_parts(files, model):
        variables["parts"] = True
    pipeline = _model_template_pipeline(files, model, prompt).using(**variables)

    def render(messages: Messages) -> str | Raised:
        outcome = _TEMPLATE_HANG_BY_MODEL.get(model) or pipeline(messages)
        if hung_or_crashed(outcome):
            _TEMPLATE_HANG_BY_MODEL[model] = outcome
            raise _unusable_template_error(outcome)
        return outcome

    if isinstance(outcome := render(TWO_TURN_CHAT[:1]), Raised):
        raise _unusable_template_error(outcome)
    render([*TWO_TURN_CHAT, TWO_TURN_CHAT[0]])  # raises if the template hangs only on longer chats
    return render


def _unusable_template_error(error: Raised) -> Unsupported:
    return Unsupported(f"the chat template does not render ({error}); run with --runtime files for details")


def turn_end_token_id(files: Loaded, model: Model, vocabulary: Vocabulary) -> int:
    """The id of the special token that the template puts right after an assistant message."""
    text = chat_template_renderer(files, model, prompt=False)(TWO_TURN_CHAT)
    following = vocabulary.added_tokens_in(text.rpartition("Answer")[2]) if isinstance(text, str) else []
    if not following:
        raise Unsupported("the chat template does not end an assistant's turn with a special token")
    return vocabulary.ids[following[0].text]


def with_and_without_bos(bos_texts: list[str], rendered: list[str]) -> list[str]:
    """Each prompt with and without BOS, for a runtime that adds BOS itself when it tokenizes.

    chat.agrees checks that BOS then occurs exactly once.
    """
    return rendered + [
        start + text.removeprefix(bos) for text in rendered for bos in bos_texts for start in ("", bos)
    ]


def todays_date_template_variable(template: str | None) -> dict[str, str]:
    """llama.cpp always passes today's date. Without it, Llama 3.1's template assumes a day in 2024."""
    return {"date_string": date.today().strftime("%d %b %Y")} if "date_string" in str(template) else {}


def default_template_variable_sets(model: Model) -> list[dict[str, Any]]:
    """Each set of variables that a runtime may pass by default: none, thinking on or off, and the date."""
    variable_sets: list[dict[str, Any]] = [{}]
    if "enable_thinking" in str(model.chat_template):
        variable_sets += [{"enable_thinking": True}, {"enable_thinking": False}]
    if today := todays_date_template_variable(model.chat_template):
        variable_sets += [variables | today for variables in variable_sets]
    return variable_sets
