"""What a model's chat template says, rendered by the `files` runtime."""

from collections.abc import Callable
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Loaded

RENDER_SECONDS = 5
EXCHANGE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
_BROKEN: dict[Model, Raised] = {}  # so that a template that loops is waited for once


def is_refusal(outcome: Any) -> bool:
    """Whether the template called raise_exception. Jinja's own errors are of narrower types."""
    return isinstance(outcome, Raised) and outcome.type == "TemplateError"


def is_endless(outcome: Any) -> bool:
    return isinstance(outcome, Raised) and outcome.type in (*Raised.FATAL, "MemoryError")


def renderer(files: Loaded, model: Model, prompt: bool = True) -> Callable[[Messages], str | Raised]:
    """From messages to text. It raises Unsupported once the model is seen to have no template that works."""
    if not model.chat_template:
        raise Unsupported("the model has no chat template")
    tokens = {f"{role}_token": text for role in ("bos", "eos", "pad", "unk") if (text := model.token(role))}
    pipeline = files.operation(Files.render).using(template=model.chat_template, tokens=tokens, prompt=prompt)

    def render(messages: Messages) -> str | Raised:
        outcome = _BROKEN.get(model) or pipeline.within(RENDER_SECONDS)(messages)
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
