"""`Comparison` and `base_rule`, with which the `base.*` rules are written."""

from collections.abc import Callable
from dataclasses import dataclass

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Loaded, Runtime, rule
from llm_conformance.suites.shared.files.model_files import (
    ModelFiles,
    open_folder_and_gguf,
    run_rule_on_folder_and_gguf,
)
from llm_conformance.suites.shared.files.weights import is_peft_adapter, weights_or_skip

PEFT_ADAPTER_HAS_NO_TOKENIZER_REASON = (
    "the PEFT adapter has no tokenizer of its own, and uses the base model's"
)


@dataclass(frozen=True)
class Comparison:
    """A model's files, and the files of the model given with --base."""

    files: ModelFiles
    base: ModelFiles
    check: Check
    _open_files: Callable[..., Loaded]

    def open_tokenizer(self, side: ModelFiles) -> Loaded:
        """The tokenizer of `files` or `base`, as a folder that tokenizers or sentencepiece can load."""
        is_base = side is self.base
        return self._open_files(gguf=side.is_gguf and not is_base, base=is_base, assembled=True)

    def note_difference_from_base(self, change: str) -> None:
        """Reports a difference that is normal for a fine-tune, as a note and not as a finding."""
        self.check.note(f"{self.files.model.name}, compared with its base model: {change}")

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.files)

    def skip_unless_model_has_tokenizer(self) -> None:
        if self.has_tokenizer:
            return
        if is_peft_adapter(self.files):
            raise Unsupported(PEFT_ADAPTER_HAS_NO_TOKENIZER_REASON)
        raise Unsupported("the model has no tokenizer, which the check base.tokenizer reports")


def has_tokenizer(files: ModelFiles) -> bool:
    try:
        return bool(files.vocabulary.size)
    except Unsupported:
        return False


BaseModelComparisonRule = Callable[[Comparison], None]


def base_rule(id: str) -> Callable[[BaseModelComparisonRule], Callable[..., None]]:
    """Makes a function a rule of the property `id`. It compares the folder, then the GGUF, with the base."""

    def decorate(function: BaseModelComparisonRule) -> Callable[..., None]:
        def compare_with_base(runtime: Runtime, model: Model, check: Check) -> None:
            if model.base is None:
                raise Unsupported(
                    "give --base MODEL to compare this model with the one that it was derived from"
                )

            def open_files(**flags: bool) -> Loaded:
                return runtime.open(model, Files, **{name: value for name, value in flags.items() if value})

            base = ModelFiles(open_files(base=True), model.base)
            run_rule_on_folder_and_gguf(
                open_folder_and_gguf(runtime, model),
                check,
                lambda files: function(Comparison(files, base, check, open_files)),
            )

        compare_with_base.__name__, compare_with_base.__doc__ = function.__name__, function.__doc__
        compare_with_base.__module__ = function.__module__
        return rule(id, files=True)(compare_with_base)

    return decorate


def skip_unless_model_and_base_have_weights(pair: Comparison) -> None:
    weights_or_skip(pair.files)
    try:
        weights_or_skip(pair.base)
    except Unsupported as reason:
        raise Unsupported(f"for the base model, {reason}") from None
