"""What the rules of `base.*` are written against: a model's files beside those of its base."""

from collections.abc import Callable
from dataclasses import dataclass

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Loaded, Runtime, rule
from llm_conformance.suites.shared.files.model_files import ModelFiles, judge_each, sides
from llm_conformance.suites.shared.files.stored import is_adapter


@dataclass(frozen=True)
class Comparison:
    files: ModelFiles
    base: ModelFiles
    check: Check
    _open: Callable[..., Loaded]

    def assembled(self, side: ModelFiles) -> Loaded:
        """That side's tokenizer, as a folder that a library can encode with."""
        is_base = side is self.base
        return self._open(gguf=side.gguf and not is_base, base=is_base, assembled=True)

    def say(self, change: str) -> None:
        """A change that a fine-tune means to make."""
        self.check.note(f"{self.files.model.name}, against its base: {change}")

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.files)

    def require_tokenizer(self) -> None:
        if not self.has_tokenizer:
            own = "the adapter has no tokenizer, and so is used with its base's"
            raise Unsupported(
                own if is_adapter(self.files) else "the model has no tokenizer; see base.tokenizer"
            )


def has_tokenizer(files: ModelFiles) -> bool:
    try:
        return bool(files.vocabulary.size)
    except Unsupported:
        return False


BaseRule = Callable[[Comparison], None]


def base_rule(id: str) -> Callable[[BaseRule], Callable[..., None]]:
    """A part of a property that holds the folder, and then the GGUF, against the base."""

    def mark(function: BaseRule) -> Callable[..., None]:
        def against_base(runtime: Runtime, model: Model, check: Check) -> None:
            if model.base is None:
                raise Unsupported(
                    "give --base MODEL to see what changed against the model that it was made from"
                )

            def open(**parameters: bool) -> Loaded:
                return runtime.open(model, Files, **{name: on for name, on in parameters.items() if on})

            base = ModelFiles(open(base=True), model.base)
            judge_each(
                sides(runtime, model), check, lambda files: function(Comparison(files, base, check, open))
            )

        against_base.__name__, against_base.__doc__ = function.__name__, function.__doc__
        against_base.__module__ = function.__module__
        return rule(id, files=True)(against_base)

    return mark
