"""What a model's chat template says, rendered by the `files` runtime."""

from collections.abc import Callable
from datetime import date
from typing import Any, Unpack

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files, Role, Traits
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.formats.messages import in_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Loaded, NotJudged, Pipeline

RENDER_SECONDS = 5
EXCHANGE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
NOT_RENDERED = NotJudged("chat-not-rendered", "the model's template does not render the chat")
_BROKEN: dict[Model, Raised] = {}  # so that a template that loops is waited for once
_PARTS: dict[Model, bool] = {}


def is_refusal(outcome: Any) -> bool:
    """Whether the template called raise_exception. Jinja's own errors are of narrower types."""
    return isinstance(outcome, Raised) and outcome.type == "TemplateError"


def is_endless(outcome: Any) -> bool:
    return isinstance(outcome, Raised) and outcome.type in (*Raised.FATAL, "MemoryError")


def needs_parts(render: Pipeline) -> bool:
    """Whether the template takes a message's content only as a list of parts."""
    plain = render(EXCHANGE[:1])
    if "Question" in str(plain) or is_endless(plain):
        return False
    in_parts = render.using(parts=True)(EXCHANGE[:1])
    return isinstance(in_parts, str) and "Question" in in_parts


def _pipeline(files: Loaded, model: Model, prompt: bool) -> Pipeline:
    if not model.chat_template:
        raise Unsupported("the model has no chat template")
    return given_template(files, model, model.chat_template, prompt)


def given_template(files: Loaded, model: Model, template: str, prompt: bool) -> Pipeline:
    """From messages to text, with the model's tokens."""
    tokens = {f"{role}_token": text for role in ("bos", "eos", "pad", "unk") if (text := model.token(role))}
    pipeline = files.operation(Files.render).using(template=template, tokens=tokens, prompt=prompt)
    return pipeline.within(RENDER_SECONDS)


def chat_operations(
    tokenizer: Loaded, role: Role[Messages, Any], files: Loaded, model: Model, **traits: Unpack[Traits]
) -> list[Pipeline]:
    """The runtime's operations, each given plain messages in the form that the template takes."""
    parts = takes_parts(files, model)
    return [
        each.after(in_parts) if parts and not each.traits.get("own_format") else each
        for each in tokenizer.operations(role, **traits)
    ]


def takes_parts(files: Loaded, model: Model) -> bool:
    if model.chat_template and model not in _PARTS:
        pipeline = _pipeline(files, model, True)
        if is_endless(first := pipeline(EXCHANGE[:1])):
            _BROKEN[model] = first
        _PARTS[model] = model not in _BROKEN and needs_parts(pipeline)
    return _PARTS.get(model, False)


def renderer(
    files: Loaded, model: Model, prompt: bool = True, **variables: Any
) -> Callable[[Messages], str | Raised]:
    """From messages to text. It raises Unsupported once the model is seen to have no template that works."""
    pipeline = _pipeline(files, model, prompt).using(
        **variables, **({"parts": True} if takes_parts(files, model) else {})
    )

    def render(messages: Messages) -> str | Raised:
        outcome = _BROKEN.get(model) or pipeline(messages)
        if is_endless(outcome):
            _BROKEN[model] = outcome
            raise Unsupported(f"the chat template does not render ({outcome}); see the files runtime")
        return outcome

    if isinstance(first := render(EXCHANGE[:1]), Raised):
        raise Unsupported(f"the chat template does not render ({first}); see the files runtime")
    render([*EXCHANGE, EXCHANGE[0]])
    return render


def turn_end(files: Loaded, model: Model, vocabulary: Vocabulary) -> int:
    """The id that the template puts right after an assistant's answer."""
    text = renderer(files, model, prompt=False)(EXCHANGE)
    following = vocabulary.added_in(text.rpartition("Answer")[2]) if isinstance(text, str) else []
    if not following:
        raise Unsupported("the chat template ends an assistant's turn with no special token")
    return vocabulary.ids[following[0].text]


def with_or_without(starts: list[str], prompts: list[str]) -> list[str]:
    """For a runtime that adds BOS itself. Whether it then stands once is for chat.agrees."""
    return prompts + [
        lead + each.removeprefix(bos) for each in prompts for bos in starts for lead in ("", bos)
    ]


def todays_date(template: str | None) -> dict[str, str]:
    """llama.cpp gives a template this variable unasked, where Llama 3.1's would assume a day in 2024."""
    return {"date_string": date.today().strftime("%d %b %Y")} if "date_string" in str(template) else {}


def unasked_variables(model: Model) -> list[dict[str, Any]]:
    """Each set that a runtime may give the template: none, thinking on or off, and the date."""
    thinking = [
        {"enable_thinking": on} for on in (True, False) if "enable_thinking" in str(model.chat_template)
    ]
    sets: list[dict[str, Any]] = [{}, *thinking]
    return sets + [each | today for each in sets if (today := todays_date(model.chat_template))]
