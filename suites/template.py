"""What a model's chat template says, rendered by the `files` runtime."""

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import Vocabulary
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.wire import Raised

RENDER_SECONDS = 5
EXCHANGE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
_TRIED: dict[tuple[Model, bool], str | Raised] = {}  # so that a template that loops is waited for once


def renderer(files: Subject, model: Model, prompt: bool = True) -> Route:
    """A route from messages to text. Raises Unsupported if the model has no template that works."""
    if not model.chat_template:
        raise Unsupported("the model has no chat template")
    tokens = {f"{role}_token": text for role in ("bos", "eos", "pad", "unk") if (text := model.token(role))}
    route = files.way("render").using(template=model.chat_template, tokens=tokens, prompt=prompt)
    route = route.within(RENDER_SECONDS)
    if (model, prompt) not in _TRIED:
        _TRIED[model, prompt] = route(EXCHANGE[:1])
    if isinstance(_TRIED[model, prompt], Raised):
        raise Unsupported(f"the chat template does not render ({_TRIED[model, prompt]})")
    return route


def turn_end(files: Subject, model: Model, vocabulary: Vocabulary) -> int:
    """The id that the template puts right after an assistant's answer."""
    text = renderer(files, model, prompt=False)(EXCHANGE)
    following = vocabulary.added_in(text.rpartition("Answer")[2]) if isinstance(text, str) else []
    if not following:
        raise Unsupported("the chat template ends an assistant's turn with no special token")
    return vocabulary.ids[following[0].text]
